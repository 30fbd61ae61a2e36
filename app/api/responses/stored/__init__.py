"""What Responses can do with a store: chains, conversations and background responses."""
