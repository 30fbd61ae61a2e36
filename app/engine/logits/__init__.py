"""Thinking limits and the operator's processors: what the front-end asks for, and the adapter that does it.

Importing the package itself loads neither vLLM nor PyTorch.
"""

from app.engine.logits.limit import ThinkingLimit, limit_thinking
from app.engine.logits.registry import Chosen, Processors, processor_failed, spare_token

__all__ = ["Chosen", "Processors", "ThinkingLimit", "limit_thinking", "processor_failed", "spare_token"]
