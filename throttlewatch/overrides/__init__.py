"""Acting on callers: whom to block, and whom never to."""
