"""Real chat templates, read from the installed `trl` wheel."""

from importlib.metadata import distribution
from pathlib import Path

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
XML_TEMPLATE = ("--chat-template", str(TEMPLATES / "qwen3_6.jinja"))
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
GRANITE = "ibm-granite/granite-4.0-350m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
