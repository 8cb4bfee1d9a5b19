"""Blocks, changed limits and resets, as the server hands them out."""
