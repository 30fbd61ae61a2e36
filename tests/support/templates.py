"""Real chat templates, read from the installed `trl` wheel."""

from importlib.metadata import distribution
from pathlib import Path

TEMPLATES = Path(distribution("trl").locate_file("trl/chat_templates"))
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
