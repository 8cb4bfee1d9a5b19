"""A signal handler's exception, or a paused worker, hangs nobody and spoils no counter."""

import fcntl
import gc
import itertools
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.forks import fork, in_child
from tests.support.interruptions import Interrupted, disturb
from tests.support.limiter import admitted, call, echo
from tests.support.services import Process, wait_for
from throttlewatch.events import Heartbeat
from throttlewatch.events.delivery.sink import spool_root
from throttlewatch.limiter import Limiter, RateLimitMiddleware, Request
from throttlewatch.limiter.stores.host import store as host_store


def is_interrupted(work, at):
    """Raises at the `at`th of the places where Python runs a handler: entering a function, or back from one in C."""
    places, raised = itertools.count(), []

    def profile(frame, event, _):
        if event in ("call", "c_return") and frame.f_code.co_name != "is_interrupted" and next(places) == at:
            raised.append(repr(frame))
            raise Interrupted

    hook, sys.unraisablehook = sys.unraisablehook, lambda _: raised.append("in a finaliser, where Python drops it")
    gc.disable()  # What earlier tests left may swallow the exception as it is collected.
    try:
        sys.setprofile(profile)
        work()
    except Interrupted:
        return True
    finally:
        sys.setprofile(None)
        sys.unraisablehook = hook
        gc.enable()
    assert len(raised) != 1, f"the exception was swallowed: {raised}"
    return bool(raised)


@pytest.fixture(params=["memory", "host", "disk", "redis"])
def limiter_with(request, build, sink):
    """Makes a limiter on the real clock. `{}` in a limit stands for the period."""
    settings = {"store": request.getfixturevalue("redis_url")} if request.param == "redis" else {}
    if request.param == "host":
        request.getfixturevalue("as_worker")

    def make(**policies):
        period = "day" if request.param == "disk" else "hour"
        policies = {name: {**each, "limit": each["limit"].format(period)} for name, each in policies.items()}
        return build(policies, sink, clock=time.time, store_timeout=30, **settings)

    return make


@pytest.fixture
def elsewhere():
    """Runs a call in another thread, for which a lock that this one has kept is no use."""

    def run(call, *arguments):
        for path in spool_root().glob("quotas-*/*-[0-9]"):
            with path.open() as file:
                wait_for(lambda file=file: _can_lock(file), "the lock on a quota's file", timeout=20)
        return pool.submit(call, *arguments).result(20)

    pool = ThreadPoolExecutor(1)
    yield run
    pool.shutdown(wait=False)


def _can_lock(file):
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "token_bucket"])
def test_an_exception_anywhere_in_a_hit_charges_it_whole_or_not_at_all(limiter_with, elsewhere, algorithm):
    limiter = limiter_with(p={"algorithm": algorithm, "limit": "3/{}"})
    admitted(lambda: limiter.hit("p", "spent"), 4)
    charged = set()
    for at in itertools.count():
        limiter.hit("p", key := str(at))
        outcomes = [is_interrupted(lambda key=key: limiter.hit("p", key), at) for key in (key, "spent")]
        charged.add(1 - elsewhere(limiter.hit, "p", key).remaining)
        assert not elsewhere(limiter.hit, "p", "spent")
        if not any(outcomes):
            break
    assert (charged, at > 5) == ({0, 1}, True)
    elsewhere(limiter.close)
    assert not limiter.engine.store.faults()


def test_an_exception_anywhere_in_a_request_leaves_no_lock_slot_or_place_in_a_queue(limiter_with, elsewhere):
    limiter = limiter_with(
        rate={"limit": "3/{}", "key": "user"},
        slots={"algorithm": "concurrency", "limit": "1", "key": "user", "queue": 1, "max_wait": "1ms"},
    )
    limiter.check(Request(user="busy"))

    def work():
        decisions.append(None)
        decisions[-1] = limiter.check(request)
        decisions[-1].release()
        limiter.check(Request(user="busy"))

    for at in itertools.count():
        request, decisions = Request(user=str(at)), []
        if not is_interrupted(work, at):
            break
        for decision in filter(None, decisions):
            decision.release()  # As `with` does.
        assert elsewhere(limiter.peek, "rate", request.user).remaining in (2, 3)
        wait_for(lambda user=request.user: elsewhere(limiter.peek, "slots", user), f"the slot, at {at}", timeout=20)
        assert limiter.engine.queues.lines == {}
    assert at > 50
    elsewhere(limiter.close)


