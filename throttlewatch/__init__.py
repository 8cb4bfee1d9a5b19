"""Throttlewatch: a rate limiter, with exact observability and alerting for what it refuses."""


class ThrottlewatchError(Exception):
    """A failure whose message names the place and the cause. Commands print it without a traceback."""


class NotFound(ThrottlewatchError):
    """Nothing has that id or name."""
