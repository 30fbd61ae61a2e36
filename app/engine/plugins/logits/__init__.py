"""The logits processor that vLLM's workers load, and the operator's processors that it runs."""
