"""Blocks, changed limits and resets, from a real feed to a limiter on each store."""

import ipaddress
import random
import select
import socket
import threading

import pytest
from fastapi import Depends, FastAPI

from tests.support.forks import in_child
from tests.support.limiter import ANN, BOB, admitted, call, echo
from tests.support.overrides import TOKENS, FeedServer
from tests.support.services import redis_server, wait_for
from tests.support.trickle import Trickler
from throttlewatch.events.delivery.transports import ServerConnection
from throttlewatch.events.overrides import OverrideEntry
from throttlewatch.limiter import (
    ConfigError,
    Limiter,
    LimiterConfig,
    RateLimitMiddleware,
    Request,
    WSGIRateLimitMiddleware,
)
from throttlewatch.limiter.fastapi import RateLimit
from throttlewatch.limiter.overrides import follower
from throttlewatch.limiter.policies.addresses import Addresses
from throttlewatch.limiter.policies.keys import fingerprint
from throttlewatch.limiter.policies.override_index import OverrideIndex
from throttlewatch.server import override_feed
from throttlewatch.state.database import MemoryState

RATES = ["fixed_window", "sliding_window", "token_bucket"]
LOOSE = {"p": {"limit": "99/hour"}}
ACCOUNT = {"account": {"limit": "2/day", "key": "target", "count": "failures", "manual": True}}


@pytest.fixture
def server(clock, monkeypatch):
    """Limiters fetch when the test says so."""
    monkeypatch.setenv("THROTTLEWATCH_INGEST_TOKEN", TOKENS.ingest)
    monkeypatch.setattr(override_feed, "_FRESH_SECONDS", 0)
    monkeypatch.setattr(follower.OverrideFollower, "start", lambda _: None)
    yield (server := FeedServer(MemoryState(), clock).start())
    threading.Thread(target=server.close).start()  # uvicorn sleeps twice as it stops.


def sync(*limiters):
    for limiter in limiters:
        limiter.runtime.follower.sync()


@pytest.mark.parametrize(
    ("subject", "blocked", "spared"),
    [
        ({"ip": ANN}, {"ip": f"::ffff:{ANN}", "user": "ann"}, {"ip": BOB}),
        ({"ip": "203.0.113.9/24"}, {"ip": ANN}, {"ip": "203.0.114.7"}),
        ({"client": "2001:db8::/64"}, {"ip": "2001:db8::9"}, {"ip": "2001:db8:0:1::9"}),
        ({"client": "acme"}, {"client": "acme", "ip": ANN}, {"client": "ACME", "ip": ANN}),
        ({"client": "Ann@example.org"}, {"user": "ann@EXAMPLE.org", "client": "made-up"}, {"user": "bob"}),
        ({"client": fingerprint("hunter2")}, {"api_key": "hunter2"}, {"api_key": "hunter3"}),
        ({"client": "é" * 300}, {"client": "é" * 300}, {"client": "é" * 301}),
        ({"client": "é" * 300}, {"user": "É" * 300}, {"user": "é" * 301}),
        ({"target": "Ann"}, {"target": " ann"}, {"user": "ann"}),
    ],
)
def test_a_block_names_its_caller_in_any_spelling(build, server, subject, blocked, spared):
    limiter = build(LOOSE, overrides=server.url)
    block = server.create("block", **subject)
    sync(limiter)
    refused = limiter.check(Request(**blocked))
    assert (refused.allowed, refused.policy, refused.status, refused.retry_after) == (False, "blocked", 403, 3600)
    assert limiter.check(Request(**spared))
    server.end(block)
    sync(limiter)
    assert limiter.check(Request(**blocked))


