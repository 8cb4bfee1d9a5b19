"""The web pages and their JSON endpoints."""
