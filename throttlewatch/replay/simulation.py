"""Running an access log's requests through the limiter, on the log's clock. Nothing here stores anything."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from throttlewatch.events import Event, Rejection, Sink
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.limiter import Request
from throttlewatch.limiter.core import SimulatedLimiter
from throttlewatch.limiter.policies.keys import client_of
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.replay.plans import CallerPlans


@dataclass
class ReplayResult:
    requests: int = 0
    refused: Counter[str] = field(default_factory=Counter)
    """By policy."""
    would_refuse: Counter[str] = field(default_factory=Counter)
    """By log-only policy."""
    requests_by_plan: Counter[str] = field(default_factory=Counter)
    refused_by_plan: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """Each client's refusals, where callers have plans."""
    first_time: float = 0
    last_time: float = 0


class Simulation:
    """A limiter whose clock is the time of the request in hand. It is that limiter's sink, and passes events on."""

    def __init__(
        self, config: LimiterConfig, sink: Sink | None = None, source: str = "replay", plans: CallerPlans | None = None
    ) -> None:
        self.outcome = ReplayResult()
        self._sink, self._plans = sink, plans
        self._now = [0.0]
        self._limiter = SimulatedLimiter(config, clock=partial(self._now.__getitem__, 0), sink=self, source=source)

    def run(self, entries: Sequence[Entry]) -> set[int]:
        """Take the next requests, which are in time order, and return the places of those refused.

        A log does not say how long a request took, so its concurrency slots are free again before the next one.
        """
        check, now, refused = self._limiter.check, self._now, set()
        for at, entry in enumerate(entries):
            now[0] = entry.epoch_seconds
            decision = check(_request(entry) if self._plans is None else self._on_plan(self._plans, entry))
            if not decision.allowed:
                refused.add(at)
            elif decision.hold is not None:
                decision.hold.refund(entry.status)
                decision.release()
        self._limiter.flush()
        if entries:
            self.outcome.requests += len(entries)
            self.outcome.first_time = self.outcome.first_time or entries[0].epoch_seconds
            self.outcome.last_time = entries[-1].epoch_seconds
        return refused

    def _on_plan(self, plans: CallerPlans, entry: Entry) -> Request:
        request = _request(entry)
        plan = plans.of(request.user, self._limiter.engine.policies.address(request))
        self.outcome.requests_by_plan[plan] += 1
        return replace(request, plan=plan)

    def client(self, entry: Entry) -> str:
        request = _request(entry)
        return client_of(request, self._limiter.engine.policies.address(request))[0]

    def finish(self) -> ReplayResult:
        """Hand over the last events, and close the sink."""
        self._limiter.close()
        if self._sink is not None:
            self._sink.close()
        return self.outcome

    def send(self, events: Sequence[Event]) -> None:
        rejections = [event for event in events if type(event) is Rejection]
        self.outcome.refused.update([event.policy for event in rejections if event.enforced])
        self.outcome.would_refuse.update([event.policy for event in rejections if not event.enforced])
        for event in rejections if self._plans else ():
            self.outcome.refused_by_plan[event.labels.get("plan", "")][event.client] += event.enforced
        if self._sink is not None:
            self._sink.send(events)

    def dropped(self) -> tuple[int, int]:
        return 0, 0

    def close(self) -> None:
        """`finish` closes the sink, which the limiter would not do after a log with no event."""


def _request(entry: Entry) -> Request:
    # By position, as keywords take twice as long.
    return Request(
        entry.method, entry.path, entry.ip, entry.user or None, None, None, (), None, entry.query, 1, 0,
        entry.forwarded_for, entry.user_agent, entry.request_id,
    )  # fmt: skip


def simulate(
    batches: Iterable[Sequence[Entry]],
    config: LimiterConfig,
    sink: Sink | None = None,
    source: str = "replay",
    plans: CallerPlans | None = None,
) -> ReplayResult:
    """Every event goes to `sink`, which is closed at the end. The policy file's `events` and `store` are not used."""
    simulation = Simulation(config, sink, source, plans)
    for entries in batches:
        simulation.run(entries)
    return simulation.finish()


@dataclass
class Difference:
    """One client's requests that are refused under only the first policy file, only the second, or both."""

    client: str
    only_first: int
    only_second: int
    both: int


def compare(
    batches: Iterable[Sequence[Entry]], first: LimiterConfig, second: LimiterConfig, plans: CallerPlans | None = None
) -> tuple[ReplayResult, ReplayResult, list[Difference]]:
    """Each outcome, and every client with a request that only one of the two refuses, the most affected first."""
    one, other = Simulation(first, plans=plans), Simulation(second, plans=plans)
    only_first: Counter[str] = Counter()
    only_second: Counter[str] = Counter()
    both: Counter[str] = Counter()
    # Where only one file trusts the proxy, it is the one that can tell clients apart.
    namer = other if second.trusted_proxies and not first.trusted_proxies else one
    for entries in batches:
        by_one, by_other = one.run(entries), other.run(entries)
        for counts, places in (
            (only_first, by_one - by_other),
            (only_second, by_other - by_one),
            (both, by_one & by_other),
        ):
            counts.update([namer.client(entries[at]) for at in places])
    differences = [
        Difference(client, only_first[client], only_second[client], both[client])
        for client in only_first.keys() | only_second.keys()
    ]
    differences.sort(key=lambda each: (-abs(each.only_first - each.only_second), each.client))
    return one.finish(), other.finish(), differences


def beyond_a_log(config: LimiterConfig, has_plans: bool = False) -> dict[str, str]:
    """The policies whose refusals a log cannot show, each with the reason."""
    reasons = {}
    for name, policy in config.policies.items():
        if policy.manual:
            reasons[name] = "only the application's own code applies it"
        elif policy.algorithm == "concurrency":
            reasons[name] = "a log does not say which requests overlapped"
        elif unknown := [part for part in policy.key if part in ("client", "api_key", "target")]:
            reasons[name] = f"a log has no `{unknown[0]}`"
        elif policy.match.groups:
            reasons[name] = "a log has no groups"
        elif policy.unit and not policy.costs:
            reasons[name] = f"a log has no {policy.unit}, so each request costs 1"
        elif policy.plans and not has_plans:
            reasons[name] = "a log has no plans, so everybody has its `limit`; give --plan or --plans"
        elif policy.queue:
            reasons[name] = "requests that would wait in its queue are counted as refused"
    return reasons
