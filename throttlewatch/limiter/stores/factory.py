"""Chooses the store that a policy file asks for."""

import threading
from collections.abc import Callable

from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig
from throttlewatch.limiter.stores.fallback import FallbackStore
from throttlewatch.limiter.stores.memory import MemoryStore
from throttlewatch.limiter.stores.protocol import Store


def open_store(config: LimiterConfig, lock: threading.Lock, clock: Callable[[], float]) -> Store:
    """`lock` guards the policies' tables, and `clock` returns epoch seconds. Raises `ConfigError`; does no I/O."""
    local = MemoryStore(lock, clock)
    if config.store == "memory":
        return local
    try:
        from throttlewatch.limiter.stores.redis import SharedRedisStore
    except ModuleNotFoundError:
        raise ConfigError("store: Redis needs the `redis` extra: pip install '.[redis]'") from None
    return FallbackStore(SharedRedisStore(clock, config), local)
