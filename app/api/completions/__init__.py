"""OpenAI's text Completions protocol."""