@pytest.mark.parametrize("policies", [{}, LOOSE, {"p": {"limit": "1/hour", "mode": "log_only"}}])
def test_blocked_requests_get_403_are_stored_and_spend_nothing(build, server, sink, policies):
    with build(policies, sink=sink, overrides=server.url, exclude={"paths": "/healthz"}) as limiter:
        app = RateLimitMiddleware(echo, limiter, identify=lambda _: {"user": "ann"})
        server.create("block", client="ann")
        sync(limiter)
        replies = [call(app, path) for path in ("/a", "/a", "/healthz")]
    assert [reply.status for reply in replies] == [403, 403, 200]
    assert b"This request is blocked." in replies[0].body
    assert sink.counts() == {("*", "/a"): (2, 2, 0), ("blocked", "/a"): (2, 2, 0)}
    assert [(event.policy, event.status, event.client, event.ip) for event in sink.rejections] == [
        ("blocked", 403, "ann", ANN)
    ] * 2


def test_a_block_covers_the_limits_endpoint(build, server):
    limiter, statuses = build(LOOSE, overrides=server.url, limits_endpoint="/limits"), []
    server.create("block", ip=ANN)
    sync(limiter)
    for ip in (ANN, BOB):
        statuses.append(call(RateLimitMiddleware(echo, limiter), "/limits", ip=ip).status)
        environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/limits", "REMOTE_ADDR": ip}
        WSGIRateLimitMiddleware(None, limiter)(environ, lambda status, _: statuses.append(int(status[:3])))
    assert statuses == [403, 403, 200, 200]


def test_hit_and_the_dependency_obey_a_block_until_it_ends_by_itself(limited, server, clock):
    limiter, app = limited(LOOSE, overrides=server.url), FastAPI()
    app.get("/", dependencies=[Depends(RateLimit(limiter, "p"))])(lambda: "hello")
    assert limiter.hit("p", ANN)
    server.create("block", ip=ANN)
    server.create("block", ip=BOB, service="another")
    sync(limiter)
    server.close()
    sync(limiter)
    clock.advance(3599)
    assert (limiter.hit("p", ANN).status, call(app).status, call(app, ip=BOB).status) == (403, 403, 200)
    clock.advance(1)
    assert (limiter.hit("p", ANN).status, call(app).status) == (200, 200)


def test_overrides_outlast_an_outage_and_a_restart(build, server, caplog):
    settings = {"service": "shop", "overrides": server.url}
    with build(LOOSE, **settings) as first:
        gone, _ = server.create("block", ip=BOB), server.create("block", ip=ANN)
        sync(first)
        server.end(gone)
        sync(first)
    server.close()
    second = build(LOOSE, **settings)
    assert [second.hit("p", ip).status for ip in (ANN, BOB)] == [403, 200]
    sync(second, second)
    assert caplog.text.count("cannot fetch overrides") == 1
    server.state = server.api.state = MemoryState()  # Its numbers begin again.
    for last in range(3):
        server.create("block", ip=f"192.0.2.{last}")
    server.start()
    sync(second)
    assert [second.hit("p", ip).status for ip in (ANN, "192.0.2.0")] == [200, 403]


@pytest.mark.parametrize("ahead", [900, -900])
def test_a_block_lasts_its_length_whatever_the_application_s_clock_says(build, server, clock, ahead):
    def start():
        return Limiter({"service": "shop", "overrides": server.url, "policies": LOOSE}, clock=lambda: clock() + ahead)

    server.create("block", "10m", ip=ANN)
    with start() as first:
        sync(first)
        assert first.hit("p", ANN).retry_after == 600
    clock.advance(300)
    with start() as second:
        assert second.hit("p", ANN).retry_after == 300  # From the copy on disk.
        ahead = 0
        sync(second)
        assert second.hit("p", ANN).retry_after == 300
    with start() as third:
        assert third.hit("p", ANN).retry_after == 300
        clock.advance(300)
        assert third.hit("p", ANN)


def test_a_server_that_trickles_is_cut_off():
    with Trickler() as slow:
        with pytest.raises(TimeoutError):
            ServerConnection(f"http://127.0.0.1:{slow.port}", 0.2).ask("GET", "/")
        assert not slow.connected.is_set() or slow.hung_up.wait(60)


