"""The HTTP routes of the protocols: those that run the model, and those of the store."""
