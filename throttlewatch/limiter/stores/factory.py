"""Chooses the store that a policy file asks for."""

from collections.abc import Callable

from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig
from throttlewatch.limiter.stores.memory import MemoryStore
from throttlewatch.limiter.stores.protocol import Store

try:
    import fcntl  # noqa: F401
except ImportError:
    _CAN_SHARE = False
else:
    from throttlewatch.limiter.stores.host.store import HostStore

    _CAN_SHARE = True


def open_store(config: LimiterConfig, clock: Callable[[], float], application: str | None) -> Store:
    """`clock` returns epoch seconds. Quotas are kept under the name `application`, if any. Raises `ConfigError`."""
    application = application if config.store == "host" else None
    if _CAN_SHARE and config.store != "memory":
        local: MemoryStore = HostStore(config, clock, application)
    else:
        local = MemoryStore(clock, should_keep_quotas=application is not None)
    if config.store in ("host", "memory"):
        return local
    try:
        from throttlewatch.limiter.stores.redis.fallback import FallbackStore
    except ModuleNotFoundError:
        raise ConfigError("store: Redis needs the `redis` extra: pip install '.[redis]'") from None
    return FallbackStore(config, local)
