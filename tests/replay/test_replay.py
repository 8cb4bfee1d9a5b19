from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.logs import IP, START, access, import_log, totals, write
from throttlewatch import ThrottlewatchError
from throttlewatch.events import Demand, Rejection, Snapshot
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.reader import LogReader
from throttlewatch.limiter import Request
from throttlewatch.limiter.core import SimulatedLimiter
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.replay import storing as replay_store
from throttlewatch.replay.simulation import Difference, beyond_a_log, compare, simulate


class Collected:
    def __init__(self):
        self.events = []
        self.send = self.events.extend

    def close(self):
        pass

    def digest(self):
        """The events, whatever their numbering and however their counts are split over rows."""
        rows = Counter()
        for event in self.events:
            if isinstance(event, Rejection):
                rows[event.ts, event.policy, event.client, event.path, event.endpoint, event.retry_after] += 1
            elif isinstance(event, Snapshot):
                for name in ("requests", "rejected", "would_reject"):
                    rows[event.ts, event.policy, event.endpoint, name] += getattr(event, name)
            elif isinstance(event, Demand):
                rows.update(
                    (event.ts, event.policy, *key) for key in zip(event.keys, event.peaks, event.asked, strict=True)
                )
        return rows


def config(limit="2/minute", **policy):
    return LimiterConfig(policies={"all": {"algorithm": "fixed_window", "limit": limit, "key": "ip", **policy}})


def entry(second, ip=IP, status=200):
    return Entry(START + second, "POST", "/login", ip, "", status)


def replay(store, path, limits):
    reader = LogReader(path)
    return replay_store.store_replay(store, reader.requests(), reader.opening, limits)


POLICY_FILES = [
    {"policies": {"all": {"algorithm": "fixed_window", "limit": "2/5s", "key": "ip"}}},
    {
        "trusted_proxies": ["192.0.2.1/32"],
        "exclude": {"paths": ["/free"]},
        "policies": {
            "all": {"algorithm": "token_bucket", "limit": "1/second", "burst": 4, "costs": {"/items": 2}},
            "login": {"limit": "2/10s", "key": "ip", "match": {"path": "/login", "methods": ["POST"]}},
            "trial": {"limit": "1/3s", "key": "ip", "mode": "log_only", "match": {"path": "/items"}},
            "search": {"limit": "1/minute", "key": "global", "match": {"path": "/search", "query": ["q"]}},
        },
    },
    {"policies": {"login": {"limit": "1/5s", "match": {"path": "/login"}}}},
    {
        "identity": {"api_key_header": "X-API-Key"},
        "policies": {
            "all": {"limit": "5/5s", "key": "auto"},
            "guests": {"limit": "2/5s", "key": "ip", "match": {"signed_in": False}},
            "members": {"limit": "1/5s", "key": "ip", "match": {"signed_in": True}},
            "users": {"limit": "1/5s", "key": "user", "match": {"path": "/items"}},
        },
    },
]
ENTRIES = st.builds(
    Entry,
    epoch_seconds=st.integers(0, 60).map(lambda step: START + 55 + step / 4),
    method=st.sampled_from(["GET", "POST", ""]),
    path=st.sampled_from(["/login", "//login/", "/items/1", "/items/2", "/free", "/search", "/login?x", ""]),
    ip=st.sampled_from([IP, "192.0.2.1", "2001:db8::1", "2001:db8::2", ""]),
    user=st.sampled_from(["", "", "ann"]),
    status=st.just(200),
    query=st.sampled_from(["", "q=1"]),
    forwarded_for=st.sampled_from(["", "", IP]),
)


