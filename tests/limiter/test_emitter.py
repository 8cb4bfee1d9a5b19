import multiprocessing
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from time import time
from uuid import uuid4

import pytest
from hypothesis import strategies as st

from tests.support.limiter import ANN, BOB, START, Collector, admitted, call, echo, sampled
from tests.support.services import wait_for
from throttlewatch.events import MAX_COUNT, Demand, Heartbeat, Snapshot, encode_lines
from throttlewatch.limiter import RateLimitMiddleware, Request, runtime
from throttlewatch.limiter.core import SimulatedLimiter
from throttlewatch.limiter.reporting import recorder

ONE = {"p": {"limit": "1/minute"}}


@pytest.fixture
def live(build, sink):
    """Makes limiters that deliver to the test's sink."""
    return lambda policies, **settings: build(policies, sink=sink, **settings)


def test_a_rejection_says_who_what_and_why(clock, sink):
    policies = {"token": {"limit": "1/minute", "key": ["client", "ip"], "match": {"path": "/token"}}}
    request = Request(
        "POST", "/token?password=hunter2", ANN, "ann", "acme", "sk-hunter2", target=" Bob",
        forwarded_for="192.0.2.1", user_agent="curl", request_id="r1",
    )  # fmt: skip
    with SimulatedLimiter({"service": "shop", "policies": policies}, clock=clock, sink=sink, source="s") as limiter:
        limiter.check(request)
        clock.advance(47.123)
        limiter.check(request)
    assert encode_lines(sink.rejections).decode() == (
        '{"type":"rejection","v":1,"source":"s","seq":1,"ts":"2027-01-15T08:00:47.123000Z","service":"shop",'
        f'"policy":"token","enforced":true,"endpoint":"/token","client":"acme","status":429,"key":"acme|{ANN}",'
        f'"retry_after":12.877,"method":"POST","path":"/token","ip":"{ANN}","client_kind":"client",'
        '"key_kind":"client+ip","user":"ann","target":"bob","forwarded_for":"192.0.2.1","user_agent":"curl",'
        '"request_id":"r1","algorithm":"sliding_window","limit":1}\n'
    )


@pytest.mark.parametrize(
    ("fields", "client", "kind"),
    [
        ({"user": "ann", "api_key": "hunter2"}, "ann", "user"),
        ({"api_key": "hunter2", "ip": ANN}, "sha256:f52fbd32b2b3b86f", "api_key"),
        ({"ip": "2001:db8::1"}, "2001:db8::/64", "ip"),
    ],
)
def test_client_is_the_best_name_known(build, sink, fields, client, kind):
    with build({"p": {"limit": "1/minute", "key": "api_key"}}, sink=sink) as limiter:
        admitted(lambda: limiter.check(Request(**fields)), 2)
    assert [(event.client, event.client_kind) for event in sink.rejections] == [(client, kind)]
    assert b"hunter2" not in encode_lines(sink.events)


