"""The rate limiter that applications embed."""
