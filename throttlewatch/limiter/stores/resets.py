"""Empties counters, once for each reset however many processes are told of it."""

from collections.abc import Sequence
from typing import cast

from throttlewatch.events.overrides import RESET_SECONDS
from throttlewatch.limiter.policies.policy import Claim, Policy
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.stores.fallback import FallbackStore
from throttlewatch.limiter.stores.protocol import LocalStore, Store


class Resets:
    """A reset's id is charged to a policy that admits it once, so a store remembers resets as it does keys."""

    def __init__(self, store: Store) -> None:
        once = {"algorithm": "fixed_window", "limit": f"1/{2 * RESET_SECONDS}s"}
        config = LimiterConfig.model_validate({"policies": {"resets": once}})
        self._store, self._done = store, Policy("resets", config, {}, False, "|done")
        self._done.table.configure(1, self._done.period_us, 1, config.max_keys, 0)

    def apply(self, reset_id: str, claims: Sequence[Claim]) -> None:
        """Raises `RedisUnavailable` if it is done on this host alone, and must be applied again."""
        store = self._store
        local = store.local if isinstance(store, FallbackStore) else cast(LocalStore, store)
        local.update(_forget_once, None, [Claim(self._done, reset_id, 1), *claims])
        if isinstance(store, FallbackStore) and claims:
            store.reset_remote(claims, reset_id)


def _forget_once(claims: Sequence[Claim], now_us: int, _: None) -> None:
    if claims[0].policy.table.take(claims[0].key, now_us, 1) >= 0:
        for claim in claims[1:]:
            claim.policy.table.reset(claim.key)
