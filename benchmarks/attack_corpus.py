"""Two weeks of logins and API calls at services of several sizes, with labelled attacks and innocent look-alikes.

Everything is drawn from a seed, and the labels are model-labelled: they say what the generator meant. Sizes and speeds
are drawn with no regard to the rules' thresholds or to the size of the service, so some attacks are too small or too
slow to be seen. Every request goes through the real limiter, under the policies of `examples/login.yaml`.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from ipaddress import IPv4Address
from random import Random
from typing import NamedTuple

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.limiter import Request
from throttlewatch.limiter.core import SimulatedLimiter
from throttlewatch.replay.storing import replay_sink

MINUTE, HOUR, DAY = 60, 3600, 86_400
START = datetime(2026, 3, 2, tzinfo=UTC).timestamp()
QUIET_DAYS, DAYS, SLOT = 7, 14, 8 * HOUR
POLICIES = {
    "login-address": {"match": {"path": "/login"}, "key": "ip", "algorithm": "sliding_window", "limit": "20/minute"},
    "account": {
        "match": {"path": "/password"},
        "key": "target",
        "count": "failures",
        "algorithm": "fixed_window",
        "limit": "5/15m",
    },
    "api": {"match": {"path": "/api"}, "key": "client", "algorithm": "fixed_window", "limit": "10/minute"},
}


class Call(NamedTuple):
    """A login, or with no `account`, an API call."""

    time: float
    ip: str
    account: str = ""
    right: bool = False
    client: str = ""
    user_agent: str = ""
    is_patient: bool = False  # Whether the caller is a person, who comes back after being refused for the address.


@dataclass
class Case:
    """`rule` is the one that should fire, and empty for a look-alike. `taken` are the accounts that an attacker got."""

    kind: str
    rule: str
    service: str
    start: float
    end: float
    taken: set[str] = field(default_factory=set)
    addresses: set[str] = field(default_factory=set)  # The attacker's own.


class Service:
    """Its people, and the things that can happen to it. `size` is its logins in an average hour."""

    def __init__(self, number: int, size: float, random: Random) -> None:
        self.number, self.name, self.size, self.random = number, f"service-{number}", size, random
        self._addresses = (str(IPv4Address((10 << 24) + (number << 19) + n)) for n in itertools.count())
        self._strangers = (f"person-{n}@{self.name}" for n in itertools.count(10**6))
        self.carriers = self.addresses(4)
        self.people = [(f"person-{n}@{self.name}", next(self._addresses)) for n in range(round(size * 40))]

    def addresses(self, count: float) -> list[str]:
        return list(itertools.islice(self._addresses, round(count)))

    def between(self, low: float, high: float) -> float:
        """Each order of magnitude is as likely as another."""
        return math.exp(self.random.uniform(math.log(low), math.log(high)))

    def browser(self) -> str:
        """A few are common, and many are rare."""
        return f"browser-{int(self.between(1, 200))}"

    def times(self, start: float, length: float, count: float) -> list[float]:
        return sorted(start + self.random.random() * length for _ in range(round(count)))

    def arrivals(self, start: float, length: float, per_hour: float) -> Iterator[float]:
        """Four times as busy in the afternoon as at night."""
        for time in self.times(start, length, 1.6 * per_hour * length / HOUR):
            if self.random.random() * 1.6 < 1 - 0.6 * math.cos((time / HOUR - 3) / 24 * math.tau):
                yield time

    def login(self, time: float, ip: str, account: str, mistypes: float = 0.1, forgets: float = 0.03) -> Iterator[Call]:
        """A person, who may get the name wrong, mistype the password, or have forgotten it and perhaps reset it."""
        random = self.random
        tries = [account.replace("@", "x@")] * (random.random() < 0.02)
        forgot = random.random() < forgets
        tries += [account] * (
            random.randint(2, 6) if forgot else (random.random() < mistypes) * random.choice([1, 1, 2])
        )
        own = {"user_agent": self.browser(), "is_patient": True}
        for name in tries:
            yield Call(time, ip, name, **own)
            time += random.lognormvariate(math.log(12), 0.8)
        if not forgot or random.random() < 0.5:
            yield Call(time + forgot * self.between(2 * MINUTE, 30 * MINUTE), ip, account, True, **own)

    def api_session(self, time: float, ip: str, client: str, calls: int) -> Iterator[Call]:
        return (Call(at, ip, client=client) for at in self.times(time, 20, calls))

    def ordinary(self, start: float, length: float, times: float = 1, *, new: float = 0.05, **habits) -> Iterator[Call]:
        """People log in from home, from a carrier's shared address, or from somewhere new."""
        random = self.random
        for time in self.arrivals(start, length, self.size * times):
            account, ip = random.choice(self.people)
            if random.random() < new:
                account, ip = next(self._strangers), next(self._addresses)
            place = random.random()
            ip = ip if place < 0.65 else random.choice(self.carriers) if place < 0.85 else next(self._addresses)
            yield from self.login(time, ip, account, **habits)
            if random.random() < 0.3:
                yield from self.api_session(time + MINUTE, ip, account, 1 + int(random.expovariate(0.35)))

    def guesses(self, start: float, length: float, addresses: list[str], each: tuple[int, int]) -> Iterator[Call]:
        """Each address tries some accounts once. Most are strangers here, and up to 3% of the passwords are right.

        The tool gives its own name, passes for one browser, or passes for another each time.
        """
        random, luck = self.random, self.random.uniform(0, 0.03)
        tool = random.choice(["tool", self.browser(), None])
        for ip in addresses:
            for time in self.times(start, length, random.randint(*each)):
                right = random.random() < luck
                account = random.choice(self.people)[0] if right or random.random() < 0.2 else next(self._strangers)
                yield Call(time, ip, account, right, user_agent=tool or self.browser())

    def fast_stuffing(self, start: float) -> Iterator[Call]:
        count = round(self.between(50, 3000))
        return self.guesses(start, count / self.between(0.3, 10), self.addresses(1), (count, count))

    def slow_stuffing(self, start: float) -> Iterator[Call]:
        hours = self.between(1, 4)
        count = round(self.between(10, 200) * hours)
        return self.guesses(start, hours * HOUR, self.addresses(1), (count, count))

    def botnet_stuffing(self, start: float) -> Iterator[Call]:
        return self.guesses(start, self.between(5, 120) * MINUTE, self.addresses(self.between(5, 100)), (10, 60))

    def stuffing_through_a_carrier(self, start: float) -> Iterator[Call]:
        count = round(self.between(30, 1000))
        return self.guesses(start, self.between(5, 60) * MINUTE, self.carriers[:1], (count, count))

    def attack_on_one_account(self, start: float) -> Iterator[Call]:
        account, length = self.random.choice(self.people)[0], self.between(2, 180) * MINUTE
        for ip in self.addresses(self.between(15, 1000)):
            yield from (Call(time, ip, account) for time in self.times(start, length, self.random.randint(1, 3)))

    def spray(self, start: float) -> Iterator[Call]:
        each = (1, self.random.randint(1, 8))
        return self.guesses(start, self.between(5, 180) * MINUTE, self.addresses(self.between(50, 2000)), each)

    def spray_from_one_ipv6_network(self, start: float) -> Iterator[Call]:
        network = f"2001:db8:{self.number + 1:x}:{self.random.randrange(1, 2**16):x}::"
        addresses = [f"{network}{n + 1:x}" for n in range(round(self.between(100, 2000)))]
        return self.guesses(start, self.between(10, 120) * MINUTE, addresses, (1, 1))

    def scraping_by_many_clients(self, start: float) -> Iterator[Call]:
        """Anonymous, or each under a client id of its own."""
        length, calls = self.between(5, 60) * MINUTE, self.random.randint(13, 30)
        addresses = self.addresses(self.between(50, 600))
        for ip in addresses:
            for time in self.times(start, length, self.random.randint(1, 3)):
                yield from self.api_session(time, ip, f"scraper-{ip}@{self.name}" * (len(addresses) % 2), calls)

    def office(self, start: float) -> Iterator[Call]:
        """A new customer's staff arrive together, and many of them mistype."""
        [ip], mistypes = self.addresses(1), self.random.uniform(0.2, 1)
        for time in self.times(start, self.between(2, 45) * MINUTE, self.between(20, 400)):
            yield from self.login(time, ip, next(self._strangers), mistypes)

    def mobile_carrier(self, start: float) -> Iterator[Call]:
        """A carrier moves its subscribers behind an address that has not been seen before."""
        [ip] = self.addresses(1)
        for time in self.times(start, 3 * HOUR, 3 * self.between(50, 600)):
            yield from self.login(time, ip, self.random.choice(self.people)[0], mistypes=0.2)

    def launch_day(self, start: float) -> Iterator[Call]:
        """Up to twenty times the people, half of them new or back after long, and more forgetful."""
        return self.ordinary(start, 3 * HOUR, self.between(4, 20), new=0.5, forgets=self.random.uniform(0.03, 0.07))

    def expired_password_in_a_script(self, start: float) -> Iterator[Call]:
        """From one host or a fleet, it logged in until `start`, and then goes on trying."""
        account, every = next(self._strangers), self.between(1, 15) * MINUTE
        for ip in self.addresses(self.between(1, 40)):
            first = start - 2 * HOUR + self.random.random() * every
            times = (first + n * every for n in range(int(5 * HOUR / every)))
            yield from (Call(time, ip, account, right=time < start) for time in times)


