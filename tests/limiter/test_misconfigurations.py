"""A limiter that cannot tell callers apart says so once, with a line that mends it, and blames no proxy."""

import asyncio
import re

import pytest

from tests.support.limiter import ANN, Collector, acall, echo
from throttlewatch.config.yaml_file import parse_yaml
from throttlewatch.events import Heartbeat
from throttlewatch.limiter import Identity, Limiter, RateLimitMiddleware, Request

LOGIN = {"login": {"limit": "10/minute", "key": "ip"}}
PER_USER = {"api": {"limit": "10/minute", "key": "user"}}
CALLERS = [f"198.51.100.{number}" for number in range(200)]
EDGE = "162.158.0.1"


def visit(limiter, peer, headers, callers=CALLERS, **options):
    """The number of callers who are admitted, when each comes once. `{}` in a header stands for the caller."""
    app = RateLimitMiddleware(echo, limiter, **options)

    async def statuses():
        sent = ({name: text.format(ip) for name, text in headers.items()} for ip in callers)
        return [(await acall(app, ip=peer, headers=each)).status for each in sent]

    return asyncio.run(statuses()).count(200)


def reported(limiter, sink):
    limiter.close()
    return [event for event in sink.events if isinstance(event, Heartbeat)][-1].misconfigurations


@pytest.mark.parametrize(
    ("settings", "peer", "headers", "lines"),
    [
        ({}, "10.0.0.5", {"x-forwarded-for": "{}"}, ["trusted_proxies: [10.0.0.5]"]),
        ({}, "fd00::5", {"x-forwarded-for": "192.0.2.1, {}"}, ['trusted_proxies: ["fd00::5"]']),
        ({}, None, {"x-forwarded-for": "{}"}, ["trusted_proxies: [unix]"]),
        ({}, EDGE, {"x-forwarded-for": "{}"}, ["trusted_proxies: [cloudflare]"]),
        ({}, "10.0.0.5", {"x-forwarded-for": "{}, " + EDGE}, ["trusted_proxies: [10.0.0.5, cloudflare]"]),
        ({}, "10.0.0.5", {"x-real-ip": "{}"}, ["trusted_proxies: [10.0.0.5]", "client_address_header: X-Real-IP"]),
        ({"trusted_proxies": "private"}, "10.0.0.5", {"x-real-ip": "{}"}, ["client_address_header: X-Real-IP"]),
        ({"trusted_proxies": 1}, "10.0.0.5", {"forwarded": "for={}"}, ["client_address_header: Forwarded"]),
        (
            {"trusted_proxies": "private", "client_address_header": "CF-Connecting-IP"},
            "10.0.0.5",
            {"x-forwarded-for": "{}"},
            ["client_address_header: X-Forwarded-For"],
        ),
        (
            {"trusted_proxies": "127.0.0.1"},
            "172.17.0.1",
            {"x-forwarded-for": "{}"},
            ["trusted_proxies: [127.0.0.1, 172.17.0.1]"],
        ),
        (
            {"trusted_proxies": "10.0.0.0/8"},
            "10.0.0.5",
            {"x-forwarded-for": "{}, " + EDGE},
            ["trusted_proxies: [10.0.0.0/8, cloudflare]"],
        ),
    ],
)
def test_the_line_that_is_logged_tells_callers_apart(build, sink, caplog, settings, peer, headers, lines):
    limiter = build(LOGIN, sink=sink, **settings)
    assert visit(limiter, peer, headers) == 10
    [message] = reported(limiter, sink)
    assert caplog.messages == [f"{message}."]
    assert [line for line in re.findall("`(.*?)`", message) if line != "trusted_proxies: []"] == lines
    assert len(sink.rejections) == 190
    assert {(event.client, event.client_kind, event.ip) for event in sink.rejections} == {("", "proxy", "")}

    mended = build(LOGIN, sink=(sink := Collector()), **settings | parse_yaml("\n".join(lines), "the log").data)
    assert visit(mended, peer, headers) == 200
    assert reported(mended, sink) == []


@pytest.mark.parametrize(
    ("settings", "peer", "headers", "caller"),
    [
        ({"trusted_proxies": []}, "10.0.0.5", {"x-forwarded-for": "{}"}, "10.0.0.5"),
        ({"trusted_proxies": 0}, "10.0.0.5", {"x-real-ip": "{}"}, "10.0.0.5"),
        ({}, ANN, {"x-forwarded-for": "{}", "user-agent": "{}"}, ANN),
        ({}, "10.0.0.5", {}, "10.0.0.5"),
        ({}, "10.0.0.5", {"x-forwarded-for": "10.0.0.5", "user-agent": "{}"}, "10.0.0.5"),
        ({"trusted_proxies": "private"}, "10.0.0.5", {}, "10.0.0.5"),
        ({"trusted_proxies": "private"}, "10.0.0.5", {"x-forwarded-for": ANN, "x-real-ip": "{}"}, ANN),
        ({"trusted_proxies": "private"}, "10.0.0.5", {"x-forwarded-for": "{}, 10.0.0.9, " + ANN}, ANN),
        ({"trusted_proxies": "private", "client_address_header": "X-Real-IP"}, "::1", {"x-real-ip": ANN}, ANN),
    ],
)
def test_a_caller_is_still_named_and_raises_no_notice(build, sink, caplog, settings, peer, headers, caller):
    limiter = build(LOGIN, sink=sink, **settings)
    assert visit(limiter, peer, headers, CALLERS[:30]) == 10
    assert (reported(limiter, sink), caplog.messages) == ([], [])
    assert {(event.client, event.ip) for event in sink.rejections} == {(caller, caller)}


