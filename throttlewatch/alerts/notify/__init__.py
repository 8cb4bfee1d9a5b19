"""From alerts to notices, and their delivery."""
