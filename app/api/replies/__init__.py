"""A generation as an HTTP response, streamed or whole, through the encoder of any protocol."""
