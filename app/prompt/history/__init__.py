"""From typed messages to the dicts that one template can render."""
