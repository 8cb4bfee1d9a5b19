"""The queries behind pages, alerts and advice."""
