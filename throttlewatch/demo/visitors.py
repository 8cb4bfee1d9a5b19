"""Who visits the sample shop, and when. The simulated day and the live traffic both come from here."""

import heapq
import itertools
import math
from collections.abc import Iterator
from operator import itemgetter
from random import Random
from typing import NamedTuple

from throttlewatch.limiter import Request


class Visit(NamedTuple):
    time: float
    request: Request
    knows_password: bool = False


Visits = Iterator[Visit]

HOUR_SECONDS = 3600
CUSTOMERS = 400
_BROWSERS = ("Mozilla/5.0 (X11; Linux x86_64) Firefox/140.0", "Mozilla/5.0 (iPhone) Safari/605.1.15")
_PLANS = dict.fromkeys(["billing", "shipping", "mobile-app"], "pro")
_PLANS |= dict.fromkeys(["inventory-sync", "price-feed"], "enterprise")


def _plan_of(client: str) -> str:
    return _PLANS.get(client, "free")


def past_day(end: float) -> Visits:
    """A day with a password guesser, a spray, a runaway API client and a scraper in it, each for a while."""
    random = Random(1)

    def hours_ago(hours: float, minutes: float) -> tuple[float, float]:
        return end - hours * HOUR_SECONDS, end - hours * HOUR_SECONDS + minutes * 60

    return _merged(
        *_everyday(end - 24 * HOUR_SECONDS, end, random),
        *(_guesser(f"198.51.100.{240 + n}", *hours_ago(17 - n / 20, 35), 0.5, random) for n in range(3)),
        _guesser("2001:db8:bad::7", *hours_ago(10, 12), 0.8, random),
        _spray(end - 7.5 * HOUR_SECONDS, "customer-88", random),
        _integration("price-feed", "192.0.2.52", *hours_ago(5.5, 45), 2.2, random),
        _scraper("203.0.113.201", *hours_ago(13, 50), random),
        _scraper("203.0.113.202", *hours_ago(2.5, 25), random),
    )


def under_attack(start: float) -> Visits:
    """From `start` on, without end: an attack on logins, a runaway client, an office, and readers of the feeds."""
    random = Random(2)
    return _merged(
        *_everyday(start, math.inf, random),
        _guesser("203.0.113.66", start, math.inf, 1.5, random),
        itertools.chain.from_iterable(
            _spray(start + hour * HOUR_SECONDS, f"customer-{17 + hour}", random) for hour in itertools.count()
        ),
        _integration("inventory-sync", "192.0.2.51", start, math.inf, 4, random),
        _office("192.0.2.200", start, random),
        *(_feed_reader(n, start, random) for n in range(1, 7)),
    )


def _merged(*visitors: Visits) -> Visits:
    return heapq.merge(*visitors, key=itemgetter(0))


def _times(start: float, end: float, per_second: float, random: Random) -> Iterator[float]:
    while (start := start + random.expovariate(per_second)) < end:
        yield start


def _everyday(start: float, end: float, random: Random) -> list[Visits]:
    partners = {"billing": 0.03, "shipping": 0.04, "mobile-app": 0.06} | {
        f"reseller-{n}": n / 800 for n in range(1, 15)
    }
    return [
        _customers(start, end, random),
        *(
            _integration(name, f"192.0.2.{10 + place}", start, end, per_second, random)
            for place, (name, per_second) in enumerate(partners.items())
        ),
    ]


def _customers(start: float, end: float, random: Random) -> Visits:
    """Busiest in the afternoon. A customer looks at a few pages; one in three is signed in."""
    for time in _times(start, end, 1.0, random):
        if random.random() > 0.6 - 0.4 * math.cos((time / HOUR_SECONDS - 3) / 24 * math.tau):
            continue
        number = (int(time // 300) * 16 + random.randrange(16)) * 167 % CUSTOMERS
        method, endpoint = random.choices(
            [("GET", "/"), ("GET", "/products/{id}"), ("GET", "/search"), ("POST", "/login"), ("POST", "/checkout")],
            [20, 50, 20, 6, 4],
        )[0]
        name = f"customer-{number}"
        yield Visit(
            time,
            Request(
                method,
                endpoint.format(id=random.randrange(500)),
                f"{'198.51.100' if number % 2 else '203.0.113'}.{number // 2 + (number // 2 >= 66)}",
                user=name if number % 3 == 0 and endpoint != "/login" else None,
                target=name if endpoint == "/login" else None,
                user_agent=_BROWSERS[number % 2],
                endpoint=endpoint,
            ),
            knows_password=endpoint == "/login" and random.random() < 0.92,
        )


def _guesser(ip: str, start: float, end: float, per_second: float, random: Random) -> Visits:
    for time in _times(start, end, per_second, random):
        account = f"customer-{random.randrange(CUSTOMERS)}"
        yield Visit(time, _login(ip, account, "curl/8.5.0"))


def _spray(start: float, victim: str, random: Random) -> Visits:
    """For five minutes, 150 addresses try three accounts each, under every limit. The last password is right."""
    for number in range(450):
        ip, account = f"198.18.{number % 6}.{10 + number % 150}", f"customer-{random.randrange(20 * CUSTOMERS)}"
        yield Visit(start + number / 1.5, _login(ip, account, _BROWSERS[0]))
    yield Visit(start + 300, _login("198.18.0.10", victim, _BROWSERS[0]), knows_password=True)


def _login(ip: str, account: str, user_agent: str) -> Request:
    return Request("POST", "/login", ip, target=account, user_agent=user_agent, endpoint="/login")


def _integration(client: str, ip: str, start: float, end: float, per_second: float, random: Random) -> Visits:
    for time in _times(start, end, per_second, random):
        endpoint = random.choice(("/api/orders", "/api/stock/{id}", "/api/stock/{id}"))
        path = endpoint.format(id=random.randrange(500))
        agent, plan = f"{client}/2.1", _plan_of(client)
        yield Visit(time, Request("GET", path, ip, client=client, plan=plan, user_agent=agent, endpoint=endpoint))


def _office(ip: str, start: float, random: Random) -> Visits:
    """A new customer's forty staff share one address."""
    for time in _times(start, math.inf, 1.2, random):
        number, endpoint = random.randrange(40), "/products/{id}"
        path, user_agent = endpoint.format(id=random.randrange(500)), _BROWSERS[number % 2]
        yield Visit(time, Request("GET", path, ip, user=f"staff-{number}", user_agent=user_agent, endpoint=endpoint))


def _feed_reader(number: int, start: float, random: Random) -> Visits:
    for time in _times(start, math.inf, 0.25 + number / 30, random):
        path, client = "/feeds/prices", f"reseller-{number}"
        ip = f"192.0.2.{12 + number}"
        yield Visit(time, Request("GET", path, ip, client=client, plan=_plan_of(client), endpoint=path))


def _scraper(ip: str, start: float, end: float, random: Random) -> Visits:
    for time in _times(start, end, 0.9, random):
        yield Visit(time, Request("GET", "/search", ip, user_agent="python-requests/2.32", endpoint="/search"))
