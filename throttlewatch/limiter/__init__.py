"""The rate limiter that applications install."""

from throttlewatch.limiter.asgi import RateLimitMiddleware
from throttlewatch.limiter.config import ConfigError, LimiterConfig
from throttlewatch.limiter.core import Limiter, UnknownPolicy
from throttlewatch.limiter.identity import Identity
from throttlewatch.limiter.model import Decision, Request
from throttlewatch.limiter.wsgi import WSGIRateLimitMiddleware

__all__ = [
    "ConfigError",
    "Decision",
    "Identity",
    "Limiter",
    "LimiterConfig",
    "RateLimitMiddleware",
    "Request",
    "UnknownPolicy",
    "WSGIRateLimitMiddleware",
]
