"""Ten minutes from noon in which a password guesser sets off both main rules."""

from datetime import timedelta

from tests.support.events import NOON, rejection, snapshot

GUESSER = {"client": "guesser", "ip": "203.0.113.7", "key": "203.0.113.7", "key_kind": "ip"}


def at(seconds):
    return NOON + timedelta(seconds=seconds)


def attack(**guesser):
    """1,000 requests: 300 rejections of the guesser, 10 of a client that waits as told, and 20 log-only ones."""
    guesser = GUESSER | {"method": "POST", "path": "/login", "retry_after": 30.0} | guesser
    events = [rejection(ts=at(2 * n), target=f"account-{n % 3}", **guesser) for n in range(300)]
    for minute in range(10):
        start = at(60 * minute)
        events.append(rejection(ts=start, client="patient", ip="192.0.2.9", retry_after=20.0))
        events += [
            rejection(ts=start, policy="search", endpoint="/search", enforced=False, client="crawler", ip="2001:db8::1")
            for _ in range(2)
        ]
        for policy in ("login", "*"):
            events.append(snapshot(ts=start, seconds=60, policy=policy, requests=60, rejected=31))
        for policy in ("search", "*"):
            events.append(
                snapshot(ts=start, seconds=60, policy=policy, endpoint="/search", requests=40, would_reject=2)
            )
    return events


def two_services():
    """The `attack`, and a scraper that `maps` refuses on many endpoints, and `billing` only long before its alert."""
    scraper = {"client": "scraper", "ip": "198.51.100.4", "service": "maps", "policy": "api"}
    events = [rejection(ts=at(n), endpoint=f"/tiles/{n % 30}", labels={"plan": "free"}, **scraper) for n in range(150)]
    events.append(rejection(ts=at(200), endpoint="/rare", **scraper))
    events.append(rejection(ts=at(-3 * 3600), **scraper | {"service": "billing"}))
    return [*attack(), *events, snapshot(service="billing", policy="*")]
