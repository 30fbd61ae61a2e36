"""Chat templates: finding one, running it, and learning what it can render."""
