"""Incidents: why each alert fired, which alerts share that cause, and what to do about it."""
