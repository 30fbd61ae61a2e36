"""The protocol-free core: from a task to the deltas of its choices."""
