"""Counters that the processes of one parent share. The algorithms' own tests run on this store too."""

import errno
import fcntl
import os
import shutil
import signal
import stat
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random
from time import time

import pytest

from tests.support.forks import fork
from tests.support.limiter import admitted
from throttlewatch.events import Heartbeat
from throttlewatch.events.delivery.sink import spool_root
from throttlewatch.limiter import Limiter, Request
from throttlewatch.limiter.stores.host import directory, media, shared_file

RATES = ["fixed_window", "sliding_window", "token_bucket"]


def in_children(count, work):
    results = fork.SimpleQueue()
    children = [fork.Process(target=lambda: results.put(work())) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * count
    return [results.get() for _ in children]


def count_keys(path):
    """By walking its chains."""
    words, keys = memoryview(path.read_bytes()).cast("I"), 0
    for place in words[1024 : 1024 + words[shared_file._BUCKETS]]:
        while place:
            keys, place = keys + 1, words[place]
    return keys


@pytest.fixture
def own_directory(tmp_path, monkeypatch):
    """Keeps the test's files apart."""
    monkeypatch.setattr(directory, "_base", lambda: tmp_path)
    return lambda: next(tmp_path.glob("throttlewatch-counters-*"))


@pytest.mark.parametrize(("algorithm", "period"), [*((name, "23h") for name in RATES), ("sliding_window", "day")])
def test_four_processes_admit_exactly_the_limit_and_keep_what_their_parent_counted(build, algorithm, period):
    limiter = build({"p": {"algorithm": algorithm, "limit": f"900/{period}"}}, clock=time)
    limiter.hit("p", "k", 100)
    assert sum(in_children(4, lambda: admitted(lambda: limiter.hit("p", "k"), 600))) == 800


def test_a_lone_process_counts_in_its_memory_and_heartbeats_name_the_store(build, sink, own_directory, tmp_path):
    limiter = build({"p": {"limit": "3/hour"}}, sink)

    def store_in_heartbeat():
        limiter.hit("p", "k")
        limiter.close()
        return sink.of(Heartbeat)[-1].store

    assert (store_in_heartbeat(), list(tmp_path.iterdir())) == ("memory", [])
    assert in_children(1, store_in_heartbeat) == ["host"]
    assert limiter.engine.policies.hit_keys["p"]["k"].shortcut


def test_the_memory_store_stays_per_process(build):
    limiter = build({"p": {"limit": "3/hour"}}, store="memory")
    assert in_children(2, lambda: admitted(lambda: limiter.hit("p", "k"), 5)) == [3, 3]


def test_two_limiters_of_one_service_stay_apart_as_in_one_process():
    def work():
        limiters = [Limiter({"service": "twice", "policies": {"p": {"limit": "3/hour"}}}) for _ in range(2)]
        return [admitted(lambda one=one: one.hit("p", "k"), 5) for one in limiters]

    assert sorted(map(sum, zip(*in_children(3, work), strict=True))) == [3, 3]


def test_a_killed_worker_s_slots_come_back_and_a_living_one_s_do_not(build, as_worker):
    limiter, taken = build({"p": {"algorithm": "concurrency", "limit": 3}}), fork.Event()
    mine = limiter.hit("p", "k")
    worker = fork.Process(target=lambda: admitted(lambda: limiter.hit("p", "k"), 5) and (taken.set(), signal.pause()))
    worker.start()
    try:
        assert taken.wait(60)
        assert not limiter.hit("p", "k")
        mine.release()
        assert admitted(lambda: limiter.hit("p", "k"), 5) == 1
    finally:
        worker.kill()
        worker.join()
    assert admitted(lambda: limiter.hit("p", "k"), 5) == 2


def test_a_queued_request_finds_a_slot_that_another_worker_frees(build, as_worker):
    limiter, taken = build({"p": {"algorithm": "concurrency", "limit": 1, "queue": 1}}), fork.Event()

    def hold_briefly():
        with limiter.hit("p", "k"):
            taken.set()
            fork.Event().wait(0.2)

    worker = fork.Process(target=hold_briefly)
    worker.start()
    assert taken.wait(60)
    assert limiter.hit("p", "k")
    worker.join()


@pytest.mark.parametrize("algorithm", RATES)
def test_a_worker_on_a_new_limit_keeps_what_others_used_under_the_old(tmp_path, clock, as_worker, algorithm):
    def write(limit):
        path.write_text(f"service: {tmp_path.name}\npolicies: {{p: {{algorithm: {algorithm}, limit: {limit}}}}}")

    path = tmp_path / "limits.yaml"
    write("7/day")
    with Limiter.from_file(path, clock=clock) as limiter:
        assert in_children(1, lambda: admitted(lambda: limiter.hit("p", "k"), 10)) == [7]
        write("11/day")
        limiter.reload()
        assert admitted(lambda: limiter.hit("p", "k"), 10) == 4


@pytest.mark.parametrize("algorithm", RATES)
def test_a_flood_of_keys_is_capped_and_frees_nobody(build, clock, as_worker, own_directory, algorithm):
    limiter = build({"p": {"algorithm": algorithm, "limit": "2/day"}}, max_keys=1000)
    for number in range(150):
        admitted(lambda number=number: limiter.hit("p", f"refused-{number}"), 3)
    for number in range(4000):
        clock.advance(0.001)
        assert limiter.hit("p", f"once-{number}")
    assert not any(limiter.hit("p", f"refused-{number}") for number in range(150))
    assert 500 < sum(count_keys(file) for file in own_directory().iterdir()) <= 1000
    assert not any(counters.unshared for counters in limiter.engine.store.counters.values())
    assert "The policy p has more keys than `max_keys`" in limiter.engine.store.faults()[0]


def test_an_eviction_is_reported_and_the_dropping_of_spent_keys_is_not(build, clock, sink):
    limiter = build({"p": {"limit": "2/second"}}, sink, max_keys=1000)
    for seconds_apart in (0.01, 0):
        for number in range(2000):
            clock.advance(seconds_apart)
            limiter.hit("p", f"{seconds_apart}-{number}")
        limiter.close()
        assert sink.of(Heartbeat)[-1].degraded == (not seconds_apart)
    assert "Next step: raise `max_keys`" in sink.of(Heartbeat)[-1].store_faults[0]


def garble(path):
    with path.open("r+b") as file:
        file.write(Random(1).randbytes(path.stat().st_size))


DAMAGE = {
    "emptied": lambda path: os.truncate(path, 0),
    "cut short": lambda path: os.truncate(path, 5000),
    "garbage": garble,
    "removed with its directory": lambda path: shutil.rmtree(path.parent),
}


@pytest.mark.parametrize("period", ["hour", "day"])
@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_replaced_shared_again_and_reported(build, as_worker, own_directory, damage, period):
    limiter = build({"p": {"limit": f"5/{period}"}}, clock=time)
    limiter.hit("p", "k")
    (path,) = own_directory().iterdir() if period == "hour" else spool_root().glob("quotas-*/*-[0-9]")
    damage(path)
    assert in_children(1, lambda: admitted(lambda: limiter.hit("p", "k"), 2)) == [2]
    limiter.engine.store._keep_up()
    assert admitted(lambda: limiter.hit("p", "k"), 5) == 3
    assert "were damaged or removed" in limiter.engine.store.faults()[0]
    damage(path)
    assert limiter.hit("p", "k").remaining in (0, 4)


@pytest.mark.parametrize("is_worker", [False, True])
def test_a_renamed_policy_s_counters_are_freed(request, tmp_path, own_directory, is_worker):
    if is_worker:
        request.getfixturevalue("as_worker")
    path, sizes = tmp_path / "limits.yaml", []
    path.write_text("policies: {}")
    with Limiter.from_file(path) as limiter:
        for name in "abcdef":
            path.write_text(f"policies: {{{name}: {{limit: 5/hour}}}}")
            limiter.reload()
            assert all(limiter.hit(name, str(number)) for number in range(100))
            mapped = Path("/proc/self/maps").read_text().count(str(tmp_path))
            sizes.append((len(limiter.engine.store.counters), len(list(tmp_path.glob("*/*"))), mapped))
        assert not limiter.engine.store.faults()
    assert sizes == [(1, 4, 8) if is_worker else (1, 0, 0)] * 6


def test_the_files_are_private_and_hold_no_caller_s_name(build, as_worker, own_directory):
    build({"p": {"limit": "3/hour"}}).hit("p", "ann@example.org")
    files = list(own_directory().iterdir())
    assert stat.S_IMODE(own_directory().stat().st_mode) == 0o700
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert not any(b"ann@example" in file.read_bytes() for file in files)


@pytest.mark.parametrize("fault", ["open to others", "a link"])
def test_a_directory_that_others_could_use_is_refused_and_reported(
    build, as_worker, own_directory, tmp_path, caplog, fault
):
    path, elsewhere = tmp_path / directory._name(os.getpid()), tmp_path / "elsewhere"
    elsewhere.mkdir(mode=0o700)
    path.symlink_to(elsewhere) if fault == "a link" else (path.mkdir(), path.chmod(0o777))
    limiter = build({"p": {"limit": "3/hour"}})
    assert admitted(lambda: limiter.hit("p", "k"), 5) == 3
    assert list(path.iterdir()) == []
    assert caplog.text.count("another user has access to it") == 1
    for _ in range(2):
        assert "each worker counts by itself" in limiter.engine.store.faults()[0]


def test_a_full_file_system_frees_nobody_and_fails_no_request(build, as_worker, own_directory, monkeypatch, caplog):
    def no_space(*_):
        tries.append(None)
        raise OSError(errno.ENOSPC, "No space left on device")

    limiter = build({"p": {"limit": "3/hour"}, "later": {"limit": "3/hour"}})
    admitted(lambda: limiter.hit("p", "locked"), 3)
    limiter.hit("p", "begun")
    assert all(limiter.hit("p", f"early-{number}") for number in range(100))
    extend, tries = media.PlainFile.extend, []
    monkeypatch.setattr(media.PlainFile, "extend", no_space)
    limiter.engine.store._upkeep.stop()
    monkeypatch.setattr(limiter.engine.store._upkeep, "start", lambda: None)
    assert all(limiter.hit("p", str(number)) for number in range(3000))
    assert len(tries) == 1
    assert [admitted(lambda key=key: limiter.hit("p", key), 5) for key in ("locked", "begun", "new")] == [0, 2, 3]
    assert admitted(lambda: limiter.hit("later", "k"), 5) == 3
    assert caplog.text.count("No space left on device") == 1
    assert limiter.engine.store.faults()

    monkeypatch.setattr(media.PlainFile, "extend", extend)
    limiter.engine.store._keep_up()
    assert in_children(1, lambda: [limiter.peek("p", key).remaining for key in ("new", "2999")]) == [[0, 2]]


def test_a_new_server_removes_what_dead_ones_left_and_nothing_else(build, as_worker, own_directory, tmp_path):
    gone = subprocess.Popen([sys.executable, "-S", "-c", ""])
    gone.wait()
    dead, in_use = (tmp_path / f"{directory._prefix()}{namespace}-1-{gone.pid}" for namespace in (1, 2))
    between_workers = tmp_path / directory._name(os.getppid())
    for path in (dead, in_use, between_workers):
        path.mkdir(mode=0o700)
    descriptor = os.open(in_use, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    build({"p": {"limit": "3/hour"}}).hit("p", "k")
    os.close(descriptor)
    assert [path.exists() for path in (dead, in_use, between_workers)] == [False, True, True]


def test_workers_charge_policies_with_one_key_all_or_none(build):
    limiter = build({name: {"limit": f"{most}/day", "key": "ip"} for name, most in {"a": 90, "b": 50, "c": 70}.items()})
    assert sum(in_children(4, lambda: admitted(lambda: limiter.check(Request(ip="192.0.2.1")), 40))) == 50
    assert in_children(1, lambda: [limiter.peek(name, "192.0.2.1").remaining for name in "abc"]) == [[40, 0, 20]]


def test_requests_whose_keys_lie_in_several_files_are_charged_to_all_or_none(build):
    limiter = build({"users": {"limit": "5/day", "key": "user"}, "addresses": {"limit": "7/day", "key": "ip"}})
    requests = [Request(user=f"user-{n % 11}", ip=f"192.0.2.{n % 13}") for n in range(143)]

    def work():
        Random(os.getpid()).shuffle(requests)
        return [(request.user, request.ip) for request in requests if limiter.check(request)]

    passed = [pair for pairs in in_children(4, work) for pair in pairs]
    by_user, by_address = Counter(user for user, _ in passed), Counter(ip for _, ip in passed)
    assert set(by_user.values()) == {5}
    assert len(passed) == 55
    [left] = in_children(1, lambda: {ip: admitted(lambda ip=ip: limiter.check(Request(ip=ip)), 9) for ip in by_address})
    assert {by_address[ip] + left[ip] for ip in by_address} == {7}
