"""HTTP: each protocol turns a request into a task, and encodes the deltas that come back."""
