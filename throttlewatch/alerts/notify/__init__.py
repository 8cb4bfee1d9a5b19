"""From alerts to notifications, and their delivery."""
