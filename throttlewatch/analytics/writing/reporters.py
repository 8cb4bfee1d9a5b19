"""Who reported an event: a limiter, a proxy's log or a trace. Of two that saw one request, the lower rank is kept."""

import re
from functools import lru_cache

LIMITER, LOG, TRACE = RANKS = range(3)

HISTORY_PREFIX = "import:"
"""Events whose `source` starts with this are never stored as live, however they come."""
LOG_PREFIX, TRACE_PREFIX = "log:", "trace:"
GATE_PREFIX = "gate:"
"""Of a limiter that a proxy asks before it calls any backend."""
TRACE_POLICY = "opentelemetry"

SOURCE_PATTERNS = {LOG: f"^({LOG_PREFIX}|{HISTORY_PREFIX})", TRACE: f"^{TRACE_PREFIX}"}
RANK_SQL = (
    f"multiIf(match(source, '{SOURCE_PATTERNS[LOG]}'), {LOG}, match(source, '{SOURCE_PATTERNS[TRACE]}'), {TRACE}, 0)"
)

BEFORE_BACKEND = "^traefik$|@"
"""The policies of refusals that no backend gave, and that may be a gate's: Traefik's routers."""
MAY_BE_RELAYED = f"^(access-log|caddy|alb|cloudfront|{TRACE_POLICY})$|{BEFORE_BACKEND}"
"""The policies of refusals that a log or a trace cannot attribute. One that names its limit is the proxy's own."""


@lru_cache(maxsize=4096)
def rank_of(source: str) -> int:
    return next((rank for rank, pattern in SOURCE_PATTERNS.items() if re.match(pattern, source)), LIMITER)
