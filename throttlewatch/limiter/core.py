"""The limiter as applications call it, and as simulations do."""

import asyncio
import os
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from msgspec.structs import replace

from throttlewatch.config.file_watch import FileWatch
from throttlewatch.config.yaml_file import YamlFile
from throttlewatch.events import Sink
from throttlewatch.limiter.coroutines import run_blocking
from throttlewatch.limiter.decision import Decision
from throttlewatch.limiter.engine import Engine
from throttlewatch.limiter.policies.hits import ON_PLAN
from throttlewatch.limiter.policies.schema import DEFAULT_SERVICE, LimiterConfig, load_config
from throttlewatch.limiter.policies.values import plan_name
from throttlewatch.limiter.reporting.emitter import Emitter
from throttlewatch.limiter.reporting.recorder import Recorder
from throttlewatch.limiter.request import Cost, Limits, Request, read_cost
from throttlewatch.limiter.runtime import Runtime
from throttlewatch.limiter.stores.memory import MemoryStore

_REAL_CLOCK = time.time

Key = str | int | UUID


class _Calls:
    """The calls that put a request or a key to an engine."""

    engine: Engine

    @property
    def config(self) -> LimiterConfig:
        """The configuration in force."""
        return self.engine.policies.config

    def check(self, request: Request) -> Decision:
        """Put a request to every matching policy. Blocks while it waits for Redis or in a queue.

        Inside a handler, policies that the middleware has applied to this request are not applied again.
        """
        if type(begun := self._begin(request)) is Decision:
            return begun
        return Decision(True) if begun is None else self.engine.decide(begun)

    async def acheck(self, request: Request) -> Decision:
        """`check` without blocking the event loop."""
        if type(begun := self._begin(request)) is Decision:
            return begun
        return Decision(True) if begun is None else await self.engine.adecide(begun)

    def hit(
        self, policy: str, key: Key, cost: Cost = 1, plan: str | None = None, limits: Limits | None = None
    ) -> Decision:
        """Charge one key under one policy, whatever its `match`. Blocks like `check`."""
        engine = self.engine
        try:
            hit = engine.policies.hit_keys[policy][key if plan is None else (ON_PLAN, key, plan)]
        except KeyError:
            hit = engine.policies.read_hit(policy, key, plan)
        shortcut = hit.shortcut
        if cost == 1 and limits is None and shortcut is not None and engine.serving.get() is None:
            # `decide` for the commonest case, in few steps. A property test holds the two equal.
            step, key = shortcut.step, hit.key
            remaining, now_us = step.counters.charge(step, key, None, 0)
            if remaining >= 0:
                if shortcut.tally.start_us <= now_us < shortcut.tally.end_us:
                    shortcut.tallied_keys.append(key)  # `count`, without the call.
                else:
                    engine.recorder.count(shortcut, key, now_us)
                return Decision(True, remaining, shortcut, engine, now_us, key)
            if now_us:
                engine.recorder.count(shortcut, key, now_us, hit, -remaining)
                refusing = step.rate.policy
                return Decision(False, 0, shortcut, None, 0, "", refusing.name, refusing.status, remaining / -1e6)
            engine.open_counters(shortcut)
        return engine.decide(engine.begin_hit(hit, cost, limits))

    async def ahit(
        self, policy: str, key: Key, cost: Cost = 1, plan: str | None = None, limits: Limits | None = None
    ) -> Decision:
        """`hit` without blocking the event loop."""
        hit = self.engine.policies.read_hit(policy, key, plan)
        if hit.shortcut is not None:  # Nothing can make it wait.
            return self.hit(policy, key, cost, plan, limits)
        return await self.engine.adecide(self.engine.begin_hit(hit, cost, limits))

    def peek(
        self, policy: str, key: Key, cost: Cost = 1, plan: str | None = None, limits: Limits | None = None
    ) -> Decision:
        """Whether `hit` would admit it, and what remains now. It charges and reports nothing."""
        return run_blocking(self.engine.peek(self.engine.policies.read_hit(policy, key, plan), cost, limits, True))

    async def apeek(
        self, policy: str, key: Key, cost: Cost = 1, plan: str | None = None, limits: Limits | None = None
    ) -> Decision:
        """`peek` without blocking the event loop."""
        return await self.engine.peek(self.engine.policies.read_hit(policy, key, plan), cost, limits, False)

    def current_decision(self) -> Decision:
        """In a handler, the decision that let its request in, to `settle` or `refund` then or later."""
        if (outer := self.engine.serving.get()) is None or outer.finished or outer.decision is None:
            return Decision(True)
        return replace(outer.decision, claims=outer.all_claims())

    def reset(self, policy: str, key: Key) -> None:
        """Empty one key's counter, for all who count together. Requests in flight keep their slots."""
        self.engine.reset(self.engine.policies.read_hit(policy, key))

    async def areset(self, policy: str, key: Key) -> None:
        """`reset` without blocking the event loop."""
        await asyncio.to_thread(self.reset, policy, key)

    def _begin(self, request: Request) -> Any:
        if not (
            (request.ip is None or type(request.ip) is str)
            and (request.user is None or type(request.user) is str)
            and (request.client is None or type(request.client) is str)
            and (request.target is None or type(request.target) is str)
            and (request.plan is None or type(request.plan) is str)
            and request.cost == 1
            and "?" not in request.path
        ):
            request = _normalized(request)
        engine = self.engine
        policies = engine.policies
        return engine.begin(policies, policies.route(request.method, request.path), request, engine.serving.get())

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Limiter(_Calls):
    """Decides on requests and reports what it refuses. It is safe across threads, event loops and forks.

    `clock` returns epoch seconds. A `sink` takes the events in place of the policy file's `events`. `origin` is the
    file that `config` comes from, and by default the caller's.
    """

    def __init__(
        self,
        config: LimiterConfig | Mapping[str, Any],
        *,
        clock: Callable[[], float] = time.time,
        sink: Sink | None = None,
        origin: str | Path | None = None,
    ) -> None:
        config, file = _validated(config), Path(origin or sys._getframe(1).f_code.co_filename)
        application = f"service {config.service}"
        if config.service == DEFAULT_SERVICE:  # Unnamed applications are told apart by their files.
            with suppress(FileNotFoundError):  # The working directory has been removed.
                application = f"file {os.path.abspath(file)} {'' if origin else Path.cwd()}"  # noqa: PTH100
        self.runtime = Runtime(config, clock, sink, file, application if clock is _REAL_CLOCK else None)
        self.engine, self.handles = self.runtime.engine, self.runtime.handles

    @classmethod
    def from_file(cls, path: str | Path, *, clock: Callable[[], float] = time.time, sink: Sink | None = None) -> Self:
        """Raises `ConfigError`. Later edits of the file take effect within a second."""
        watch = FileWatch(path)
        limiter = cls(load_config(path), clock=clock, sink=sink, origin=path)
        limiter.runtime.watch(watch)
        return limiter

    def reload(self) -> None:
        """Read the policy file again now. On `ConfigError` the old policies stay in force."""
        self.runtime.reload()

    def flush(self) -> None:
        """Hand over the rejections so far, and the snapshots of intervals that have ended."""
        self.runtime.flush()

    def close(self) -> None:
        """Send every event and stop the threads. Counters stay, and a later request starts the threads again."""
        self.runtime.close()