@given(st.sampled_from(POLICY_FILES), st.lists(ENTRIES, min_size=15, max_size=50), st.integers(1, 20))
def test_a_replay_gives_the_events_of_the_limiter_itself(policy_file, entries, batch):
    entries.sort(key=lambda entry: entry.epoch_seconds)
    limits, replayed, direct, now = LimiterConfig(**policy_file), Collected(), Collected(), 0
    simulate([entries[start : start + batch] for start in range(0, len(entries), batch)], limits, replayed)
    with SimulatedLimiter(limits, clock=lambda: now, sink=direct, source="direct") as limiter:
        for each in entries:
            now, more = each.epoch_seconds, {"query": each.query, "forwarded_for": each.forwarded_for}
            limiter.check(Request(each.method, each.path, each.ip, each.user or None, **more))
    assert replayed.digest() == direct.digest()


def test_a_replay_touches_neither_the_policy_files_store_nor_its_destination(tmp_path):
    elsewhere = {"events": str(tmp_path / "events"), "store": f"unix://{tmp_path}/absent.sock"}
    outcome = simulate([[entry(0)] * 3], config().model_copy(update=elsewhere))
    assert (outcome.requests, outcome.refused, list(tmp_path.iterdir())) == (3, {"all": 1}, [])


def test_the_logged_status_says_which_attempts_failed():
    entries = [entry(0), entry(1), entry(2), entry(3, status=401), entry(4, status=401), entry(5)]
    assert simulate([entries], config(count="failures")).refused == {"all": 1}


def test_a_policy_that_a_log_cannot_exercise_is_named():
    limits = config(1, algorithm="concurrency")
    assert simulate([[entry(0)] * 3], limits).refused == {}
    assert (list(beyond_a_log(limits)), beyond_a_log(config())) == (["all"], {})


def test_a_comparison_names_each_client_and_counts_requests_one_by_one():
    entries = [entry(0), entry(0), entry(0, "192.0.2.1"), entry(2), entry(2), entry(2, "192.0.2.1")]
    first, second, differences = compare([entries], config(), config("1/second"))
    assert (first.refused.total(), second.refused.total()) == (2, 2)
    assert differences == [Difference(IP, only_first=1, only_second=1, both=1)]


def test_a_second_replay_replaces_only_that_of_the_same_log(store, tmp_path):
    lines = [access(second) for second in (70, 0, 1, 2)]
    replay(store, write(tmp_path / "other", [lines[0], access(5, ip="192.0.2.1")]), config())
    assert not replay(store, write(tmp_path / "log", lines), config())[1]
    assert totals(store) == (6, 1)
    assert replay(store, write(tmp_path / "log.1.gz", [*lines, access(3)]), config("1/minute"))[1]
    assert totals(store, "origin = 'replay'") == (7, 3)


def test_a_replay_refuses_a_store_with_real_events(store, tmp_path):
    import_log(store, write(tmp_path / "log", [access()]))
    with pytest.raises(ThrottlewatchError, match="holds real events"):
        replay(store, tmp_path / "log", config())
    assert totals(store) == (1, 0)


def test_an_interrupted_replay_leaves_the_earlier_one(store, monkeypatch):
    def batches():
        yield [entry(0)] * 5
        yield [entry(30)]
        raise KeyboardInterrupt

    monkeypatch.setattr(replay_store, "EVENTS_IN_A_WRITE", 1)
    replay_store.store_replay(store, [[entry(0)] * 3], ["a line"], config())
    with pytest.raises(KeyboardInterrupt):
        replay_store.store_replay(store, batches(), ["a line"], config())
    assert totals(store) == (3, 1)


def test_a_log_that_overlaps_another_replaces_it_and_another_server_s_adds_up(store, tmp_path):
    lines = [access(60 * minute + second) for minute in range(30) for second in range(minute + 1)]
    replay(store, write(tmp_path / "whole", lines), config())
    assert replay(store, write(tmp_path / "tail", lines[7:]), config())[1]
    assert totals(store)[0] == len(lines) - 7
    assert not replay(store, write(tmp_path / "other", lines[::2]), config())[1]
    assert totals(store)[0] == len(lines) - 7 + len(lines[::2])