def test_a_limiter_never_blocks_its_own_proxy(build, server):
    server.create("block", ip="10.0.0.0/24")
    limiter = build(LOOSE, overrides=server.url, trusted_proxies="10.0.0.1")
    sync(limiter)
    assert [limiter.check(Request(ip=ip)).status for ip in ("10.0.0.1", "10.0.0.2")] == [200, 403]


@pytest.mark.parametrize("algorithm", RATES)
def test_under_a_changed_limit_what_was_used_stays_used(limited, server, algorithm):
    limiter = limited({"p": {"algorithm": algorithm, "limit": "5/day"}}, overrides=server.url)
    acme, other = Request(user="acme"), Request(user="other")
    assert admitted(lambda: limiter.check(acme), 3) == 3
    server.create("limit", client="acme", policy="p", limit="8/day")
    sync(limiter)
    assert [limiter.hit("p", "acme").remaining, limiter.check(acme).remaining] == [4, 3]
    raised = server.create("limit", client="acme", policy="p", limit=10)
    sync(limiter)
    assert admitted(lambda: limiter.check(acme), 9) == 5
    assert limiter.check(acme).response().headers["ratelimit-policy"] == '"p";q=10;w=86400'
    assert admitted(lambda: limiter.check(other), 9) == 5
    server.end(raised)
    sync(limiter)
    assert not limiter.hit("p", "acme")


@pytest.mark.parametrize("algorithm", RATES)
def test_a_changed_limit_expires_by_itself_and_survives_a_reload(limited, server, clock, algorithm):
    policies = {"p": {"algorithm": algorithm, "limit": "5/400h"}}
    limiter = limited(policies, overrides=server.url)
    server.create("limit", client="acme", policy="p", limit="3/400h")
    sync(limiter)
    assert admitted(lambda: limiter.hit("p", "acme"), 2) == 2
    limiter.engine.apply(LimiterConfig(service=limiter.config.service, policies=policies))
    assert admitted(lambda: limiter.hit("p", "acme"), 9) == 1
    clock.advance(3600)
    assert admitted(lambda: limiter.hit("p", "acme"), 9) == 2


def test_a_longer_changed_limit_holds_again_after_a_shorter_one(build, server, clock):
    limiter = build(LOOSE, overrides=server.url)
    for duration, limit in [("30d", 500), ("5s", 2)]:
        server.create("limit", duration, ip=ANN, policy="p", limit=limit)
    sync(limiter)
    assert limiter.hit("p", ANN).remaining == 1
    clock.advance(5)
    assert limiter.hit("p", ANN).remaining > 400


def test_slots_and_monthly_quotas_can_be_raised_and_are_shown(limited, server):
    policies = {
        "slots": {"algorithm": "concurrency", "limit": 1},
        "quota": {"algorithm": "fixed_window", "limit": "1/month"},
    }
    limiter = limited(policies, overrides=server.url, limits_endpoint="/limits")
    first = limiter.check(Request(ip=ANN))
    server.create("limit", ip=ANN, policy="slots", limit=2)
    server.create("limit", ip="203.0.113.0/24", policy="quota", limit="4/month")
    sync(limiter)
    assert admitted(lambda: limiter.check(Request(ip=ANN)), 3) == 1
    first.release()
    assert admitted(lambda: limiter.check(Request(ip=ANN)), 3) == 1
    assert b'"value":4,"remaining":1' in call(RateLimitMiddleware(echo, limiter), "/limits").body


def test_a_short_changed_period_frees_no_other_key(build, server, clock):
    limiter = build(
        {"p": {"algorithm": "fixed_window", "limit": "1/day", "key": "ip"}}, overrides=server.url, max_keys=100
    )
    server.create("limit", ip="198.51.0.0/16", policy="p", limit="9/second")
    sync(limiter)
    assert admitted(lambda: limiter.hit("p", ANN), 2) == 1
    clock.advance(5)
    assert all(limiter.hit("p", f"198.51.{number}.1") for number in range(250))
    assert not limiter.hit("p", ANN)


