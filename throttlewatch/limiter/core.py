"""The limiter as applications call it."""

import time
from collections.abc import Callable, Mapping
from math import floor
from pathlib import Path
from typing import Any, Self
from uuid import UUID

from msgspec.structs import replace

from throttlewatch import ThrottlewatchError
from throttlewatch.config.file_watch import FileWatch
from throttlewatch.config.yaml_file import YamlFile
from throttlewatch.events import Sink, clip
from throttlewatch.limiter.engine import NO_LIMIT, Engine
from throttlewatch.limiter.model import NO_REQUEST, Claim, Decision, Request, Visit, check_cost
from throttlewatch.limiter.policies.addresses import NO_ADDRESS
from throttlewatch.limiter.policies.keys import LONGEST_KEY
from throttlewatch.limiter.policies.policy import Policy
from throttlewatch.limiter.policies.schema import LimiterConfig, load_config

_TEXT = {str, type(None)}


class UnknownPolicy(ThrottlewatchError, LookupError):
    def __init__(self, name: str, known: Mapping[str, object]) -> None:
        super().__init__(f"no policy is named {name!r}; there are: {', '.join(known) or 'none'}")


class Limiter:
    """Decides on requests and reports what it refuses. It is safe across threads, event loops and forks.

    `clock` returns epoch seconds. With a `sink` the limiter is a simulation: it counts in memory, never waits, starts
    no thread, and hands its events to the sink, under `source`, at `flush` and `close`.
    """

    def __init__(
        self,
        config: LimiterConfig | Mapping[str, Any],
        *,
        clock: Callable[[], float] = time.time,
        sink: Sink | None = None,
        source: str | None = None,
    ) -> None:
        if not isinstance(config, LimiterConfig):
            config = YamlFile("limits", dict(config), {}).validate(LimiterConfig)
        self.engine = engine = Engine(config, clock, sink, source)
        self._clock, self._lock, self._recorder, self._serving = clock, engine.lock, engine.recorder, engine.visit

    @classmethod
    def from_file(
        cls,
        path: str | Path,
        *,
        clock: Callable[[], float] = time.time,
        sink: Sink | None = None,
        source: str | None = None,
    ) -> Self:
        """Raises `ConfigError`. Later edits of the file take effect within a second."""
        watch = FileWatch(path)
        limiter = cls(load_config(path), clock=clock, sink=sink, source=source)
        limiter.engine.watch(watch)
        return limiter

    @property
    def config(self) -> LimiterConfig:
        """The configuration in force."""
        return self.engine.rules.config

    def check(self, request: Request) -> Decision:
        """Put a request to every matching policy. Blocks while it waits for Redis or in a queue.

        Inside a handler, policies that the middleware has applied to this request are not applied again.
        """
        begun = self._begin(request)
        return begun if isinstance(begun, Decision) else self.engine.decide(*begun)

    async def acheck(self, request: Request) -> Decision:
        """`check` without blocking the event loop."""
        begun = self._begin(request)
        return begun if isinstance(begun, Decision) else await self.engine.adecide(*begun)

    def hit(self, policy: str, key: str | int | UUID, cost: int = 1) -> Decision:
        """Charge one key under one policy, whatever its `match`. Blocks like `check`."""
        try:
            rule = self.engine.rules.policies[policy]
        except KeyError:
            raise UnknownPolicy(policy, self.engine.rules.policies) from None
        if type(key) is not str:
            key = _text(key)
        if not rule.plain or cost != 1 or len(key) > LONGEST_KEY or self._serving.get() is not None:
            return self.engine.decide(self._hit_visit(rule, key, cost), rule.queue > 0)
        # The rest is `decide` for its commonest case, without the objects that the others need.
        if rule.spell is not None:
            key = rule.spell(key)
        self._lock.acquire()
        try:
            now, tally = self._clock(), rule.tally
            if now >= tally.end or now < tally.start:
                tally = self._recorder.open(rule, now)
            remaining = rule.table.take(key, floor(now * 1e6 + 0.5), 1)
            if remaining >= 0:
                tally.hits.append(key)
                return Decision(True, remaining)
            retry_after, recorder = remaining / -1e6, self._recorder
            recorder.room = room = recorder.room - 1
            if room >= 0 or recorder.make_room():
                if now >= recorder.stamp_end or now < recorder.stamp_start:
                    recorder.stamp(now)
                tally.refused_hits.extend((key, retry_after, recorder.timestamp))
            else:
                tally.hits.append(key)
                tally.rejected_hits += 1
            return Decision(False, 0, policy, rule.status, retry_after)
        finally:
            self._lock.release()

    async def ahit(self, policy: str, key: str | int | UUID, cost: int = 1) -> Decision:
        """`hit` without blocking the event loop."""
        rule = self.engine.rules.policies.get(policy)
        if rule is None or rule.plain:
            return self.hit(policy, key, cost)
        return await self.engine.adecide(self._hit_visit(rule, _text(key), cost), rule.queue > 0)

    def reload(self) -> None:
        """Read the policy file again now. On `ConfigError` the old policies stay in force."""
        self.engine.reload()

    def flush(self) -> None:
        """Hand over the rejections so far, and the snapshots of intervals that have ended."""
        self.engine.flush()

    def close(self) -> None:
        """Send every event and stop the threads. Counters stay, and a later request starts the threads again."""
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _begin(self, request: Request) -> Decision | tuple[Visit, bool]:
        """The decision, where it is plain. Otherwise the request's claims, and whether it may have to queue."""
        if request.cost != 1:
            check_cost(request.cost)
        if not {type(request.user), type(request.client), type(request.target), type(request.ip)} <= _TEXT:
            ids = {name: getattr(request, name) for name in ("user", "client", "target", "ip")}
            request = replace(request, **{name: _text(value) for name, value in ids.items() if value is not None})
        if "?" in request.path:
            path, _, query = request.path.partition("?")
            request = replace(request, path=path, query=request.query or query)
        rules = self.engine.rules
        plan, address = rules.plan(request.method, request.path), rules.address(request)
        if plan.excluded or (rules.excludes_callers and rules.excludes(request, address)):
            return Decision(True)
        outer = self._serving.get()
        if plan.key_of and outer is None and request.cost == 1 and not request.preflight and not request.endpoint:
            key = plan.key_of(request, address, ())
            if key is not None and len(key) <= LONGEST_KEY:
                remaining = self.engine.admit_at_once(plan, key, None)
                if remaining is not None:
                    return Decision(True, None if remaining == NO_LIMIT else remaining)
        endpoint = clip(request.endpoint) if request.endpoint else plan.endpoint
        visit = Visit(request, address, endpoint, rules.claims(plan, request, address))
        if outer is not None and not outer.finished:
            visit.join(outer)
        return visit, plan.queues

    def _hit_visit(self, policy: Policy, key: str, cost: int) -> Visit:
        check_cost(cost)
        if policy.spell is not None:
            key = policy.spell(key)
        if len(key) > LONGEST_KEY:
            key = clip(key, LONGEST_KEY)
        visit = Visit(NO_REQUEST, NO_ADDRESS, policy.endpoint, [])
        if (outer := self._serving.get()) is not None and not outer.finished:
            visit.request, visit.address = outer.request, outer.address
            visit.join(outer)
        if policy.on:
            visit.claims.append(Claim(policy.for_address(visit.address), key, cost))
        return visit


def _text(key: object) -> str:
    """Ids may be numbers or UUIDs."""
    if key is None:
        raise TypeError("a key is text, a number or a UUID, not None")
    return str(key)
