import json
import random
from datetime import timedelta

import pytest
from msgspec.structs import replace

from tests.support.events import NOON, reported
from tests.support.variants import long
from throttlewatch.analytics.queries.alerting.sql_rules import sql_values
from throttlewatch.analytics.queries.changes import read_changes
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Heartbeat, encode_lines
from throttlewatch.times import to_milliseconds

DAY = 86_400
LIMITS = {"A": "100/minute", "B": "20/minute", "C": "50/minute"}
KILLED = "killed"

# A worker is its versions with their first seconds, then its last second. It stops cleanly unless it is killed.
FLEETS = {
    "many workers, one version": ([("A", 0, 900), ("A", 1, 50), ("A", 60, 900)], []),
    "reload": ([("A", 0, "B", 100 + n / 10, 900) for n in range(4)], [(100, "AB")]),
    "quick edits": ([("A", 0, "B", 10, "A", 12, "B", 14, 900)], [(10, "AB"), (12, "BA"), (14, "AB")]),
    "quick edits, two workers": (
        [("A", 0, "B", 10 + n, "A", 20 + n, "B", 30 + n, 900) for n in range(2)],
        [(10, "AB"), (21, "BA"), (30, "AB")],
    ),
    "quick restarts": (
        [("A", 0, 9), ("B", 10, 19), ("A", 20, 29), ("B", 30, 39)],
        [(10, "AB"), (20, "BA"), (30, "AB")],
    ),
    "rollout": ([("A", 0, 110), ("A", 0, 700), ("B", 100, 900), ("B", 690, 900)], [(100, "AB")]),
    "an old worker restarts": ([("A", 0, 200), ("A", 230, 700), ("B", 100, 900)], [(100, "AB")]),
    "an old worker crashes": ([("A", 0, 200, KILLED), ("A", 400, 700), ("B", 100, 900)], [(100, "AB")]),
    "the canary restarts": ([("A", 0, 900), ("A", 190, 900), ("B", 100, 200), ("B", 220, 900)], [(100, "AB")]),
    "the canary is withdrawn": ([("A", 0, 900), ("B", 100, 200)], [(100, "AB"), (200, "BA")]),
    "the canary is killed": ([("A", 0, 900), ("B", 100, 200, KILLED)], [(100, "AB"), (200, "BA")]),
    "the canary is tried again": (
        [("A", 0, 900), ("B", 100, 200), ("B", 600, 900)],
        [(100, "AB"), (200, "BA"), (600, "AB")],
    ),
    "rollback in mid-rollout": ([("A", 0, 210), ("B", 100, 200), ("A", 195, 210)], [(100, "AB"), (200, "BA")]),
    "rollback next day": (
        [("A", 0, 110), ("B", 100, DAY + 50), ("A", DAY, DAY + 900)],
        [(100, "AB"), (DAY, "BA")],
    ),
    "both shut down": ([("A", 0, 502), ("B", 100, 500)], [(100, "AB")]),
    "a third version": ([("A", 0, 800), ("B", 100, 310), ("C", 300, 900)], [(100, "AB"), (300, "BC")]),
    "after a long pause": ([("A", 0, 10), ("B", 30 * DAY, 30 * DAY + 10)], [(30 * DAY, "AB")]),
}


def at(seconds):
    return NOON + timedelta(seconds=seconds)


def worker(service, number, life, versions):
    *steps, last = life[:-1] if life[-1] == KILLED else life
    source = f"{service} {number}"
    events = [
        reported(at(second), source, service, **versions[name])
        for name, second in zip(steps[::2], steps[1::2], strict=True)
    ]
    if life[-1] == KILLED:
        return [*events, Heartbeat(1, source, 10**9, at(last), service, at(last))]
    return [*events, replace(events[-1], seq=10**9, ts=at(last), final=True)]


def changes(store, service=""):
    return read_changes(store, NOON, at(99 * DAY), service)


