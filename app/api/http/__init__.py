"""Transport: connections, bodies, keys, errors and the access log. Nothing here knows a protocol."""
