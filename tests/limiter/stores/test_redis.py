"""What is particular to Redis: many processes, its own clock, and the ways it fails."""

import asyncio
import multiprocessing
import os
import signal
from time import time

import pytest
import redis

from tests.support.limiter import ANN, Collector, acall, admitted, echo
from tests.support.services import redis_server, wait_for
from throttlewatch.events import Heartbeat
from throttlewatch.limiter import RateLimitMiddleware, Request

fork = multiprocessing.get_context("fork")
THREE = {"p": {"limit": "3/hour"}}


@pytest.fixture
def server(tmp_path):
    with redis_server(tmp_path) as server:
        yield server


def script_calls(url):
    with redis.Redis.from_url(url) as client:
        return client.info("commandstats")["cmdstat_evalsha"]["calls"]


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "token_bucket", "concurrency"])
def test_four_processes_admit_exactly_the_limit(build, redis_url, algorithm):
    policies = {"p": {"algorithm": algorithm, "limit": 300 if algorithm == "concurrency" else "300/day"}}
    limiter, results = build(policies, store=redis_url, store_timeout=30, lease=600, clock=time), fork.SimpleQueue()
    limiter.hit("p", "opens a connection before the fork")
    workers = [fork.Process(target=lambda: results.put(admitted(lambda: limiter.hit("p", "k"), 200))) for _ in range(4)]
    for worker in workers:
        worker.start()
    assert sum(results.get() for _ in workers) == 300
    for worker in workers:
        worker.join()


def test_hosts_with_different_clocks_agree_and_keys_expire(build, server):
    hosts = [build(THREE, store=server.url, service="s", clock=lambda skew=skew: time() + skew) for skew in (0, 86_400)]
    assert [hosts[number % 2].hit("p", "k").allowed for number in range(5)] == [True] * 3 + [False] * 2
    with redis.Redis.from_url(server.url) as client:
        (key,) = client.keys()
        assert 0 < client.ttl(key) <= 3601


def test_one_round_trip_serves_all_policies_and_a_refused_client_needs_none(build, server, clock):
    limiter = build({name: {"limit": "3/hour"} for name in "abc"}, store=server.url, store_timeout=30)
    assert admitted(lambda: limiter.check(Request(ip=ANN)), 100) == 3
    assert script_calls(server.url) == 4
    clock.advance(1)
    assert not limiter.check(Request(ip=ANN))
    assert script_calls(server.url) == 5


def test_a_lease_outlives_its_term_while_the_worker_lives_and_ends_with_it(build, redis_url):
    limiter = build({"p": {"algorithm": "concurrency", "limit": 1}}, store=redis_url, store_timeout=30, lease=2)
    taken = fork.Event()
    worker = fork.Process(target=lambda: limiter.hit("p", "k") and (taken.set(), signal.pause()))
    worker.start()
    try:
        assert taken.wait(60)
        with redis.Redis.from_url(redis_url) as client:
            (key,) = client.keys(f"throttlewatch:{limiter.config.service}|*")
            first_end = client.zrange(key, 0, 0, withscores=True)[0][1]
            wait_for(lambda: client.time()[0] * 1e6 > first_end)
        assert not limiter.hit("p", "k")
    finally:
        worker.kill()
        worker.join()
    assert wait_for(lambda: limiter.hit("p", "k"))


@pytest.mark.parametrize("fault", ["stopped", "hung", "read-only"])
def test_limits_go_on_while_redis_is_away(build, server, hit, fault, tmp_path, caplog, clock):
    limiter = build(THREE, store=server.url, events=str(tmp_path / "events.jsonl"))
    client = redis.Redis.from_url(server.url)
    begin, end = {
        "stopped": (server.kill, server.start),
        "hung": (lambda: os.kill(server.popen.pid, signal.SIGSTOP), lambda: os.kill(server.popen.pid, signal.SIGCONT)),
        "read-only": (
            lambda: client.config_set("min-replicas-to-write", 1),
            lambda: client.config_set("min-replicas-to-write", 0),
        ),
    }[fault]
    hit(limiter, "before")
    begin()
    assert admitted(lambda: hit(limiter, "during"), 500) == 3
    end()
    wait_for(lambda: "Redis is back" in caplog.text)
    assert hit(limiter, "after")
    assert client.keys("*after")
    clock.advance(10)
    limiter.flush()
    limiter.close()
    client.close()
    beats = Collector(tmp_path / "events.jsonl").of(Heartbeat)
    assert any(beat.degraded for beat in beats)
    assert (beats[-1].store, beats[-1].degraded) == ("redis", False)


def test_a_flushed_script_or_a_restart_between_requests_goes_unnoticed(build, server, hit):
    limiter = build(THREE, store=server.url, store_timeout=30)
    assert hit(limiter, "k").remaining == 2
    with redis.Redis.from_url(server.url) as client:
        client.script_flush()
    assert hit(limiter, "k").remaining == 1
    server.kill()
    server.start()
    assert hit(limiter, "k").remaining == 2
    assert not limiter.engine.store.faults()


def test_a_slow_redis_holds_up_no_other_request_on_the_loop(build, server):
    limiter = build({"p": {"limit": "3/hour", "match": {"path": "/limited"}}}, store=server.url, store_timeout=30)
    app = RateLimitMiddleware(echo, limiter)

    async def scenario():
        await acall(app, "/limited")
        os.kill(server.popen.pid, signal.SIGSTOP)
        slow = asyncio.create_task(acall(app, "/limited"))
        others = [(await asyncio.create_task(acall(app, "/free"))).status for _ in range(20)]
        assert (others, slow.done()) == ([200] * 20, False)
        os.kill(server.popen.pid, signal.SIGCONT)
        return await slow

    assert asyncio.run(scenario()).headers["x-ratelimit-remaining"] == "1"


def test_a_request_cancelled_in_mid_call_leaves_no_slot_taken(build, redis_url):
    limiter = build({"p": {"algorithm": "concurrency", "limit": 1}}, store=redis_url, store_timeout=30)

    async def scenario():
        task = asyncio.create_task(limiter.ahit("p", "k"))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return await limiter.ahit("p", "k")

    assert asyncio.run(scenario())