@pytest.mark.parametrize("batches", [1, 3, *long(40)])
def test_each_change_is_stored_once_in_whatever_order_the_workers_are_heard(store, batches):
    versions = {name: {"policies": {"api": {"limit": limit}}} for name, limit in LIMITS.items()}
    workers = [worker(name, n, life, versions) for name, (lives, _) in FLEETS.items() for n, life in enumerate(lives)]
    random.Random(batches).shuffle(workers)
    for part in range(batches):
        EventWriter(store).write_events([event for events in workers[part::batches] for event in events], "live")
    found = {name: [] for name in FLEETS}
    for change in changes(store):
        found[change.service].append(((change.ts - NOON).total_seconds(), change.before, change.after))
    assert found == {
        name: [(second, LIMITS[old], LIMITS[new]) for second, (old, new) in expected]
        for name, (_, expected) in FLEETS.items()
    }


def test_a_change_says_what_changed(store):
    api, login = {"limit": "100/minute"}, {"limit": "5/minute", "mode": "enforce"}
    office = {"networks": {"office": "10.0.0.0/8"}}
    wider = api | {"networks": {"office": "200/minute"}}
    files = [
        {"release": "v1", "mode": "log_only", "policies": {"api": api, "login": login}},
        {"release": "v2", "policies": {"api": api, "login": login | {"key": "ip"}}},
        {"release": "v2", "policies": {"api": wider, "new": api}, **office},
        {"policies": {"api": wider, "new": api}, **office, "profile": "sale"}
        | {"profiles": {"sale": {"policies": {"api": {"limit": "9/second"}}}}},
    ]
    EventWriter(store).write_events([reported(at(n), **keys) for n, keys in enumerate(files)], "live")
    assert [(change.ts.second, change.kind, change.text) for change in changes(store, "shop")] == [
        (1, "mode", "api: mode log_only → enforce"),
        (1, "policy", 'login: key the default → ["ip"]'),
        (1, "release", "release v1 → v2"),
        (2, "file", 'networks the default → {"office":["10.0.0.0/8"]}'),
        (2, "limit", 'api: networks the default → {"office":"200/minute"}'),
        (2, "limit", "login: removed"),
        (2, "limit", "new: added, with the limit 100/minute"),
        (3, "limit", "api: limit 100/minute → 9/second"),
        (3, "profile", "profile none → sale"),
    ]


def test_an_edit_during_a_rollout_is_one_change_under_both_releases(store):
    versions = {
        release + name: {"release": release, "policies": {"api": {"limit": limit}}}
        for release in "12"
        for name, limit in LIMITS.items()
    }
    lives = ("1A", 0, "1B", 201, 500), ("2A", 100, "2B", 200, 900)
    EventWriter(store).write_events(
        [e for n, life in enumerate(lives) for e in worker("shop", n, life, versions)], "live"
    )
    assert [change.text for change in changes(store)] == ["release 1 → 2", "api: limit 100/minute → 20/minute"]


def test_a_report_that_is_malformed_or_too_large_costs_no_other(store, caplog):
    networks = {"wide": [f"10.{n // 256}.{n % 256}.0/24" for n in range(16_000)]}
    events = [reported(at(n), release=n, policies={}, networks=networks if n == 1 else {}) for n in range(3)]
    events[2].config = '{"policies": {"a": {"limit": [1e30, null]}, "b": {}}, "mode": 100000000000000000000000}'
    lines = encode_lines(events)
    for config in "{", "[]", '{"policies": {"a": 1}}', '{"policies": {}, "a": %s}' % ("[" * 900 + "]" * 900):
        lines += json.dumps(json.loads(encode_lines(events[:1])) | {"config": config}).encode() + b"\n"
    report = EventWriter(store).write_lines(lines, "live", "test")
    assert [bad.reason.startswith("`config` is not a policy file") for bad in report.bad_lines] == [True] * 4
    assert [change.after for change in changes(store) if change.kind == "release"] == ["1", "2"]
    assert "too large" in caplog.text
    assert sql_values(
        store, "SELECT count() AS value FROM changes", ["live"], *map(to_milliseconds, (at(1), at(2)))
    ) == [({}, 1)]
