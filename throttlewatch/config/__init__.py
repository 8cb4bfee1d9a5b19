"""The files that people write: reading YAML, noticing edits, and lengths of time."""
