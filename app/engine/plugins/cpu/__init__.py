"""Runs vLLM's engine core without an accelerator, over a transformers model."""
