"""The machinery behind a `Limiter` and its middleware: the rules in force, the store, the queues and the emitter."""

import logging
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from math import floor

from throttlewatch.config.file_watch import FileWatch
from throttlewatch.events import Sink, delivery
from throttlewatch.limiter import lifecycle
from throttlewatch.limiter.holds import Hold
from throttlewatch.limiter.model import Claim, Decision, GiveBack, Visit
from throttlewatch.limiter.policies.matching import Plan, Rules
from throttlewatch.limiter.policies.paths import EndpointNames
from throttlewatch.limiter.policies.policy import Tables
from throttlewatch.limiter.policies.schema import FIXED_AT_START, ConfigError, LimiterConfig, load_config
from throttlewatch.limiter.policies.values import MAX_LIMIT
from throttlewatch.limiter.queues import Queues, Ticket
from throttlewatch.limiter.reporting.emitter import Emitter
from throttlewatch.limiter.reporting.recorder import Recorder
from throttlewatch.limiter.reporting.tally import CLOSED
from throttlewatch.limiter.stores.memory import MemoryStore
from throttlewatch.limiter.ticker import Ticker
from throttlewatch.limiter.web.responses import RawHeaders

log = logging.getLogger("throttlewatch.limiter")

TICK_SECONDS = 0.2
NO_LIMIT = MAX_LIMIT + 1