KINDS: dict[Callable[[Service, float], Iterator[Call]], str] = {
    Service.fast_stuffing: "credential-stuffing",
    Service.slow_stuffing: "credential-stuffing",
    Service.botnet_stuffing: "credential-stuffing",
    Service.stuffing_through_a_carrier: "credential-stuffing",
    Service.attack_on_one_account: "account-attack",
    Service.spray: "password-spray",
    Service.spray_from_one_ipv6_network: "password-spray",
    Service.scraping_by_many_clients: "rejection-surge",
    Service.office: "",
    Service.mobile_carrier: "",
    Service.launch_day: "",
    Service.expired_password_in_a_script: "",
}


CAUSES = {
    "office": "shared-address",
    "mobile carrier": "shared-address",
    "launch day": "growth",
    "expired password in a script": "one-caller",
    "an ordinary week": "unknown",
}
"""Of the look-alikes' alerts. Every other case is an `attack`."""


def service_at(address: str) -> str:
    """Each service is visited from ranges of its own."""
    number = int(address.split(":")[2], 16) - 1 if ":" in address else int(IPv4Address(address)) >> 19 & 31
    return f"service-{number}"


def fill(store: EventStore, seed: int, services: int) -> list[Case]:
    """After a quiet week, each service has a case in every `SLOT`. They have from 10 to 300 logins an hour."""
    random, cases = Random(seed), []
    kinds = itertools.chain.from_iterable(random.sample(list(KINDS), len(KINDS)) for _ in itertools.count())
    for number in range(services):
        service = Service(number, 10 * 30 ** ((number + random.random()) / services), random)
        calls: list[tuple[Call, Case | None]] = [(call, None) for call in service.ordinary(START, DAYS * DAY)]
        for slot, kind in zip(range(QUIET_DAYS * DAY, DAYS * DAY, SLOT), kinds, strict=False):
            start = START + slot
            cases.append(Case(kind.__name__.replace("_", " "), KINDS[kind], service.name, start, start + SLOT))
            own = list(kind(service, start + random.uniform(0, 2) * HOUR))
            calls += [(call, cases[-1]) for call in own]
            cases[-1].addresses = {call.ip for call in own if KINDS[kind]} - {*service.carriers}
        _play(store, service.name, calls, random)
    return cases


def _play(store: EventStore, service: str, calls: list[tuple[Call, Case | None]], random: Random) -> None:
    """As in the manual's login handler, a refusal by address does not know the account."""
    order = itertools.count()
    waiting = [(call.time, next(order), call, case) for call, case in calls]
    heapq.heapify(waiting)
    now, config = waiting[0][0], {"service": service, "policies": POLICIES}
    with replay_sink(store) as sink, SimulatedLimiter(config, clock=lambda: now, sink=sink, source=service) as limiter:
        while waiting:
            if waiting[0][0] // DAY > now // DAY:
                limiter.flush()
            now, _, call, case = heapq.heappop(waiting)
            if not call.account:
                limiter.check(Request("GET", "/api", call.ip, client=call.client or None))
            elif limiter.check(Request("POST", "/login", call.ip)):
                attempt = limiter.check(
                    Request("POST", "/password", call.ip, target=call.account, user_agent=call.user_agent)
                )
                if attempt and call.right:
                    attempt.refund()
                    if case and case.rule:
                        case.taken.add(call.account)
            elif call.is_patient and random.random() < 0.8:
                heapq.heappush(waiting, (now + random.uniform(20, 120), next(order), call, case))
