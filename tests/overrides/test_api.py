"""Making, guarding, listing and erasing overrides, on both databases."""

import ipaddress
import subprocess

import httpx
import pytest

from tests.support.events import NOON, rejection
from tests.support.limiter import ANN, Clock
from tests.support.overrides import RESPONDER, TOKENS, FeedServer
from tests.support.services import require
from throttlewatch import NotFound
from throttlewatch.alerts.erasure import forget_everywhere
from throttlewatch.analytics.admin.person import ErasedAddress, Name
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events.overrides import FeedReport
from throttlewatch.overrides import feed
from throttlewatch.overrides.requests import OverrideRefused, OverrideRequest
from throttlewatch.state import transfer
from throttlewatch.state.database import MemoryState, SqliteState
from throttlewatch.state.tables import audit, overrides

BLOCK = {"action": "block", "duration": "4h", "reason": "credential stuffing"}


@pytest.fixture
def clock():
    clock = Clock()
    clock.microseconds = int(NOON.timestamp() + 60) * 10**6
    return clock


def running(server, proxies, service="shop", final=False):
    feed.note_report(server.state, FeedReport(service, service, "web-1", 7, "", proxies, final), server.api.now())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "exactly one of"),
        ({"ip": ANN, "client": "acme"}, "exactly one of"),
        ({"ip": "acme"}, "write an address or a network"),
        ({"client": "unknown"}, "names nobody"),
        ({"ip": ANN, "reason": " "}, "give a `reason`"),
        ({"ip": ANN, "duration": ""}, "give a `duration`"),
        ({"ip": ANN, "duration": 60}, "with its unit"),
        ({"ip": ANN, "duration": "0s"}, "at least a second"),
        ({"ip": ANN, "policy": "api"}, "takes no `policy`"),
        ({"ip": ANN, "action": "limit", "policy": "api"}, "needs a `policy` and a `limit`"),
        ({"ip": ANN, "action": "limit", "policy": "api", "limit": "lots"}, "write a limit like"),
        ({"ip": ANN, "duration": "1M"}, "minutes or months"),
        ({"ip": "203.0.0.0/15"}, "too wide"),
        ({"ip": "2001:db8::/31"}, "too wide"),
        ({"ip": "::ffff:0:0/96"}, "too wide"),
        ({"client": "0.0.0.0/0"}, "too wide"),
        ({"ip": "198.51.0.0/16"}, "198.51.100.0/24 is in `never_block`"),
        ({"client": "::ffff:198.51.100.9"}, "is in `never_block`"),
        ({"ip": "10.1.2.3"}, "10.0.0.0/8 is a trusted proxy of shop"),
        ({"ip": "104.16.0.1"}, "an edge of Cloudflare"),
        ({"ip": "151.101.1.0/24"}, "an edge of Fastly"),
    ],
)
def test_a_bad_or_harmful_request_is_refused_with_its_cause(clock, fields, cause):
    server = FeedServer(MemoryState(), clock, never_block=["198.51.100.0/24"])
    running(server, ["private", "unix"])
    with pytest.raises(OverrideRefused, match=cause):
        server.api.create([OverrideRequest(**BLOCK, ip="192.0.2.1"), OverrideRequest(**BLOCK | fields)], RESPONDER)
    assert server.api.listed(past=False, limit=9) == ([], 0)


def test_a_newer_override_replaces_its_like_and_all_is_on_record(state, clock, tmp_path):
    server = FeedServer(state, clock)
    first, other = (
        server.create("block", ip=ANN),
        server.create("limit", client="a\0", policy="api", limit="5000 per minute"),
    )
    second = server.create("block", "2h", client=ANN)
    assert server.api.listed(past=False, limit=9) == ([second, other], 2)
    with pytest.raises(NotFound):
        server.end(first)
    server.end(second)
    clock.advance(3600)
    past, _ = server.api.listed(past=True, limit=9)
    assert [each["state"] for each in server.api.describe(past)] == ["ended", "ended", "expired"]
    with state.reading() as db:
        assert [entry.sentence.partition(" until")[0] for entry in audit.latest(db, 9)] == [
            f"on-call ended the block of ip={ANN}",
            f"on-call blocked ip={ANN}",
            f"on-call replaced the block of ip={ANN}: it was to last",
            "on-call changed the limit of client=a\0, policy=api, limit=5000/minute",
            f"on-call blocked ip={ANN}",
        ]
    transfer.save(state, tmp_path / "backup")
    assert transfer.copy(SqliteState(tmp_path / "backup"), restored := MemoryState())
    assert FeedServer(restored, clock).api.listed(past=True, limit=9) == (past, 3)


def test_a_longer_override_stays_unless_it_is_to_be_replaced(clock):
    server = FeedServer(MemoryState(), clock)

    def block(duration, **fields):
        [saved] = server.api.create([OverrideRequest(**BLOCK | {"duration": duration}, ip=ANN, **fields)], RESPONDER)
        return saved

    month = block("30d").override
    assert block("5s", replace=["another-id"])[1:] == ([], [month])
    clock.advance(5)
    assert server.api.listed(past=False, limit=9) == ([month], 1)
    assert [*block("5s", replace=[month.id]).notes()] == [
        f"It replaced the block that on-call put on {ANN} until 2026-07-01T12:01:00Z."
    ]
    clock.advance(5)
    assert server.api.listed(past=False, limit=9) == ([], 0)


