"""The only package that imports vLLM. Modules that the server needs before the model loads put that off."""
