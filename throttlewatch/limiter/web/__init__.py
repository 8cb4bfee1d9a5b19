"""HTTP: one gate, with adapters for ASGI and WSGI."""
