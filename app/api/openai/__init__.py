"""OpenAI's protocols: Chat Completions, Completions and Responses."""