class Engine:
    def __init__(
        self, config: LimiterConfig, clock: Callable[[], float], sink: Sink | None, source: str | None
    ) -> None:
        self.clock, self.simulated = clock, sink is not None
        self.lock = threading.Lock()
        """Guards the counters in memory and the recorder."""
        self.visit: ContextVar[Visit | None] = ContextVar("throttlewatch_visit", default=None)
        """The request that the middleware is serving."""
        self.in_memory = self.simulated or config.store == "memory"
        self.store = MemoryStore(self.lock, clock) if self.in_memory else self._redis_store(config)
        self._ticker = Ticker("throttlewatch-emitter", TICK_SECONDS, self._tick)
        self.recorder = Recorder(
            config.service,
            self.lock,
            clock,
            keeps=self.simulated or bool(config.events),
            simulated=self.simulated,
            on_activity=self.begin_serving,
            on_backlog=self._ticker.hurry,
        )
        self._emitter: Emitter | None = None
        if sink is not None or config.events:
            open_sink = partial(delivery.open_sink, config.events or "") if sink is None else lambda: sink
            self._emitter = Emitter(
                config, self.recorder, self.store, open_sink, heartbeats=sink is None, source=source
            )
        self._queues = Queues()
        self._endpoint_names = EndpointNames()
        self._tables: Tables = {}
        self._watch: FileWatch | None = None
        self._serving = False
        self._run_is_open = True
        self.apply(config)
        if not self.simulated:
            lifecycle.enrol(self)
            self._start_ticking()

    def _redis_store(self, config: LimiterConfig) -> MemoryStore:
        try:
            from throttlewatch.limiter.stores.redis import RedisStore
        except ModuleNotFoundError:
            raise ConfigError("store: Redis needs the `redis` extra: pip install '.[redis]'") from None
        return RedisStore(self.lock, self.clock, config)

    def apply(self, config: LimiterConfig) -> None:
        """Put policies in force. One whose name, algorithm and key are as before keeps its counters."""
        rules = Rules(config, self._tables, self.in_memory, self._endpoint_names)
        with self.lock:
            now = int(self.clock() * 1e6 + 0.5) if self._tables else 0
            for policy in rules.variants():
                policy.table.configure(policy.limit, policy.period_us, policy.burst, config.max_keys, now)
            self._tables = {policy.counter_name: policy.table for policy in rules.variants()}
            self.rules = rules

    def admit_at_once(self, plan: Plan, key: str, headers: RawHeaders | None) -> int | None:
        """The commonest outcome in one pass: a plan with a `lane`, and room for `key` under each of its policies.

        Charges and counts the request, adds to `headers`, and returns what remains under the tightest enforced policy.
        Otherwise it returns None, having charged nothing, and `decide` is next.
        """
        least = NO_LIMIT
        self.lock.acquire()
        try:
            now = self.clock()
            now_us = floor(now * 1e6 + 0.5)
            for policy, cost in plan.lane:
                remaining = policy.table.take(key, now_us, cost)
                if remaining < 0:
                    for charged, cost in plan.lane:
                        if charged is policy:
                            return None
                        charged.table.give_back(key, now_us, cost)
                if policy.enforced:
                    if remaining < least:
                        least = remaining
                    if headers is not None:
                        policy.fields.add_to(headers, remaining, policy.table.peek(key, now_us)[1])
            tally = plan.tally
            if now >= tally.end or now < tally.start:
                tally = self.recorder.open(plan, now)
            tally.hits.append(key)
            return least
        finally:
            self.lock.release()

    def decide(self, visit: Visit, may_queue: bool) -> Decision:
        """Blocks for the store, and while the request waits in a queue."""
        claims, charge = _claims_to_take(visit) if visit.request.body_size else (visit.claims, True)
        if not (may_queue and charge) or self.simulated:
            return self._conclude(visit, self.store.take(claims, charge))
        ticket = Ticket(self._queues, claims, self.store.poll_seconds)
        try:
            while (
                not (give_back := self.store.take(claims, ticket.is_next())) and (pause := ticket.pause()) is not None
            ):
                ticket.sleep(pause)
        finally:
            ticket.leave()
        return self._conclude(visit, give_back)

    async def adecide(self, visit: Visit, may_queue: bool, on_queued: Callable[[], object] | None = None) -> Decision:
        """`decide` for an event loop. A request that is cancelled in a queue is counted, but not as refused."""
        claims, charge = _claims_to_take(visit) if visit.request.body_size else (visit.claims, True)
        if not (may_queue and charge) or self.simulated:
            return self._conclude(visit, await self.store.atake(claims, charge))
        ticket = Ticket(self._queues, claims, self.store.poll_seconds)
        try:
            while not (give_back := await self.store.atake(claims, ticket.is_next())):
                if (pause := ticket.pause()) is None:
                    break
                if on_queued is not None:
                    on_queued()
                await ticket.asleep(pause)
        except BaseException:
            self.recorder.record(visit, None, 0)
            raise
        finally:
            ticket.leave()
        return self._conclude(visit, give_back)

    def _conclude(self, visit: Visit, give_back: GiveBack | None) -> Decision:
        claims = visit.claims
        if give_back is None:
            refusing = None
            for claim in claims:
                if claim.policy.enforced and (refusing is None or claim.wait_us > refusing.wait_us):
                    refusing = claim
            if refusing is None or not refusing.wait_us:
                refusing, status = next(claim for claim in claims if claim.oversize and claim.policy.enforced), 413
            else:
                status = refusing.policy.status
            self.recorder.record(visit, refusing, status)
            return Decision(False, refusing.remaining, refusing.policy.name, status, refusing.wait_us / 1e6, claims)
        self.recorder.record(visit, None, 200)
        held, remaining = [], None
        for claim in claims:
            if claim.policy.enforced and (remaining is None or claim.remaining < remaining):
                remaining = claim.remaining
            if claim.policy.holds and not claim.wait_us and not claim.oversize:
                held.append(claim)
            if claim.policy.counters is not None:
                with self.lock:
                    claim.policy.counters.note(visit.request, visit.address, claim.key, self.clock())
        hold = Hold(held, give_back, self._queues, self.lock) if held else None
        return Decision(True, remaining, None, 200, 0.0, claims, hold)

    def watch(self, watch: FileWatch) -> None:
        self._watch = watch
        if not self.simulated:
            self._start_ticking()

    def reload(self) -> None:
        if self._watch is None:
            raise ConfigError("this limiter was not made from a file")
        config, old = load_config(self._watch.path), self.rules.config
        if fixed := [key for key in FIXED_AT_START if getattr(config, key) != getattr(old, key)]:
            log.warning("%s: a change to %s takes effect at the next restart", self._watch.path, ", ".join(fixed))
        self.apply(config.model_copy(update={key: getattr(old, key) for key in fixed}))
        log.warning("%s: reloaded, with the profile %s", self._watch.path, config.profile or "(none)")

    def begin_serving(self) -> None:
        if self._serving:
            return
        self._serving = self._run_is_open = True
        if self.simulated:
            return
        self._start_ticking()
        if lifecycle.begin_serving() and self.in_memory:
            log.warning(
                "This worker process counts in its own memory, so N workers admit N times each limit. "
                "With more than one worker, set `store: redis://...` in the policy file."
            )

    def _start_ticking(self) -> None:
        if self._emitter is not None or self._watch is not None:
            self._ticker.start()

    def _tick(self) -> None:
        self.flush()
        self._follow_edits()

    def _follow_edits(self) -> None:
        if self._watch is not None and self._watch.changed():
            try:
                self.reload()
            except ConfigError as error:
                log.error("The edited policy file was not applied, and the old policies stay in force.\n%s", error)

    def flush(self) -> None:
        if self._emitter is not None and self._run_is_open:
            self._emitter.flush(self.rules.policies.values(), serving=self._serving)

    def close(self) -> None:
        self._ticker.stop()
        with self.lock:
            was_open = self._run_is_open
            self._rest()
        if self._emitter is not None and was_open:
            self._emitter.flush(self.rules.policies.values(), final=True)
        self.store.close()

    def _rest(self) -> None:
        """Have the next request, if there is one, begin a new run."""
        self._serving = self._run_is_open = False
        self.recorder.tally = CLOSED
        self.rules.forget_plans()
        for policy in self.rules.variants():
            policy.tally = CLOSED

    def before_fork(self) -> None:
        if not self._serving and (self._emitter is None or self._emitter.sink is None):
            # A process that forks before it serves is a server's master, and has nothing to report.
            self._ticker.stop()
            for _ in range(2):  # An edit counts at the second look. A new worker must not start on old policies.
                self._follow_edits()
            self._run_is_open = self._serving or (self._emitter is not None and self._emitter.sink is not None)
            if self._run_is_open:
                self._start_ticking()
        if self._emitter is not None:
            self._emitter.lock.acquire()
        self.lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._rest()
            self._queues = Queues()
            self._ticker.after_fork()
            self.store.after_fork()
            self.recorder.forget()
            for policy in self.rules.variants():
                if policy.concurrent:
                    policy.table.states.clear()
        self.lock.release()
        if self._emitter is not None:
            if in_child:
                _inherited_sinks.append(self._emitter.sink)
                self._emitter.new_run()
            self._emitter.lock.release()
        if in_child and self._watch is not None:
            self._ticker.start()  # A worker follows edits before its first request too.


_inherited_sinks: list[Sink | None] = []
"""Kept, so that no finaliser in a child touches its parent's connections or spool."""


def _claims_to_take(visit: Visit) -> tuple[list[Claim], bool]:
    """The claims to put to the store, and whether it may charge them. A body over a cap is charged nothing."""
    if any(claim.oversize and claim.policy.enforced for claim in visit.claims):
        return visit.claims, False
    return [claim for claim in visit.claims if not claim.oversize], True
