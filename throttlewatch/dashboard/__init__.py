"""The web pages, their JSON endpoints and access control."""