@pytest.mark.parametrize("step", [7, pytest.param(1, marks=pytest.mark.long)])
def test_an_exception_in_a_worker_s_first_decision_leaves_it_working(sink, as_worker, elsewhere, step):
    for at in itertools.count(0, step):
        limiter = Limiter({"store_timeout": 30, "policies": {"first": {"limit": "3/hour"}}}, sink=sink)
        was_interrupted = is_interrupted(lambda limiter=limiter: limiter.hit("first", "k"), at)
        assert admitted(lambda limiter=limiter: elsewhere(limiter.hit, "first", "k"), 4) in (2, 3)
        elsewhere(limiter.close)
        assert not limiter.engine.store.faults()
        if not was_interrupted:
            break
    gc.collect()  # Closes the limiters' files.


@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.long)])
def test_counts_stay_exact_through_real_signals_brief_pauses_and_kills(seed):
    run = disturb(interruptions=500, pauses=2, kills=3, pause_seconds=None, seed=seed, store_timeout=30)
    assert run.interrupted >= 500
    assert (run.spent_twice, run.lost, run.invented, run.refused, run.held_slots, run.was_degraded) == (0,) * 6


@pytest.mark.parametrize("limit", ["10/hour", "10/day"], ids=["memory", "disk"])
def test_a_paused_worker_costs_one_wait_and_the_others_rejoin(build, sink, as_worker, monkeypatch, caplog, limit):
    limiter, waits = build({"p": {"limit": limit}}, sink, clock=time.time, store_timeout=0.02), []
    app, store = RateLimitMiddleware(echo, limiter), limiter.engine.store
    monkeypatch.setattr(host_store, "sleep", lambda seconds: (waits.append(seconds), time.sleep(seconds)))
    monkeypatch.setattr(host_store, "yield_processor", lambda: waits.append(0))

    def pause_under_the_lock():
        store.clock = lambda: os.kill(os.getpid(), signal.SIGSTOP) or time.time()
        assert call(app).status == 200
        os._exit(0)

    assert [call(app).status for _ in range(2)] == [200] * 2
    worker = fork.Process(target=pause_under_the_lock)
    worker.start()
    try:
        os.waitid(os.P_PID, worker.pid, os.WSTOPPED)
        assert call(app).headers["x-ratelimit-remaining"] == "7"
        assert waits
        assert sum(waits) <= 0.02
        waits.clear()
        assert ([call(app).status for _ in range(3)], waits) == ([200] * 3, [])
        assert caplog.text.count("has held a lock on the shared counters for over 0.02 s") == 1
    finally:
        os.kill(worker.pid, signal.SIGCONT)
    worker.join()
    wait_for(lambda: not any(counters.unshared for counters in store.counters.values()), "it to rejoin")
    assert in_child(lambda: [call(app).status for _ in range(4)]) == [200] * 3 + [429]
    limiter.close()
    assert "resume or end the worker" in next(beat for beat in sink.of(Heartbeat) if beat.degraded).store_faults[0]


CELERY = """
from celery import Celery, signals
from celery.exceptions import SoftTimeLimitExceeded
from throttlewatch.limiter import Limiter

limiter = Limiter({{"store_timeout": 30, "policies": {{"p": {{"limit": "100000000/hour"}}}}}})
app = Celery(broker={broker!r})

@app.task(soft_time_limit=0.02)
def spin():
    admitted = 0
    try:
        while admitted < 1_000_000:
            admitted += limiter.hit("p", "k").allowed
    except SoftTimeLimitExceeded:
        used = 100_000_000 - limiter.peek("p", "k").remaining
        print("counted %d %d %s" % (admitted, used, limiter.engine.store.faults()))

@signals.worker_ready.connect
def begin(**_):
    for _ in range(16):
        spin.delay()
"""


def test_celery_s_soft_time_limit_hangs_no_worker(tmp_path, redis_url):
    (tmp_path / "tasks.py").write_text(CELERY.format(broker=f"{redis_url}/2"))
    options = ["--concurrency=2", "--without-mingle", "--without-gossip"]
    command = [sys.executable, "-m", "tests.support.preloaded", "celery", "-A", "tasks", "worker", *options]
    with Process(command, tmp_path / "log", cwd=tmp_path) as worker:
        wait_for(lambda: worker.output().count("counted") >= 10, "ten tasks' time limits", timeout=120)
        assert worker.stop(timeout=120) == 0
    reports = [line.partition("counted ")[2].split() for line in worker.output().splitlines() if "counted " in line]
    admitted_in_all, used = sum(int(each[0]) for each in reports), max(int(each[1]) for each in reports)
    assert {each[2] for each in reports} == {"[]"}
    assert 0 < admitted_in_all <= used
