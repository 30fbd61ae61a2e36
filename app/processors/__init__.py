"""The public interface for logits processors that requests choose by name. Nothing here imports vLLM."""

from app.processors.interface import Arguments, Batch, Row, batched, per_request

__all__ = ["Arguments", "Batch", "Row", "batched", "per_request"]
