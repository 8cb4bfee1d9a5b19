"""Which policies a request falls under, and whose budget it spends."""

import logging

import pytest

from tests.support.limiter import ANN, BOB, admitted
from throttlewatch.limiter import Request

ONE = {"limit": "1/minute"}


def share(limiter, first, second):
    assert limiter.check(first)
    return not limiter.check(second)


@pytest.mark.parametrize(
    ("key", "first", "second", "shared"),
    [
        ("ip", {"ip": "2001:db8::1"}, {"ip": "2001:DB8::2"}, True),
        ("ip", {"ip": "2001:db8::1"}, {"ip": "2001:db8:0:1::1"}, False),
        ("ip", {"ip": "::ffff:192.0.2.4"}, {"ip": "192.0.2.4"}, True),
        ("ip", {"ip": "::ffff:c000:204"}, {"ip": "192.0.2.4"}, True),
        ("ip", {"ip": "::ffff:192.0.2.4"}, {"ip": "::ffff:192.0.2.5"}, False),
        ("ip", {"ip": "fe80::1%eth0"}, {"ip": "[fe80::2]:443"}, True),
        ("ip", {"ip": None}, {"ip": ""}, True),
        ("auto", {"ip": ANN}, {"ip": BOB, "user": ANN}, False),
        ("auto", {"ip": "2001:db8::1"}, {"user": "2001:db8::/64"}, False),
        ("auto", {}, {"user": "unknown"}, False),
        ("auto", {"user": ANN}, {"user": f"user:{ANN}"}, False),
        ("auto", {"user": "ann", "ip": ANN}, {"user": "ann", "ip": BOB}, True),
        ("user", {"user": "Ann"}, {"user": " ann"}, True),
        ("user", {"ip": ANN}, {"ip": ANN}, False),
        ("target", {"target": "\uff21nn"}, {"target": "ann\t"}, True),
        ("target", {"ip": ANN}, {"ip": ANN}, False),
        ("api_key", {"api_key": "k1", "ip": ANN}, {"api_key": "k1", "ip": BOB}, True),
        ("api_key", {"api_key": "k1", "ip": ANN}, {"api_key": "k2", "ip": ANN}, False),
        ("api_key", {"ip": ANN}, {"ip": ANN}, True),
        ("client", {"ip": ANN}, {"client": ANN, "ip": BOB}, False),
        ("global", {"ip": ANN}, {"user": "bob"}, True),
        (["client", "ip"], {"client": "a", "ip": ANN}, {"client": "a", "ip": BOB}, False),
        (["client", "ip"], {"ip": ANN}, {"ip": ANN}, True),
        (["user", "target"], {"user": "a|b", "target": "c"}, {"user": "a", "target": "b|c"}, False),
    ],
)
def test_keys(build, key, first, second, shared):
    assert share(build({"p": {**ONE, "key": key}}), Request(**first), Request(**second)) == shared


@pytest.mark.parametrize(
    ("key", "fields", "text"),
    [
        ("ip", {"ip": "2001:db8::1"}, "2001:db8::2"),
        ("user", {"user": "ann"}, "Ann "),
        ("api_key", {"api_key": "secret"}, "secret"),
        ("global", {}, "anything"),
        (["client", "ip"], {"client": "acme", "ip": ANN}, f"acme|{ANN}"),
    ],
)
def test_hit_spends_the_same_budget_as_a_request(build, key, fields, text):
    limiter = build({"p": {**ONE, "key": key}})
    assert limiter.check(Request(**fields))
    assert not limiter.hit("p", text)


def test_the_ipv6_prefix_can_be_set(build):
    assert not share(build({"p": ONE}, ipv6_prefix=128), Request(ip="2001:db8::1"), Request(ip="2001:db8::2"))


