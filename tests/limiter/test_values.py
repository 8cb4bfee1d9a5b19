"""Whatever is typed into a policy file or sent in a header is read, or refused with a message."""

import ipaddress
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

from tests.support.limiter import ANN, Clock, Collector, call, echo, sampled
from throttlewatch.limiter import ConfigError, LimiterConfig, RateLimitMiddleware, Request
from throttlewatch.limiter.core import SimulatedLimiter
from throttlewatch.limiter.policies.addresses import Addresses, Networks
from throttlewatch.limiter.policies.schema import json_schema
from throttlewatch.limiter.policies.values import MAX_LIMIT, MAX_PERIOD_SECONDS, parse_rate, parse_seconds

PIECES = [
    *"/:.,-_ %{}[]()*?|\\;=\0\ud800²٣",
    *["0", "1", "30", "9" * 30, "1e9", "s", "ms", "minute", " per ", "nan", "::", "10.0.0.1", "/8", "{id}", "q", "ip"],
    *["redis://", "http://", "kafka://", "unix", "Basic ", "client_id", ".."],
]
texts = st.lists(st.sampled_from(PIECES), max_size=6).map("".join) | st.text(max_size=8)
scalars = texts | st.none() | st.booleans() | st.integers() | st.floats()
anything = scalars | st.lists(scalars, max_size=2) | st.dictionaries(texts, scalars, max_size=2)
SECTIONS = {
    "PolicyConfig": ["policies", "p"],
    "MatchConfig": ["policies", "p", "match"],
    "ExcludeConfig": ["exclude"],
    "IdentityConfig": ["identity"],
}
PLACES = [[key] for key in LimiterConfig.model_fields] + [
    [*SECTIONS[name], key] for name, model in json_schema()["$defs"].items() for key in model["properties"]
]


def simulated(config):
    """Its events are encoded and read back in the test's own thread, so a bad one fails the test."""
    return SimulatedLimiter(config, clock=Clock(), sink=Collector(), source="s")


@sampled(300, 1500, place=st.sampled_from(PLACES), value=anything)
def test_any_value_of_any_setting_works_or_is_refused(place, value):
    data = section = {"policies": {"p": {"limit": "1/minute"}}}
    for key in place[:-1]:
        section = section.setdefault(key, {})
    section[place[-1]] = value
    with suppress(ConfigError), simulated(data) as limiter:
        assert limiter.check(Request(ip=ANN))
        limiter.check(Request(ip=ANN)).response()


@sampled(150, 500, text=texts)
def test_a_limit_that_is_read_is_in_bounds_and_reads_back(text):
    try:
        rate = parse_rate(f"30/{text}")
    except ValueError:
        return
    assert 1 <= rate.amount <= MAX_LIMIT
    assert 0.001 <= rate.period <= MAX_PERIOD_SECONDS
    assert abs(parse_rate(str(rate)).period / rate.period - 1) < 1e-9


@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_every_spelling_of_a_length_of_time_agrees(days, hours, minutes, seconds):
    total = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
    spellings = [
        total,
        f"{total} Seconds",
        f"{days}.{hours}:{minutes:02}:{seconds:02}",
        f"{days}d {hours}h{minutes}m{seconds}s",
    ]
    assert set(map(parse_seconds, spellings)) == {total}


@given(st.lists(st.tuples(st.integers(0, 255), st.integers(24, 32)), max_size=6), st.integers(0, 255))
def test_networks_agree_with_the_standard_library(blocks, last):
    networks = [ipaddress.ip_network(f"192.0.2.{start}/{bits}", strict=False) for start, bits in blocks]
    expected = any(ipaddress.ip_address(f"192.0.2.{last}") in network for network in networks)
    assert (Addresses(64)[f"192.0.2.{last}"] in Networks(map(str, networks))) == expected


HEADERS = ["x-forwarded-for", "x-user", "x-groups", "authorization", "content-length", "origin", "user-agent"]
sendable = texts.map(lambda text: text.encode(errors="replace").decode())


@sampled(80, 400, path=sendable, headers=st.dictionaries(st.sampled_from(HEADERS), sendable), body=sendable)
def test_no_request_fails_the_middleware(path, headers, body):
    identity = {"user_header": "x-user", "groups_header": "x-groups", "api_key_header": "authorization"}
    config = {
        "trusted_proxies": [ANN],
        "identity": {**identity, "client_from": "basic, query, form"},
        "policies": {"p": {"limit": "1/day", "key": ["client", "auto", "api_key"], "max_body": 2**24}},
    }
    headers["content-type"] = "application/x-www-form-urlencoded"
    with simulated(config) as limiter:
        app = RateLimitMiddleware(echo, limiter)
        statuses = [call(app, f"/{path}", headers=headers, chunks=[body.encode()]).status for _ in range(2)]
    assert statuses in ([200, 429], [413, 413])