@pytest.mark.parametrize("key", ["auto", "ip", "user", "target", "api_key"])
def test_a_hit_gives_the_same_rejection_by_the_short_way_and_the_long(build, key):
    found = []
    for cost in (1, 2):
        with build({"p": {"limit": "2/minute", "key": key}}, sink=(sink := Collector()), service="s") as limiter:
            admitted(lambda limiter=limiter, cost=cost: limiter.hit("p", "2001:DB8::1", cost), 2 // cost + 1)
        (event,) = sink.rejections
        event.source, event.seq = "", 0
        found.append(event)
    assert found[0] == found[1]


def test_hostile_text_is_cut_and_stays_valid(build, sink):
    text = '\ud800"\n' + "é" * 100_000
    request = Request(text, "/" + text, text, text, text, target=text, forwarded_for=text, user_agent=text)
    with build(ONE, sink=sink) as limiter:
        admitted(lambda: limiter.check(request), 2)
        admitted(lambda: limiter.hit("p", "\ud800"), 2)
    assert len(sink.rejections) == 2
    assert len(encode_lines(sink.events)) < 12_000


def test_snapshots_count_each_policy_and_each_request_once(build, sink):
    policies = {
        "all": {"limit": "100/minute"},
        "short": {"limit": "2/second", "match": {"path": "/users/{id}"}},
        "long": {"limit": "2/hour", "match": {"path": "/users"}},
        "trial": {"limit": "1/hour", "match": {"path": "/shop"}, "mode": "log_only"},
        "trial-2": {"limit": "2/hour", "match": {"path": "/shop"}, "mode": "log_only"},
    }
    with build(policies, sink=sink, exclude={"paths": ["/healthz"]}) as limiter:
        for number in range(5):
            for path in (f"/users/{number}", "/shop", f"/orders/{number}", "/healthz"):
                limiter.check(Request(path=path, ip=ANN))
    assert sink.counts() == {
        ("*", "/users/{id}"): (5, 3, 0),
        ("all", "/users/{id}"): (5, 0, 0),
        ("short", "/users/{id}"): (5, 0, 0),
        ("long", "/users/{id}"): (5, 3, 0),
        ("*", "/shop"): (5, 0, 4),
        ("all", "/shop"): (5, 0, 0),
        ("trial", "/shop"): (5, 0, 4),
        ("trial-2", "/shop"): (5, 0, 3),
        ("*", "/orders/{id}"): (5, 0, 0),
        ("all", "/orders/{id}"): (5, 0, 0),
    }
    kinds = Counter((event.policy, event.enforced) for event in sink.rejections)
    assert kinds == {("long", True): 3, ("trial", False): 4, ("trial-2", False): 3}


def test_unknown_paths_share_a_capped_set_of_endpoints(build, sink):
    with build({}, sink=sink) as limiter:
        for number in range(600):
            limiter.check(Request(path=f"/scan{number}"))
    assert len(sink.counts()) == 501
    assert sink.counts()["*", "other"] == (100, 0, 0)


@sampled(
    20,
    60,
    steps=st.lists(st.tuples(st.sampled_from([0, 0.0004, 0.999999, 1, 9, 7200, -2]), st.integers(0, 3)), max_size=40),
)
def test_counts_land_in_their_interval_whenever_they_are_drained(build, clock, steps):
    sink, requests, refused = Collector(), Counter(), Counter()
    with build({"p": {"limit": "2/5s"}}, sink=sink) as limiter:
        actions = [
            lambda: limiter.hit("p", ANN),
            lambda: limiter.check(Request(ip=ANN)),
            lambda: limiter.check(Request(ip=ANN, cost=2)),
            limiter.flush,
        ]
        for gap, action in steps:
            clock.advance(gap)
            if (decision := actions[action]()) is not None:
                requests[clock() // 10 * 10] += 1
                refused[clock() // 10 * 10] += not decision
    for policy in ("p", "*"):
        rows = [row for row in sink.of(Snapshot) if row.policy == policy]
        assert Counter(row.ts.timestamp() for row in rows for _ in range(row.requests)) == requests
        assert Counter(row.ts.timestamp() for row in rows for _ in range(row.rejected)) == refused
    assert Counter(event.ts.timestamp() // 10 * 10 for event in sink.rejections) == refused
    assert [event.seq for event in sink.events] == list(range(1, len(sink.events) + 1))


def test_a_simulation_has_no_thread_no_heartbeat_and_no_wait(clock, sink):
    threads = set(threading.enumerate())
    config = {"policies": {"p": {"limit": "1/minute", "queue": 5}}, "store": "redis://127.0.0.1:1"}
    limiter = SimulatedLimiter(config, clock=clock, sink=sink, source="s")
    assert admitted(lambda: limiter.hit("p", "k"), 2) == 1
    assert set(threading.enumerate()) <= threads
    limiter.flush()
    assert (len(sink.rejections), sink.counts()) == (1, {})
    clock.advance(10)
    limiter.flush()
    assert sink.counts()["p", "p"] == (2, 1, 0)
    limiter.close()
    assert not sink.of(Heartbeat)


def test_a_sink_changes_only_where_events_go(build, sink, redis_url):
    settings = {"service": "sinks", "store": redis_url, "store_timeout": 30}
    with build(ONE, sink=sink, **settings) as one, build(ONE, **settings) as other:
        assert [other.hit("p", "k").allowed, one.hit("p", "k").allowed] == [True, False]
        wait_for(lambda: sink.rejections)
    assert sink.of(Heartbeat)[-1].store == "redis"


def test_demand_is_in_each_policy_s_terms(build, clock, sink):
    policies = {
        "rate": {"limit": "2/minute", "costs": {"/": 2}},
        "slots": {"limit": 2, "algorithm": "concurrency", "manual": True},
        "failures": {"limit": "9/minute", "count": "failures", "manual": True},
    }
    with build(policies, sink=sink) as limiter:
        admitted(lambda: limiter.check(Request(ip=ANN)), 3)
        limiter.hit("rate", BOB)
        admitted(lambda: limiter.hit("slots", "k"), 4)
        attempts = [limiter.hit("failures", "k") for _ in range(3)]
        clock.advance(2)
        limiter.flush()
        attempts[0].refund()
    peaks = {report.policy: dict(zip(report.keys, report.peaks, strict=True)) for report in sink.of(Demand)}
    assert peaks == {"rate": {ANN: 6, BOB: 1}, "slots": {"k": 3}, "failures": {"k": 2}}


def test_heartbeats_follow_their_snapshots_and_go_on_when_idle(live, clock, sink):
    limiter = live(ONE)
    admitted(lambda: limiter.hit("p", "k"), 2)
    wait_for(lambda: sink.rejections and sink.of(Heartbeat))
    for count in (2, 3):
        clock.advance(10)
        wait_for(lambda count=count: len(sink.of(Heartbeat)) == count)
    limiter.close()
    limiter.close()
    beats = sink.of(Heartbeat)
    assert [(beat.complete_until.timestamp() - START, beat.final) for beat in beats] == [
        (0, False), (10, False), (20, False), (20, True),
    ]  # fmt: skip
    assert max(row.seq for row in sink.of(Snapshot)) < beats[1].seq
    assert (beats[0].store, beats[0].degraded, len(beats[0].source)) == ("memory", False, 24)
    assert not limiter.hit("p", "k")
    wait_for(lambda: len(sink.rejections) == 2)
    assert sink.rejections[1].source != beats[0].source


@pytest.mark.long
def test_counts_are_exact_with_threads_and_a_running_emitter(live, sink):
    with live({"p": {"limit": "1000/day"}}, clock=time, snapshot_seconds=1) as limiter, ThreadPoolExecutor(8) as pool:
        calls = [lambda: limiter.hit("p", ANN), lambda: limiter.check(Request(ip=ANN))] * 4
        assert sum(pool.map(admitted, calls, [8000] * 8)) == 1000
    rows = [row for (policy, _), row in sink.counts().items() if policy == "*"]
    assert tuple(map(sum, zip(*rows, strict=True))) == (64_000, 63_000, 0)
    assert len({event.seq for event in sink.rejections}) == 63_000


def test_a_stuck_sink_holds_up_no_request_and_what_is_dropped_is_counted(live, sink, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_BACKLOG", 100)
    stuck, freed, send = threading.Event(), threading.Event(), sink.send
    sink.send = lambda events: (stuck.set(), freed.wait(), send(events))
    with live(ONE) as limiter:
        limiter.hit("p", ANN)
        assert stuck.wait(60)
        admitted(lambda: limiter.hit("p", ANN), 150)
        admitted(lambda: limiter.check(Request(ip=ANN)), 150)
        freed.set()
    assert (len(sink.rejections), sink.of(Heartbeat)[-1].dropped_rejections) == (100, 200)
    assert sum(rejected for (policy, _), (_, rejected, _) in sink.counts().items() if policy == "p") == 300


def test_a_sink_that_raises_fails_no_request(live, sink, caplog):
    send, sink.send = sink.send, lambda events: 1 / 0
    with live(ONE) as limiter:
        assert admitted(lambda: limiter.hit("p", ANN), 3) == 1
        limiter.flush()
        sink.send = send
    assert sink.of(Heartbeat)[-1].dropped_rejections == 2
    assert caplog.text.count("Events cannot be sent") == 1


def test_each_forked_worker_reports_under_its_own_source(build, tmp_path):
    limiter = build(ONE, store="memory", events=str(tmp_path / "events.jsonl"))
    admitted(lambda: limiter.hit("p", "parent"), 2)
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=admitted, args=(lambda: limiter.hit("p", "child"), 3)) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    limiter.close()
    stored = Collector(tmp_path / "events.jsonl")
    by_source = Counter(source for source, _ in {(event.source, event.seq) for event in stored.rejections})
    assert sorted(by_source.values()) == [1, 2, 2, 2]
    assert {beat.source for beat in stored.of(Heartbeat) if beat.final} == set(by_source)


def test_a_flood_wakes_the_emitter_before_its_time(live, sink, monkeypatch):
    monkeypatch.setattr(runtime, "TICK_SECONDS", 3600)
    with live(ONE) as limiter:
        assert admitted(lambda: limiter.hit("p", ANN), 50_001) == 1
        wait_for(lambda: sink.rejections, "the first rejections")
    assert len(sink.rejections) == 50_000


def test_an_id_may_be_a_number(live, sink):
    with live({"p": {"limit": "1/day", "key": "user"}}) as limiter:
        decisions = [limiter.hit("p", 42), limiter.hit("p", "42"), limiter.check(Request(user=42))]
        with pytest.raises(TypeError, match="not None"):
            limiter.hit("p", None)
    assert [decision.allowed for decision in decisions] == [True, False, False]
    assert [event.client for event in sink.rejections] == ["42", "42"]


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "token_bucket"])
def test_a_cost_of_any_size_is_refused_and_spoils_no_event(limited, sink, algorithm):
    limiter, huge = limited({"p": {**ONE["p"], "algorithm": algorithm}}, sink=sink), 10**400
    app = RateLimitMiddleware(echo, limiter, identify=lambda _: {"cost": huge})
    replies = limiter.hit("p", ANN, huge), limiter.check(Request(ip=ANN, cost=huge)), call(app), limiter.hit("p", ANN)
    limiter.close()
    assert [reply.status for reply in replies] == [429, 429, 429, 200]
    assert [demand.asked for demand in sink.of(Demand)] == [[MAX_COUNT]]
    assert sum(row.requests for row in sink.of(Snapshot) if row.policy == "p") == 4


def test_a_header_that_the_caller_left_out_does_not_cost_the_rejection(live, sink):
    request_id = uuid4()
    with live(ONE) as limiter:
        for sent in (None, None, request_id):
            limiter.check(Request(ip=ANN, user_agent=None, forwarded_for=None, traceparent=None, request_id=sent))
    assert [(each.user_agent, each.request_id) for each in sink.rejections] == [("", ""), ("", str(request_id))]
