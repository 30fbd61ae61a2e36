"""From prompt text to token ids."""