@pytest.mark.parametrize("algorithm", RATES)
def test_a_sweep_frees_no_key_whose_changed_period_is_long(build, store, server, clock, algorithm):
    policies = {"p": {"algorithm": algorithm, "limit": "9/second", "key": "ip"}}
    limiter = build(policies, overrides=server.url, max_keys=100, **store)
    server.create("limit", ip=ANN, policy="p", limit="1/day")
    sync(limiter)
    assert admitted(lambda: limiter.hit("p", ANN), 2) == 1
    clock.advance(5)
    assert all(limiter.hit("p", f"198.51.{number}.1") for number in range(250))
    assert not limiter.hit("p", ANN)


def test_nor_does_the_sweep_of_a_worker_that_has_not_met_the_caller(build, server, clock, as_worker):
    limiter = build({"p": {"limit": "9/second", "key": "ip"}}, overrides=server.url, max_keys=100)
    server.create("limit", ip=ANN, policy="p", limit="1/day")
    sync(limiter)
    assert in_child(lambda: admitted(lambda: limiter.hit("p", ANN), 2)) == 1
    clock.advance(5)
    assert all(limiter.hit("p", f"198.51.{number}.1") for number in range(250))
    assert not limiter.hit("p", ANN)


@pytest.mark.parametrize("algorithm", RATES)
def test_a_reset_unlocks_once(limited, server, algorithm):
    limiter = limited({"account": ACCOUNT["account"] | {"algorithm": algorithm}, **LOOSE}, overrides=server.url)
    sync(limiter)
    assert [admitted(lambda name=name: limiter.hit("account", name), 3) for name in ("ann", "bob")] == [2, 2]
    server.create("reset", target="ANN", policy="account")
    sync(limiter)
    assert [admitted(lambda name=name: limiter.hit("account", name), 3) for name in ("ann", "bob")] == [2, 0]
    limiter.runtime.follower._kept_resets.clear()  # As in a worker that has just started.
    limiter.runtime.follower._cursor = ""
    sync(limiter)
    assert not limiter.hit("account", "ann")


@pytest.mark.parametrize(
    ("key", "fields", "subject"),
    [
        ("auto", {"user": "Ann"}, {"client": "ann"}),
        ("auto", {"ip": "2001:db8::1"}, {"ip": "2001:db8::1"}),
        ("ip", {"ip": ANN}, {"client": ANN}),
        ("client", {"client": "urn:acme"}, {"client": "urn:acme"}),
        ("api_key", {"api_key": "hunter2"}, {"client": fingerprint("hunter2")}),
    ],
)
def test_a_reset_empties_the_subject_s_own_counters(build, server, key, fields, subject):
    policies = {"p": {"limit": "1/day", "key": key}, "all": {"limit": "2/day", "key": "global"}}
    limiter = build(policies, overrides=server.url)
    sync(limiter)
    assert admitted(lambda: limiter.check(Request(**fields)), 2) == 1
    server.create("reset", **subject)
    sync(limiter)
    assert [limiter.check(Request(**fields)).allowed, limiter.hit("all", "").allowed] == [True, False]


def test_a_reset_reaches_every_host_once_even_through_an_outage_of_redis(build, server, tmp_path):
    with redis_server(tmp_path) as redis:
        one, other = (
            build(ACCOUNT, service="shop", store=redis.url, store_timeout=5, overrides=server.url) for _ in "ab"
        )
        sync(one, other)
        assert [admitted(lambda host=host: host.hit("account", "ann"), 3) for host in (one, other)] == [2, 0]
        server.create("reset", target="ann")
        sync(one)
        assert admitted(lambda: other.hit("account", "ann"), 3) == 2
        sync(other)
        assert not one.hit("account", "ann")
        assert not other.hit("account", "ann")

        redis.kill()
        reset = server.create("reset", target="ann")
        sync(one)
        assert one.hit("account", "ann")
        assert len(server.api.describe([reset])[0]["applied_by"]) == 0
        redis.start()
        wait_for(lambda: sync(one) or server.api.describe([reset])[0]["applied_by"], "the reset to be applied")


