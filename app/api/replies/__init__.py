"""A run as its client gets it: events or one value, through the encoder of any protocol. No HTTP."""
