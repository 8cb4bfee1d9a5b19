"""Services that each have a few calm hours, and then from one to three kinds of trouble at once.

Everything is drawn from a seed, and the labels are model-labelled: each refusal carries the trouble that the generator
meant it to come from. Services differ in their limits, algorithms, callers and habits of retrying, and troubles in
size, speed and overlap, with no regard to how causes are found. Harmless releases and changes come at random. Every
request goes through the real limiter.
"""

import copy
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from random import Random
from typing import NamedTuple

from benchmarks.attack_corpus import DAY, HOUR, MINUTE, START
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.changes import add_mark
from throttlewatch.events import PolicyReport, Sink
from throttlewatch.limiter import Request
from throttlewatch.limiter.core import SimulatedLimiter
from throttlewatch.replay.storing import replay_sink
from throttlewatch.times import to_time

CALM = 100 * MINUTE
MOST_A_MINUTE = 150
"""Of a policy's ordinary requests. It keeps the corpus small."""
_STYLES = ("gives up", "waits", "retries at once")


@dataclass(eq=False)
class Trouble:
    kind: str
    cause: str
    attackers: set[str] = field(default_factory=set)


class Caller(NamedTuple):
    """A client of the policy `api`, or with no `name` a visitor of `web`."""

    policy: str
    ip: str
    name: str
    user_agent: str
    per_minute: float
    burst: int
    style: str


class Call(NamedTuple):
    time: float
    caller: Caller
    trouble: Trouble | None = None
    account: str = ""
    retries: int = 0


class Refusal(NamedTuple):
    """Or a failed login. With no `trouble`, it is one of the ordinary few."""

    time: float
    labels: dict[str, str]
    trouble: Trouble | None