def test_never_block_lifts_the_blocks_that_it_overlaps(clock):
    server = FeedServer(state := MemoryState(), clock)
    *_, other = (server.create("block", ip=ip) for ip in (ANN, "203.0.113.0/24", "203.0.114.7"))
    FeedServer(state, clock, never_block=[ANN]).api.lift_allowlisted()
    assert server.api.listed(past=False, limit=9) == ([other], 1)
    with state.reading() as db:
        assert audit.latest(db, 1)[0].sentence.startswith("the setting never_block ended the block of ip=203.0.113.")


def test_a_service_s_proxies_guard_it_alone_within_a_cap_until_they_are_cleared(clock):
    server = FeedServer(MemoryState(), clock)

    def guarded(ip):
        allowlist = server.api.allowlist()
        return {service for service in ("", "shop", "blog") if allowlist.reason(ipaddress.ip_network(ip), service)}

    slices = [f"{n}.0.0.0/10" for n in range(20, 99)]
    running(server, ["0.0.0.0/0", "::/0", "192.0.2.1", "private", *slices])
    assert [*map(guarded, (ANN, "2001:db8::1", "98.0.0.1", "192.0.2.1", "10.0.0.1"))] == [{"shop"}] * 3 + [
        {"", "shop"}
    ] * 2
    assert "0.0.0.0/0" not in server.api.allowlist().proxies_of()
    assert "shop trusts" in server.api.preview([OverrideRequest("block", ip=ANN)]).warnings[0]
    clock.advance(86_400)
    assert [*map(guarded, (ANN, "192.0.2.1"))] == [set(), {"", "shop"}]
    server.api.clear_proxies("shop", RESPONDER)
    assert guarded("192.0.2.1") == set()


def test_the_feed_gives_changes_and_starts_again_for_a_cursor_that_it_no_longer_knows(state, clock):
    server = FeedServer(state, clock)
    kept, ended = server.create("block", "30d", ip=ANN), server.create("block", client="acme")
    start = feed.changes(state, "shop", "", server.api.now())
    server.end(ended)
    added, elsewhere = (
        server.create("block", "30d", client="b", service="shop"),
        server.create("block", client="c", service="x"),
    )
    news = feed.changes(state, "shop", start.cursor, server.api.now())
    assert (start.whole, start.added) == (True, [kept.entry(), ended.entry()])
    assert (news.whole, news.added, set(news.ended)) == (False, [added.entry()], {ended.id, elsewhere.id})
    clock.advance(86_400)
    with state.writing() as db:
        overrides.prune(db, server.api.now(), server.api.now())
    again = feed.changes(state, "shop", start.cursor, server.api.now())
    assert (again.whole, again.cursor, again.added) == (True, news.cursor, [kept.entry(), added.entry()])


def test_a_reset_finds_combined_keys_and_a_network_s_in_stored_refusals(store, clock):
    server, caller = FeedServer(MemoryState(), clock, store), {"client": "acme", "ip": ANN, "target": "ann"}
    keys = {"client+ip": f"acme|{ANN}", "ip": ANN, "target": "ann", "global": "global"}
    refusals = [rejection(policy=kind, key_kind=kind, key=key, **caller) for kind, key in keys.items()]
    EventWriter(store).write_events(refusals, "live")
    subjects = [{"client": "acme"}, {"ip": "203.0.113.0/24"}, {"target": "ann"}, {"client": "acme", "service": "other"}]
    assert [{policy for policy, _ in server.create("reset", **subject).keys} for subject in subjects] == [
        {"client+ip"}, {"client+ip", "ip"}, set(), set(),
    ]  # fmt: skip


def test_forget_erases_a_person_s_overrides_and_limiters_drop_them(state, store, clock):
    server = FeedServer(state, clock, store)
    theirs = [server.create("block", client="Ann@example.org"), server.create("block", ip=ANN)]
    server.api.create([OverrideRequest(**BLOCK | {"reason": "attacks ann@example.org"}, ip="192.0.2.1")], RESPONDER)
    cursor = feed.latest_cursor(state)
    for person in (Name("ann@example.org"), ErasedAddress(ipaddress.ip_network(ANN))):
        assert forget_everywhere(store, state, person)["overrides"] == 1
    assert set(feed.changes(state, "shop", cursor, server.api.now()).ended) == {each.id for each in theirs}
    with state.reading() as db:
        left = str([overrides.everything(db), list(audit.everything(db))]).lower()
    assert ("192.0.2.1" in left, "ann@example.org" in left, ANN in left) == (True, False, False)


def test_firewalls_and_nginx_fetch_the_blocked_addresses(clock, tmp_path):
    with FeedServer(MemoryState(), clock).start() as server:
        for fields in (
            {"ip": "2001:db8::/48"},
            {"ip": ANN},
            {"client": "a;b"},
            {"ip": "192.0.2.0/24", "service": "shop"},
        ):
            server.create("block", **fields)
        server.create("limit", ip="192.0.3.1", policy="api", limit=9)

        def get(path, token):
            return httpx.get(server.url + path, headers={"Authorization": f"Bearer {token}"}, trust_env=False)

        assert get("/api/blocks.txt", TOKENS.ingest).text == f"{ANN}\n2001:db8::/48\n"
        rules = get("/api/blocks.conf?service=shop", TOKENS.viewer).text
        assert [get("/api/blocks.txt", "x").status_code, get("/api/overrides/feed", TOKENS.viewer).status_code] == [
            401,
            403,
        ]
    directives = [line for line in rules.splitlines() if not line.startswith("#")]
    assert directives == ["deny 192.0.2.0/24;", f"deny {ANN};", "deny 2001:db8::/48;"]
    folders = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (tmp_path / "nginx.conf").write_text(f"pid nginx.pid; events {{}} http {{ access_log off; {folders}\n{rules} }}")
    subprocess.run(
        [require("nginx", "nginx-light"), "-t", "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"], check=True
    )
