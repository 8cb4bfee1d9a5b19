"""The rate limiter that applications install."""

from throttlewatch.limiter.core import Limiter
from throttlewatch.limiter.decision import Decision
from throttlewatch.limiter.policies.hits import UnknownPolicy
from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig
from throttlewatch.limiter.request import Request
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
