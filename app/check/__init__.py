"""`prefrontal check`: a client that tries the product's promises on a running server.

It knows the server only through HTTP, and so starts at once and runs anywhere.
"""
