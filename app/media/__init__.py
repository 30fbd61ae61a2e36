"""Media, from what a client attaches to what a model's encoder takes. `library.py` has the steps in order."""
