"""Chooses the store that a policy file asks for."""

import threading
from collections.abc import Callable

from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig
from throttlewatch.limiter.stores.fallback import FallbackStore
from throttlewatch.limiter.stores.memory import MemoryStore
from throttlewatch.limiter.stores.protocol import LocalStore, Store

try:
    import fcntl  # noqa: F401
except ImportError:
    _CAN_SHARE = False
else:
    from throttlewatch.limiter.stores.host.store import HostStore

    _CAN_SHARE = True


def open_store(config: LimiterConfig, lock: threading.Lock, clock: Callable[[], float]) -> Store:
    """`lock` guards the policies' tables, and `clock` returns epoch seconds. Raises `ConfigError`; does no I/O."""
    shares = _CAN_SHARE and config.store != "memory"
    local: LocalStore = HostStore(config, lock, clock) if shares else MemoryStore(lock, clock)
    if config.store in ("host", "memory"):
        return local
    try:
        from throttlewatch.limiter.stores.redis.store import RedisStore
    except ModuleNotFoundError:
        raise ConfigError("store: Redis needs the `redis` extra: pip install '.[redis]'") from None
    return FallbackStore(RedisStore(config), local, clock)