class World:
    """One service. With `reports` false, its limiter is too old to report its policies."""

    def __init__(self, number: int, random: Random, reports: bool) -> None:
        self.name, self.random, self.reports = f"world-{number}", random, reports
        self.start = START + 20 * DAY + number * 7 * HOUR + random.uniform(0, HOUR)
        self.end = self.start + CALM + self.between(25, 90) * MINUTE
        self._addresses = (str(IPv4Address((44 << 24) + (number << 14) + n)) for n in itertools.count(1))
        self.limits = {"api": self.between(10, 200), "web": self.between(10, 100)}
        self._periods = {name: random.choice([10 if n > 60 else 60, 60, 60, 300]) for name, n in self.limits.items()}
        policies = {
            name: {
                "match": {"path": f"/{name}"},
                "key": "client" if name == "api" else "ip",
                "algorithm": random.choice(["fixed_window", "sliding_window", "token_bucket"]),
                "limit": self.limit(name, limit),
            }
            for name, limit in self.limits.items()
        }
        lock = {"match": {"path": "/login"}, "key": "target", "count": "failures", "limit": "5/15m"}
        policies |= {"login": {"match": {"path": "/login"}, "key": "ip", "limit": "20/minute"}, "account": lock}
        self.config = {"service": self.name, "release": "1", "policies": policies}
        self.callers = {name: list(self._population(name)) for name in self.limits}
        self.changes: list[tuple[float, Callable[[dict], object]]] = []
        self.marks: list[float] = []
        self.lowered: dict[str, tuple[float, Trouble]] = {}
        self.refusals: list[Refusal] = []
        self.troubles: list[Trouble] = []

    def between(self, low: float, high: float) -> float:
        return math.exp(self.random.uniform(math.log(low), math.log(high)))

    def limit(self, policy: str, per_minute: float) -> str:
        return f"{max(round(per_minute * self._periods[policy] / 60), 2)}/{self._periods[policy]}s"

    def caller(self, policy: str, per_minute: float, style: str = "", burst: int = 0, user_agent: str = "") -> Caller:
        ip, random = next(self._addresses), self.random
        name = f"client-{ip}@{self.name}" if policy == "api" else ""
        user_agent = user_agent or f"browser-{int(self.between(1, 200))}"
        style = style or random.choices(_STYLES, [3, 2, 1])[0]
        return Caller(policy, ip, name, user_agent, per_minute, burst or random.choice([1, 1, 2, 4]), style)

    def _population(self, policy: str) -> Iterator[Caller]:
        """Alike or very uneven. The busiest is well under the limit, or so near it that it is refused now and then."""
        skew = self.random.uniform(0.3, 1.6)
        sizes = [self.random.lognormvariate(0, skew) for _ in range(round(self.between(8, 200)))]
        scale, total = self.limits[policy] / self.between(1.4, 4) / max(sizes), 0.0
        for count, size in enumerate(sizes):
            if (total := total + size * scale) < MOST_A_MINUTE or count < 6:
                yield self.caller(policy, size * scale)

    def calls(
        self, caller: Caller, start: float, trouble: Trouble | None = None, times: float = 1, ramp: float = 0
    ) -> Iterator[Call]:
        """From `start` to the end. Its pace reaches `times` its own after `ramp`."""
        time = start
        while (time := time + self.random.expovariate(caller.per_minute * times / MINUTE / caller.burst)) < self.end:
            if self.random.random() * ramp <= time - start:
                yield from (Call(time + n * 0.2, caller, trouble) for n in range(caller.burst))

    def deploy(self, time: float) -> None:
        if self.random.random() < 0.25:
            self.marks.append(time)
        else:
            self.changes.append((time, lambda config: config.update(release=f"{time:.0f}")))

    def set_limit(self, time: float, policy: str, times: float) -> None:
        limit = self.limit(policy, self.limits[policy] * times)
        self.changes.append((time, lambda config: config["policies"][policy].update(limit=limit)))

    def ordinary(self) -> Iterator[Call]:
        for _ in range(self.random.choice([0, 0, 1, 1, 2, 4])):
            self.deploy(self.random.uniform(self.start, self.end))
        if self.random.random() < 0.2:
            self.set_limit(self.random.uniform(self.start, self.start + CALM), self.random.choice([*self.limits]), 1.2)
        for caller in itertools.chain(*self.callers.values()):
            yield from self.calls(caller, self.start)

    def runaway_client(self, start: float, trouble: Trouble, policy: str) -> Iterator[Call]:
        """One that was there all along, or a new one."""
        style = self.random.choice(["gives up", "gives up", "retries at once"])
        new = self.caller("api", self.limits["api"] * self.between(1.5, 15), style, self.random.choice([1, 1, 5, 30]))
        old = self.random.choice([new, self.random.choice(self.callers["api"])])
        return self.calls(new._replace(name=old.name, ip=old.ip), start, trouble)

    def customer_over_its_limit(self, start: float, trouble: Trouble, policy: str) -> Iterator[Call]:
        """A job that sends batches, and waits when it is told to."""
        rate, batch = self.limits["api"] * self.between(1.1, 3), round(self.between(5, 60))
        return self.calls(self.caller("api", rate, "waits", batch), start, trouble)

    def office(self, start: float, trouble: Trouble, policy: str) -> Iterator[Call]:
        """Its staff browse from one address, and may or may not log in first."""
        staff, ip, logs_in = round(self.between(10, 200)), next(self._addresses), self.random.random() < 0.6
        total, arriving = self.limits["web"] * self.between(1.2, 5), self.between(2, 30) * MINUTE
        for number in range(staff):
            person, time = self.caller("web", total / staff)._replace(ip=ip), start + self.random.random() * arriving
            if logs_in:
                yield Call(time, person._replace(policy="login", style="waits"), trouble, f"staff-{number}-{ip}")
            yield from self.calls(person, time, trouble)

    def lowered_limit(self, start: float, trouble: Trouble, policy: str) -> Iterator[Call]:
        """To below what the busiest callers send, or even most of them."""
        rates = sorted(one.per_minute for one in self.callers[policy])
        pinched = rates[int(len(rates) * self.random.uniform(0.4, 0.95))]
        self.set_limit(start, policy, pinched / self.between(1.2, 3) / self.limits[policy])
        self.lowered[policy] = start, trouble
        return iter(())

    def bad_release(self, start: float, trouble: Trouble, policy: str) -> Iterator[Call]:
        """Some or all callers ask many times as often, at once or as it rolls out."""
        self.deploy(start)
        share, rollout = self.random.uniform(0.3, 1), self.random.choice([0.5, 2, 10, 20]) * MINUTE
        for caller in self.callers[policy]:
            if self.random.random() < share:
                yield from self.calls(caller, start + self.random.random() * rollout, trouble, self._surge(policy))

    def growth(self, start: float, trouble: Trouble, policy: str) -> Iterator[Call]:
        """Clients ask for more, addresses carry more people, and others arrive, within minutes or over an hour."""
        ramp, newcomers = self.between(2, 60) * MINUTE, self.random.uniform(0, 1)
        for caller in self.callers[policy]:
            for call in self.calls(caller, start, trouble, self._surge(policy) * self.between(0.4, 1), ramp):
                neighbour = caller._replace(user_agent=f"browser-{int(self.between(1, 12))}")
                yield call if caller.name else call._replace(caller=neighbour)
            if self.random.random() < newcomers:
                yield from self.calls(self.caller(policy, caller.per_minute), start, trouble, self.between(1, 4), ramp)

    def _surge(self, policy: str) -> float:
        """Enough to take several callers past the limit."""
        fifth = sorted(one.per_minute for one in self.callers[policy])[-5]
        return self.limits[policy] / fifth * self.between(0.8, 2)

    def scraper(self, start: float, trouble: Trouble, policy: str) -> Iterator[Call]:
        return self._scrapers(start, trouble, self.random.randint(1, 3), self.between(2.5, 15))

    def fleet_of_scrapers(self, start: float, trouble: Trouble, policy: str) -> Iterator[Call]:
        addresses = round(self.between(8, 80))
        return self._scrapers(start, trouble, addresses, self.between(1.3, 1.5 + 30 / addresses))

    def _scrapers(self, start: float, trouble: Trouble, count: int, times: float) -> Iterator[Call]:
        user_agent, joining = self.random.choice(["tool", "browser-1", ""]), self.between(0.2, 15) * MINUTE
        for _ in range(count):
            bot = self.caller("web", self.limits["web"] * times * self.between(0.7, 1.4), "gives up", 1, user_agent)
            trouble.attackers.add(bot.ip)
            yield from self.calls(bot, start + self.random.random() * joining, trouble)

    def stuffing(self, start: float, trouble: Trouble, policy: str) -> Iterator[Call]:
        addresses = round(self.between(1, 30))
        for _ in range(addresses):
            bot = self.caller("login", self.between(5, 200) / addresses**0.7, "gives up", 1, "tool")
            trouble.attackers.add(bot.ip)
            for call in self.calls(bot, start + self.random.random() * 5 * MINUTE, trouble):
                yield call._replace(account=f"stranger-{self.random.randrange(5000)}@{self.name}")

    def play(self, store: EventStore, calls: list[Call]) -> None:
        order = itertools.count()
        waiting = [(call.time, next(order), call) for call in calls]
        heapq.heapify(waiting)
        now, config, changes = self.start, self.config, sorted(self.changes, key=lambda change: -change[0])
        with (
            replay_sink(store) as sink,
            SimulatedLimiter(config, clock=lambda: now, sink=self._filtered(sink), source=self.name) as limiter,
        ):
            while waiting and waiting[0][0] < self.end:
                while changes and changes[-1][0] <= waiting[0][0]:
                    now, change = changes.pop()
                    change(config := copy.deepcopy(config))
                    limiter.apply(config)
                now, _, call = heapq.heappop(waiting)
                if (wait := self._ask(limiter, call, now)) and call.retries < 2 and call.caller.style != "gives up":
                    wait = math.ceil(wait) + self.random.random() if call.caller.style == "waits" else 1.1
                    heapq.heappush(waiting, (now + wait, next(order), call._replace(retries=call.retries + 1)))
        for time in self.marks:
            add_mark(store, f"deploy {time:.0f}", to_time(round(time * 1000)), self.name)

    def _filtered(self, sink: Sink) -> Sink:
        if not self.reports:
            send = sink.send
            sink.send = lambda events: send([one for one in events if not isinstance(one, PolicyReport)])
        return sink

    def _ask(self, limiter: SimulatedLimiter, call: Call, now: float) -> float:
        """The seconds to wait, if it is refused."""
        caller, account = call.caller, call.account or None
        fields = {"client": caller.name or None, "target": account, "user_agent": caller.user_agent}
        decision = limiter.check(Request("GET", f"/{caller.policy}", caller.ip, **fields))
        if decision and not (account and caller.ip in call.trouble.attackers):
            if account:
                decision.refund()
            return 0
        since, lowered = self.lowered.get(caller.policy, (math.inf, None))
        labels = {"service": self.name, "policy": decision.policy, "client": caller.name or caller.ip, "ip": caller.ip}
        self.refusals.append(
            Refusal(now, labels | {"target": call.account}, call.trouble or (lowered if now > since else None))
        )
        return decision.retry_after


