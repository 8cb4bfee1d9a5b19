"""Who reported an event: a limiter, a proxy's log or a trace. Of two that saw one request, the lower rank is kept."""

from functools import lru_cache

LIMITER, LOG, TRACE = RANKS = range(3)

HISTORY_PREFIX = "import:"
"""Events whose `source` starts with this are never stored as live, however they come."""
LOG_PREFIX, TRACE_PREFIX = "log:", "trace:"
TRACE_POLICY = "opentelemetry"

PREFIXES = {LOG_PREFIX: LOG, HISTORY_PREFIX: LOG, TRACE_PREFIX: TRACE}
RANK_SQL = "({})".format(" + ".join(f"{rank} * startsWith(source, '{prefix}')" for prefix, rank in PREFIXES.items()))

BEFORE_BACKEND = "^traefik$|@"
"""The policies of refusals that no backend gave, and that may be a gate's: Traefik's routers."""
MAY_BE_RELAYED = f"^(access-log|caddy|alb|cloudfront|{TRACE_POLICY})$|{BEFORE_BACKEND}"
"""The policies of refusals that a log or a trace cannot attribute. One that names its limit is the proxy's own."""


@lru_cache(maxsize=4096)
def rank_of(source: str) -> int:
    return next((rank for prefix, rank in PREFIXES.items() if source.startswith(prefix)), LIMITER)
