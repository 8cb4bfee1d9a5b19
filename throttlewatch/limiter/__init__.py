"""The rate limiter that applications install."""

from throttlewatch.limiter.core import Limiter, UnknownPolicy
from throttlewatch.limiter.model import Decision, Request
from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig
from throttlewatch.limiter.web.asgi import RateLimitMiddleware
from throttlewatch.limiter.web.identity import Identity
from throttlewatch.limiter.web.wsgi import WSGIRateLimitMiddleware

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
