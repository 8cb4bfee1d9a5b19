"""Acting on callers: blocks, changed limits, resets and the allowlist."""