KINDS = {
    World.runaway_client: "one-caller",
    World.customer_over_its_limit: "one-caller",
    World.office: "shared-address",
    World.lowered_limit: "limit-changed",
    World.bad_release: "release",
    World.growth: "growth",
    World.scraper: "attack",
    World.fleet_of_scrapers: "attack",
    World.stuffing: "attack",
}


def fill(store: EventStore, seed: int, count: int) -> list[World]:
    """Half have one trouble, and the rest two or three that begin within half an hour. One in eight is an old limiter.

    A world has at most one scraping, and one trouble across the callers of each policy: two would be a single cause.
    """
    worlds = []
    for number, first in zip(range(count), itertools.cycle(KINDS), strict=False):
        random = Random(f"{seed} {number}")
        world = World(number, random, reports=number % 8 != 7)
        calls, policies, taken = list(world.ordinary()), random.sample(["api", "web"], 2), set()
        for kind in [first, *random.choices(list(KINDS), k=random.choice([0, 0, 1, 2]))]:
            is_across = KINDS[kind] in ("limit-changed", "release", "growth")
            sort = "scraping" if "scraper" in kind.__name__ else kind
            if (sort in taken and KINDS[kind] not in ("one-caller", "shared-address")) or (is_across and not policies):
                continue
            taken.add(sort)
            world.troubles.append(trouble := Trouble(kind.__name__.replace("_", " "), KINDS[kind]))
            start = world.start + CALM + random.uniform(0, min(30 * MINUTE, (world.end - world.start - CALM) / 2))
            calls += kind(world, start, trouble, policies.pop() if is_across else "")
        world.play(store, calls)
        worlds.append(world)
    return worlds
