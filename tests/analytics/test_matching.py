"""Which refusals and requests two reporters both saw."""

import random
from datetime import timedelta

import pytest

from tests.support.events import NOON, rejection, snapshot
from throttlewatch.analytics.writing.matching import counted_elsewhere, id_of, match_refusals

IP = "203.0.113.7"


def refusal(second=0, **fields):
    known = {"ip": IP, "method": "POST", "path": "/login", "ts": NOON + timedelta(seconds=second)}
    return rejection(**known | fields)


def logged(second=0, **fields):
    return refusal(second, **{"source": "log:a", "service": "web", "policy": "access-log", **fields})


def traced(second=0, **fields):
    return refusal(second, **{"source": "trace:a", "service": "node", "policy": "opentelemetry", **fields})


@pytest.mark.parametrize(
    ("seen", "kept", "is_same"),
    [
        (logged(), refusal(0.9), True),
        (logged(5), refusal(), True),
        (logged(), refusal(5.1), False),
        (logged(ip="203.0.113.8"), refusal(), False),
        (logged(method="GET"), refusal(), False),
        (logged(status=503), refusal(), False),
        (logged(path="/api/v1/login"), refusal(), True),
        (logged(path="/a/login"), refusal(path="/b/login"), False),
        (logged(), refusal(ip="10.0.0.2", forwarded_for=f"forged, {IP}"), True),
        (logged(), refusal(ip="10.0.0.2", forwarded_for="203.0.113.8"), False),
        (logged(ip="10.0.0.9", forwarded_for=IP), refusal(), True),
        (logged(), refusal(ip="127.0.0.1"), False),
        (logged(service="shop"), refusal(ip="127.0.0.1"), True),
        (logged(user_agent="curl"), refusal(ip="127.0.0.1", user_agent="curl"), True),
        (logged(ip="10.0.0.9", service="shop"), refusal(), False),
        (logged(ip="192.0.2.1", request_id="r"), refusal(request_id="r"), True),
        (traced(ip="192.0.2.1", trace_id="t"), refusal(trace_id="t"), True),
        (traced(ip="", service="shop"), refusal(), True),
        (traced(), logged(), True),
        (logged(service="other"), logged(), False),
        (logged(policy="api@docker"), refusal(), False),
        (logged(policy="api@docker"), refusal(source="gate:1"), True),
        (traced(), logged(policy="api@docker"), False),
    ],
)
def test_what_is_one_refusal(seen, kept, is_same):
    for held, stored in ([seen], [kept]), ([kept], [seen]), ([kept, seen], []):
        found = [(id_of(match), match.partner) for match in match_refusals(held, stored, [])]
        assert found == [(id_of(seen), id_of(kept))] * is_same


@pytest.mark.parametrize("seed", range(12))
def test_each_refusal_is_left_once_in_any_order_of_reporters(seed):
    chance = random.Random(seed)
    skew, limiter, log, trace = chance.uniform(-3, 3), [], [], []
    for second in sorted(chance.uniform(0, 40) for _ in range(80)):
        request = {"ip": f"203.0.113.{chance.randrange(2)}", "path": chance.choice(["/login", "/a"])}
        log.append(logged(int(second + skew), **request))
        if chance.random() < 0.7:  # Or else the proxy refused it.
            limiter.append(refusal(second, **request))
            trace += [traced(second, **request)] * (chance.random() < 0.5)
    stored, matches = [], []
    for held in chance.sample([limiter, log, trace], 3):
        matches += match_refusals(held, stored, matches)
        stored = [event for event in stored + held if id_of(event) not in set(map(id_of, matches))]
    assert len(stored) == len(log)
    assert [event for event in stored if event.source == "test"] == limiter


def test_requests_are_matched_by_endpoint_and_carried_within_a_minute():
    def total(source, second, endpoint, requests, seconds=10):
        at = NOON + timedelta(seconds=second)
        return snapshot(source=source, ts=at, policy="*", endpoint=endpoint, requests=requests, seconds=seconds)

    limiter = [total("a", 0, "/users/{name}", 5), total("b", 0, "/login", 9, 60), total("a", 0, "/healthz", 4)]
    log = [
        total("log:a", 0, "/api/users/ann", 3),
        total("log:a", 10, "/users/{id}", 3),
        total("log:a", 0, "/static/app.js", 7),
        total("log:a", 50, "/login", 8),
        total("log:a", 60, "/login", 1),
    ]
    trace = [total("trace:a", 10, "/users/:name", 9)]
    found = counted_elsewhere([*trace, *log, *limiter], [], lambda service: [service])
    assert [found[id_of(row)][0] for row in log + trace] == [3, 2, 0, 8, 0, 6]