def test_an_insider_who_writes_the_header_among_real_traffic_is_named(build, sink):
    limiter = build(LOGIN, sink=sink, trusted_proxies="10.0.0.5")
    for first in range(0, 60, 3):
        visit(limiter, "10.0.0.5", {"x-forwarded-for": "{}"}, CALLERS[first : first + 3])
        visit(limiter, "10.0.0.5", {"x-forwarded-for": "{}, 10.9.9.9"}, [ANN])
    assert reported(limiter, sink) == []
    assert {event.ip for event in sink.rejections} == {"10.9.9.9"}


@pytest.mark.parametrize(
    ("settings", "fix"),
    [
        ({}, "have the proxy send X-Forwarded-For, and add `trusted_proxies: [10.0.0.5]`"),
        ({"trusted_proxies": "private"}, "have it send that header"),
    ],
)
def test_a_proxy_that_sends_no_header_shows_in_its_user_agents(build, sink, settings, fix):
    limiter = build(LOGIN, sink=sink, **settings)
    visit(limiter, "10.0.0.5", {"user-agent": "browser {}"}, CALLERS[:30])
    assert fix in reported(limiter, sink)[0]
    assert {event.ip for event in sink.rejections} == {""}


def test_many_proxies_are_summed_up_as_private(build, sink):
    limiter = build(LOGIN, sink=sink)
    for number in range(20):
        visit(limiter, f"10.0.0.{number}", {"x-forwarded-for": "{}"}, [ANN])
    assert "`trusted_proxies: [private]`" in reported(limiter, sink)[0]


def test_one_stray_request_raises_no_lasting_notice(build, sink, clock, caplog):
    limiter = build(LOGIN, sink=sink, trusted_proxies="10.0.0.5")
    limiter.check(Request(ip="10.9.9.9", forwarded_for=ANN))
    assert "trusted_proxies: [10.0.0.5, 10.9.9.9]" in caplog.text
    for _ in range(1600):
        clock.advance(0.1)
        limiter.check(Request(ip="10.0.0.5", forwarded_for=ANN))
    assert reported(limiter, sink) == []


def test_a_long_list_of_proxies_is_not_repeated(build, sink):
    limiter = build(LOGIN, sink=sink, trusted_proxies=CALLERS)
    visit(limiter, "10.0.0.5", {"x-forwarded-for": "{}"}, [ANN])
    assert "add the entries of `trusted_proxies: [10.0.0.5]`" in reported(limiter, sink)[0]


def test_health_checks_at_start_up_hide_no_proxy(build, sink, clock):
    limiter = build({"all": {"limit": "1000/minute"}}, sink=sink)
    visit(limiter, "10.0.0.5", {})
    clock.advance(1)
    visit(limiter, "10.0.0.5", {"x-forwarded-for": "{}"}, CALLERS[:2])
    assert len(reported(limiter, sink)) == 1


def test_a_signed_in_caller_behind_an_unlisted_proxy_is_named_but_has_no_address(build, sink):
    limiter = build(LOGIN, sink=sink)
    visit(limiter, "10.0.0.5", {"x-forwarded-for": "{}"}, CALLERS[:11], identify=lambda _: Identity(user="ann"))
    limiter.close()
    [event] = sink.rejections
    assert (event.client, event.ip, event.key, event.forwarded_for) == ("ann", "", "10.0.0.5", CALLERS[10])


def test_only_the_edit_that_mends_it_ends_the_notice(tmp_path, sink, caplog, clock):
    path = tmp_path / "limits.yaml"
    path.write_text("policies: {login: {limit: 10/minute}}\n")
    limiter = Limiter.from_file(path, sink=sink, clock=clock)
    for line in ("max_keys: 1000\n", "trusted_proxies: [10.0.0.5]\n"):
        visit(limiter, "10.0.0.5", {"x-forwarded-for": "{}"}, [ANN])
        path.write_text(path.read_text() + line)
        limiter.reload()
    assert reported(limiter, sink) == []
    assert caplog.text.count("Next step") == 1


@pytest.mark.parametrize(
    ("policies", "identify", "headers", "notices"),
    [
        (PER_USER, None, {}, 1),
        ({"api": {"limit": "10/minute", "match": {"signed_in": True}}}, None, {}, 1),
        (PER_USER, lambda _: None, {"authorization": "Token {}"}, 1),
        (PER_USER, lambda _: None, {}, 0),
        (PER_USER, lambda _: Identity(user="ann"), {"authorization": "Token {}"}, 0),
        ({"api": {**PER_USER["api"], "match": {"path": "/elsewhere"}}}, None, {}, 0),
        ({"api": {**PER_USER["api"], "mode": "off"}}, None, {}, 0),
        (LOGIN, None, {"authorization": "Token {}"}, 0),
    ],
)
def test_a_per_user_policy_that_never_sees_a_user(build, sink, caplog, policies, identify, headers, notices):
    limiter = build(policies, sink=sink)
    visit(limiter, ANN, headers, CALLERS[:30], identify=identify)
    assert len(reported(limiter, sink)) == len(caplog.messages) == notices
    assert caplog.text.count("The policy api limits nobody") == caplog.text.count("RateLimitThrottle") == notices


def test_the_first_user_ends_that_notice_for_good(build, sink):
    limiter = build(PER_USER, sink=sink)
    visit(limiter, ANN, {})
    visit(limiter, ANN, {}, [ANN], identify=lambda _: Identity(user="ann"))
    visit(limiter, ANN, {"authorization": "Token expired"})
    assert reported(limiter, sink) == []