class SimulatedLimiter(_Calls):
    """Counts in memory whatever the file's `store`, never waits, and has no thread and no heartbeats.

    Its events go to `sink`, under `source`, at `flush` and `close`.
    """

    def __init__(
        self, config: LimiterConfig | Mapping[str, Any], *, clock: Callable[[], float], sink: Sink, source: str
    ) -> None:
        config = _validated(config)
        store, recorder = MemoryStore(clock), Recorder(config.service, clock)
        self.engine = Engine(config, store, recorder, clock, waits=False)
        self._emitter = Emitter(config, recorder, store, lambda: sink, simulated_source=source)

    def apply(self, config: LimiterConfig | Mapping[str, Any]) -> None:
        """Change the policies, as a reload does."""
        self.engine.apply(config := _validated(config))
        self._emitter.versions.apply(config, self.engine.clock())

    def flush(self) -> None:
        self._emitter.flush(self.engine.policies.by_name.values())

    def close(self) -> None:
        self._emitter.flush(self.engine.policies.by_name.values(), final=True)


def _normalized(request: Request) -> Request:
    """Ids may be numbers or UUIDs, and the path may have a query."""
    ids = {
        name: str(value) for name in ("user", "client", "target", "ip") if (value := getattr(request, name)) is not None
    }
    (path, _, query), plan = request.path.partition("?"), None if request.plan is None else plan_name(request.plan)
    cost = 1 if request.cost == 1 else read_cost(request.cost)
    return replace(request, path=path, query=request.query or query, plan=plan, cost=cost, **ids)


def _validated(config: LimiterConfig | Mapping[str, Any]) -> LimiterConfig:
    return config if isinstance(config, LimiterConfig) else YamlFile("limits", dict(config), {}).validate(LimiterConfig)
