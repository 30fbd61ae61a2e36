"""vLLM's protocol of token ids in and token ids out, at `/inference/v1/generate`."""
