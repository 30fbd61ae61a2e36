"""Give a template each tool in a form that it renders whole. `fitting.py` has the steps."""
