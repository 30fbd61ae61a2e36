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


def template_path(name):
    """The file of one of trl's templates, or of our own for gpt-oss, `harmony`."""
    folder = Path(__file__).parents[2] / "app/prompt/template" if name == "harmony" else TEMPLATES
    return folder / f"{name}.jinja"