def test_the_server_knows_which_limiters_have_applied_an_override(build, server, sink):
    shop, blog = (build(LOOSE, sink=sink, service=name, overrides=server.url) for name in ("shop", "blog"))

    def services(override):
        [described] = server.api.describe([override])
        return [[each["service"] for each in described[name]] for name in ("applied_by", "not_yet_applied_by")]

    sync(shop, blog)
    everywhere, shop_only = server.create("block", ip=ANN), server.create("block", ip=BOB, service="shop")
    sync(shop)
    assert (services(everywhere), services(shop_only)) == ([["shop"], ["blog"]], [["shop"], []])
    blog.close()
    assert services(everywhere) == [["shop"], []]


@pytest.mark.parametrize(
    ("settings", "url"),
    [
        ({"events": "http://127.0.0.1:1"}, "http://127.0.0.1:1"),
        ({"events": "http://127.0.0.1:1", "overrides": "Off"}, None),
        ({"events": "kafka://127.0.0.1:1/t"}, None),
        ({"events": "kafka://127.0.0.1:1/t", "overrides": "https://127.0.0.1:1"}, "https://127.0.0.1:1"),
    ],
)
def test_overrides_come_from_where_events_go_unless_the_file_says_otherwise(settings, url):
    assert LimiterConfig(policies={}, **settings).overrides_url == url


@pytest.mark.parametrize(("policies", "settings"), [({"blocked": LOOSE["p"]}, {}), ({}, {"overrides": "on"})])
def test_mistakes_in_the_file_are_named(build, policies, settings):
    with pytest.raises(ConfigError, match=r"rename the policy|write `off`"):
        build(policies, **settings)


def test_the_index_finds_exactly_the_networks_that_hold_an_address():
    chance, index, addresses, networks = random.Random(1), OverrideIndex(), Addresses(64), {}

    def near():
        base = ipaddress.ip_address(chance.choice(["198.51.0.0", "198.50.255.0", "2001:db8::", "2001:db7:ffff::"]))
        return base + chance.getrandbits(chance.choice([3, 9, 17] if base.version == 4 else [3, 70, 97]))

    for number in range(300):
        address = near()
        network = ipaddress.ip_network(
            (address, chance.randint(16 if address.version == 4 else 32, address.max_prefixlen)), False
        )
        networks[str(number)] = network
        index.add(OverrideEntry(str(number), "block", 1, ip=str(network).removesuffix(f"/{address.max_prefixlen}")))
        if chance.random() < 0.3:
            index.remove(gone := chance.choice(list(networks)))
            del networks[gone]
    for address in (near() for _ in range(500)):
        found = sorted(each.id for each in index.find(Request(), addresses[str(address)]))
        assert found == sorted(name for name, network in networks.items() if address in network)


def test_close_does_not_ask_a_frozen_server_again(build):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        limiter = build({}, overrides=f"http://127.0.0.1:{frozen.getsockname()[1]}")
        with frozen.accept()[0] as connection:
            connection.recv(4096)
            connection.sendall(b'HTTP/1.1 200 OK\r\nContent-Length: 14\r\n\r\n{"cursor":"a"}')
            assert connection.recv(4096).startswith(b"POST")
            limiter.close()
        assert select.select([frozen], [], [], 0)[0] == []


def test_an_override_with_no_period_follows_the_policy_s(limited, server, clock):
    limiter = limited({"p": {"limit": "10/hour"}}, overrides=server.url)
    server.create("limit", client="acme", policy="p", limit="100")
    sync(limiter)
    assert admitted(lambda: limiter.hit("p", "acme"), 101) == 100
    settings = {"service": limiter.config.service, "policies": {"p": {"limit": "10/second"}}}
    limiter.engine.apply(LimiterConfig.model_validate(settings))
    for _ in range(2):
        clock.advance(1)
        assert admitted(lambda: limiter.hit("p", "acme"), 101) == 100