@pytest.mark.parametrize(
    ("match", "fields", "matches"),
    [
        *(({"path": "/login"}, {"path": path}, True) for path in ["/login", "//login", "/login/", "/login/a"]),
        *(({"path": "/login"}, {"path": path}, True) for path in ["/a/../login", "/./login", "/login/../a"]),
        ({"path": "/login"}, {"path": "/login?next=/"}, True),
        ({"path": "/login"}, {"path": "/logins"}, False),
        ({"path": "/users/{id}/keys"}, {"path": "/users/7/keys"}, True),
        ({"path": "/users/{id}/keys"}, {"path": "/users/7"}, False),
        ({"regex": r"/v\d/a"}, {"path": "//v1/a/"}, True),
        ({"regex": r"/v\d/a"}, {"path": "/v1/ab"}, False),
        ({"regex": "/a/.*"}, {"path": "/a/b\nc"}, True),
        ({"regex": "/a/.*"}, {"path": "/a"}, True),
        ({"regex": "/a/?b"}, {"path": "/ab"}, True),
        ({"regex": "/as?/b"}, {"path": "/a/b"}, True),
        ({"regex": "/a/b|/c"}, {"path": "/c"}, True),
        ({"regex": "(?i)/a/b"}, {"path": "/A/B"}, True),
        ({"methods": ["post"]}, {"method": "POST"}, True),
        ({"methods": ["POST"]}, {"method": "post"}, True),
        ({"methods": ["POST"]}, {"method": "GET"}, False),
        ({"methods": ["GET"]}, {"method": "HEAD"}, True),
        ({"query": ["a", "b"]}, {"query": "%62&c=1&a="}, True),
        ({"query": ["a", "b"]}, {"path": "/?a=1&b=2"}, True),
        ({"query": ["a", "b"]}, {"query": "a=b"}, False),
        ({"signed_in": True}, {"user": "ann"}, True),
        ({"signed_in": True}, {}, False),
        ({"signed_in": False}, {"user": "ann"}, False),
        ({"groups": ["a", "b"]}, {"groups": ["b", "c"]}, True),
        ({"groups": ["a"]}, {"groups": ["c"]}, False),
        ({"groups": ["default"]}, {"groups": ["c"]}, True),
    ],
)
def test_matching(build, match, fields, matches):
    request = Request(ip=ANN, **fields)
    assert share(build({"p": {**ONE, "match": match}}), request, request) == matches


@pytest.mark.parametrize("match", [{"path": "/d/{name}"}, {"regex": "/d/(?P<name>.+)"}])
@pytest.mark.parametrize(("key", "shared"), [("ip", True), (["ip", "name"], False), (["ip", "captures"], False)])
def test_captures_have_their_own_counters_only_when_in_the_key(build, match, key, shared):
    limiter = build({"p": {**ONE, "match": match, "key": key}})
    assert share(limiter, Request(path="/d/a", ip=ANN), Request(path="/d/b", ip=ANN)) == shared
    assert not limiter.check(Request(path="/d/A/", ip=ANN))


def test_a_caller_with_over_a_thousand_counters_is_reported_once(build, caplog):
    limiter = build({"p": {**ONE, "match": {"path": "/d/{name}"}, "key": ["user", "name"]}})
    for number in range(1100):
        limiter.check(Request(path=f"/d/{number}", user="ann"))
        assert len(caplog.records) == (number >= 1000)
    assert caplog.record_tuples[0][1] == logging.WARNING
    assert "'ann' holds over 1000 counters of policy p" in caplog.text


@pytest.mark.parametrize(
    ("fields", "excluded"),
    [
        ({"path": "/healthz/"}, True),
        ({"path": "/healthzz"}, False),
        ({"path": "/healthz/../login"}, False),
        ({"path": "/files/../healthz"}, False),
        ({"user": "monitor"}, True),
        ({"user": "Monitor"}, False),
        ({"ip": "::ffff:192.0.2.200"}, True),
        ({"ip": "192.0.3.0"}, False),
        ({"ip": ANN, "forwarded_for": "192.0.2.1"}, False),
    ],
)
def test_exclusions(build, fields, excluded):
    limiter = build({"p": ONE}, exclude={"paths": "/healthz", "users": "monitor", "networks": "192.0.2.0/24"})
    assert admitted(lambda: limiter.check(Request(**fields)), 2) == 1 + excluded


