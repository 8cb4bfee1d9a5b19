"""The keys that each caller has lately used in this process, under a policy that counts captures apart."""

import logging
from collections import OrderedDict

from throttlewatch.events import clip
from throttlewatch.limiter.policies import keys
from throttlewatch.limiter.policies.addresses import Address
from throttlewatch.limiter.policies.schema import PolicyConfig
from throttlewatch.limiter.request import Request

log = logging.getLogger("throttlewatch.limiter")

MANY_COUNTERS = 1000
_MOST_WATCHED_COUNTERS = 50_000


def _owner_parts(config: PolicyConfig) -> list[str]:
    return [part for part in config.key if part in ("ip", "user", "client", "api_key", "auto")]


class RecentKeys:
    """Threads may race in here, which can cost a key."""

    def __init__(self, name: str, config: PolicyConfig) -> None:
        self._name, self._period = name, config.limit.period
        self._owner_of = keys.key_function(_owner_parts(config), ())
        self._last_used: dict[str, OrderedDict[str, float]] = {}
        self._size = 0
        self._warned_at = float("-inf")

    @staticmethod
    def are_needed(config: PolicyConfig) -> bool:
        return bool(config.limit.period) and 0 < len(_owner_parts(config)) < len(set(config.key) - {"target"})

    def note(self, request: Request, address: Address, key: str, now: float) -> None:
        if self._size >= _MOST_WATCHED_COUNTERS:
            self._last_used, self._size = {}, 0
        owner = clip(self._owner_of(request, address, ()) or "")
        used = self._last_used.setdefault(owner, OrderedDict())
        self._size += used.pop(key, None) is None
        used[key] = now
        if len(used) > MANY_COUNTERS:
            oldest = used.popitem(last=False)[1]
            if now - oldest < self._period and now - self._warned_at >= 60:
                self._warned_at = now
                message = "%r holds over %d counters of policy %s; add a policy without captures to bound the total"
                log.warning(message, owner, MANY_COUNTERS, self._name)

    def of(self, request: Request, address: Address, most: int) -> list[str]:
        return list(self._last_used.get(clip(self._owner_of(request, address, ()) or ""), ()))[-most:]
