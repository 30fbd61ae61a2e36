"""Embeddings, classes and scores, in OpenAI's and vLLM's shapes."""