@pytest.mark.parametrize("ignores_case", [False, True])
@pytest.mark.parametrize("match", [{"path": "/Café/{id}"}, {"regex": "/Café/([a-z]+)"}])
def test_a_policy_can_cover_a_path_in_any_case_with_its_cost_and_key(build, match, ignores_case):
    policy = {"limit": "9/hour", "match": match, "key": "captures", "costs": {"/Café/tea": 2}}
    limiter = build({"p": policy}, ignore_path_case=ignores_case)
    left = [limiter.check(Request(path=path)).remaining for path in ("/Café/tea", "/CAFÉ/TEA", "/café/tea")]
    assert left == ([7, 5, 3] if ignores_case else [7, None, None])


@pytest.mark.parametrize("templates", [None, lambda _: "/{page}"])
def test_an_exclusion_never_ignores_case(build, templates):
    policies = build({"p": ONE}, exclude={"paths": "/Ready"}, ignore_path_case=True).engine.policies
    excluded = [policies.route("GET", path, templates).excluded for path in ("/Ready", "/READY", "/ready", "/Ready/")]
    assert excluded == [True, False, False, True]


def test_a_manual_policy_applies_only_by_name(build):
    limiter = build({"p": {**ONE, "manual": True}})
    assert admitted(lambda: limiter.check(Request(ip=ANN)), 3) == 3
    assert admitted(lambda: limiter.hit("p", ANN), 3) == 1


@pytest.mark.parametrize(
    ("trusted", "peer", "forwarded_for", "client"),
    [
        ([], ANN, "192.0.2.1", ANN),
        (["10.0.0.0/8"], ANN, "192.0.2.1", ANN),
        (["10.0.0.0/8"], "10.0.0.1", f"192.0.2.1, {ANN}, 10.0.0.2", ANN),
        (["10.0.0.0/8", "10.1.0.0/16"], "::ffff:10.2.0.1", f"{ANN}:5001", ANN),
        (["10.0.0.0/8"], "10.0.0.1", "[2001:db8::1]:443", "2001:db8::1"),
        (["10.0.0.0/8"], "10.0.0.1", "10.0.0.3,,10.0.0.2", "10.0.0.3"),
        (["10.0.0.0/8"], "10.0.0.1", "192.0.2.1, unknown, 10.0.0.2", "10.0.0.2"),
        (["10.0.0.0/8"], "10.0.0.1", "\0\ud800", "10.0.0.1"),
        (["10.0.0.0/8"], None, ANN, ""),
        (["unix"], None, ANN, ANN),
        (1, "10.0.0.1", f"192.0.2.1, {ANN}", ANN),
        (2, "10.0.0.1", f"192.0.2.1, {ANN}, 198.51.100.1", ANN),
        (2, "10.0.0.1", ANN, ANN),
    ],
)
def test_the_client_behind_proxies(build, sink, trusted, peer, forwarded_for, client):
    with build({"p": ONE}, sink=sink, trusted_proxies=trusted) as limiter:
        admitted(lambda: limiter.check(Request(ip=peer, forwarded_for=forwarded_for)), 2)
    assert [event.ip for event in sink.rejections] == [client]


@pytest.mark.parametrize(("path", "cost"), [("/big/../small", 10), ("/small/../big", 10), ("/small/../other", 1)])
def test_a_path_with_dots_costs_its_dearer_reading(build, path, cost):
    limiter = build({"p": {"limit": "100/minute", "costs": {"/big": 10}}})
    assert limiter.check(Request(path=path, ip="192.0.2.1")).remaining == 100 - cost
