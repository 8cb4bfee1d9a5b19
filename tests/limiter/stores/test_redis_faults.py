"""A fault of Redis changes no verdict that is already known."""

import asyncio
import multiprocessing
import re
import time
from contextlib import contextmanager

import pytest
from hypothesis import strategies as st

from tests.support.limiter import ANN, admitted, sampled
from tests.support.manual import page
from tests.support.redis_servers import Node
from tests.support.services import wait_for
from throttlewatch.limiter import Request
from throttlewatch.limiter.stores.redis.store import RedisStore, RedisUnavailable

fork = multiprocessing.get_context("fork")
RATES = ["fixed_window", "sliding_window", "token_bucket"]
LOGIN = {"p": {"limit": "5/15m", "count": "failures"}}


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    with Node(tmp_path_factory.mktemp("redis")) as node:
        yield node


@pytest.fixture
def node(shared_node):
    shared_node.client.flushall()
    return shared_node


@pytest.fixture
def host(build, node):
    """Makes limiters of one service, each as on a host of its own."""
    return lambda policies=LOGIN, **settings: build(
        policies, **{"service": "s", "store": node.url, "clock": time.time, **settings}
    )


def recovered(limiter):
    wait_for(lambda: not limiter.engine.store.faults(), "Redis to be back")


@contextmanager
def emptied(node):
    node.client.flushall()
    yield


FAULTS = {"paused": Node.paused, "full": Node.full, "emptied": emptied}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("algorithm", RATES)
def test_a_locked_account_stays_locked_through_a_fault_and_after_it(host, node, hit, fault, algorithm):
    limiter = host({"p": {**LOGIN["p"], "algorithm": algorithm}})
    assert all(hit(limiter, "ann") for _ in range(5))
    with fault(node):
        assert hit(limiter, "another")
        assert admitted(lambda: hit(limiter, "ann"), 10) == 0
    recovered(limiter)
    assert admitted(lambda: hit(limiter, "ann"), 10) == 0
    assert 100 < hit(limiter, "ann").retry_after <= 900


def test_what_one_worker_heard_holds_for_the_others_and_they_share_the_fallback(host, node):
    limiter, results = host(), fork.SimpleQueue()

    def run(*works):
        workers = [fork.Process(target=lambda work=work: results.put(work())) for work in works]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return [results.get() for _ in workers]

    def guesses(key, times):
        return lambda: admitted(lambda: limiter.hit("p", key), times)

    assert sorted(run(guesses("locked", 5), guesses("begun", 2))) == [2, 5]
    with node.full():
        assert [sum(run(*[guesses(key, 9)] * 3)) for key in ("locked", "begun", "new")] == [0, 3, 5]


def test_a_refusal_ends_on_time_though_redis_has_forgotten_it(host, node, clock):
    limiter = host({"p": {"limit": "2/hour"}}, clock=clock, store_timeout=30)
    admitted(lambda: limiter.hit("p", "k"), 2)
    node.client.flushall()
    clock.advance(3000)
    assert limiter.hit("p", "k").retry_after == pytest.approx(600, abs=5)
    clock.advance(600)
    assert limiter.hit("p", "k")


@pytest.mark.parametrize("algorithm", RATES)
def test_a_refund_on_another_host_lifts_a_refusal(host, algorithm):
    one, other = (host({"p": {**LOGIN["p"], "algorithm": algorithm}}, store_timeout=30) for _ in range(2))
    in_flight = [one.hit("p", "ann") for _ in range(5)]
    assert not other.hit("p", "ann")
    for decision in in_flight:
        decision.refund()
    assert admitted(lambda: other.hit("p", "ann"), 10) == 5


@pytest.mark.long
@pytest.mark.parametrize("fault", [Node.paused, Node.full])
def test_right_passwords_through_a_fault_leave_nothing_charged(host, node, hit, fault):
    limiters = [host() for _ in range(3)]
    in_flight = [hit(limiter, "ann") for limiter in limiters[:2]]
    with fault(node):
        in_flight.append(hit(limiters[2], "ann"))
        for decision in in_flight:
            decision.refund()
        for limiter in limiters * 6:
            decision = hit(limiter, "ann")
            assert decision
            decision.refund()
    for limiter in limiters:
        recovered(limiter)
    assert host(store_timeout=30).hit("p", "ann").remaining == 4


def test_a_call_that_a_paused_redis_runs_late_charges_nothing(host, node, hit):
    limiter = host({"p": {"limit": "5/hour", "on_store_error": "refuse"}})
    assert hit(limiter, "ann").remaining == 4
    with node.paused():
        assert not hit(limiter, "ann")
        time.sleep(0.05)
    recovered(limiter)
    assert hit(limiter, "ann").remaining == 3


@pytest.mark.parametrize("policy", [LOGIN["p"], {"algorithm": "concurrency", "limit": 5}], ids=["failures", "slots"])
@pytest.mark.parametrize("lost", ["take", "give_back"])
def test_a_call_whose_answer_is_lost_is_settled_once(host, monkeypatch, policy, lost):
    async def run_and_fail(*arguments):
        monkeypatch.undo()
        await getattr(RedisStore, lost)(*arguments)
        raise RedisUnavailable("no answer")

    limiter = host({"p": policy}, store_timeout=30)
    limiter.hit("p", "ann")
    monkeypatch.setattr(RedisStore, lost, run_and_fail)
    with limiter.hit("p", "ann") as decision:
        decision.refund()
    recovered(limiter)
    assert host({"p": policy}, store_timeout=30).hit("p", "ann").remaining == 3


def test_failures_during_an_outage_reach_redis_afterwards(host, node):
    limiter = host()
    with node.full():
        decisions = [limiter.hit("p", "ann") for _ in range(4)]
        decisions[0].refund()
    recovered(limiter)
    decisions[1].refund()
    limiter.close()
    assert host(store_timeout=30).hit("p", "ann").remaining == 2


def test_slots_in_flight_stay_taken_in_an_outage_and_are_free_after_it(host, node):
    limiter = host({"p": {"algorithm": "concurrency", "limit": 2}}, lease=600)
    before = limiter.hit("p", "k")
    with node.paused():
        during = limiter.hit("p", "k")
        assert during
        assert not limiter.hit("p", "k")
        before.release()
        during.release()
    recovered(limiter)
    assert admitted(lambda: limiter.hit("p", "k"), 5) == 2


def test_a_blocked_event_loop_is_no_outage(host):
    limiter = host()

    async def block():
        for _ in range(2):
            time.sleep(0.3)
            await asyncio.sleep(0)

    async def scenario():
        connecting = await asyncio.gather(limiter.ahit("p", "ann"), block())
        connected = await asyncio.gather(limiter.ahit("p", "ann"), block())
        return connecting[0].remaining, connected[0].remaining

    assert asyncio.run(scenario()) == (4, 3)
    assert not limiter.engine.store.faults()


def test_on_store_error_refuses_only_under_its_policy_and_charges_no_other(host, node):
    policies = {
        "all": {"limit": "3/hour"},
        "payments": {"limit": "3/hour", "match": {"path": "/pay"}, "on_store_error": "refuse"},
        "trial": {"limit": "3/hour", "mode": "log_only", "on_store_error": "refuse"},
    }
    limiter, pay = host(policies), Request("POST", "/pay", ANN)
    with node.full():
        refusals = [limiter.check(pay) for _ in range(5)]
        assert {(one.allowed, one.policy, one.retry_after) for one in refusals} == {(False, "payments", 1)}
        assert admitted(lambda: limiter.check(Request(ip=ANN)), 5) == 3
    recovered(limiter)
    assert limiter.check(Request("POST", "/pay", "192.0.2.1"))


def test_a_demoted_primary_is_left_for_the_one_that_its_address_now_leads_to(host, node, hit, tmp_path):
    address = tmp_path / "redis.sock"
    with (
        Node(tmp_path, f"unixsocket {tmp_path}/old.sock") as old,
        Node(tmp_path, f"unixsocket {tmp_path}/new.sock") as new,
    ):
        address.symlink_to("old.sock")
        limiter = host(store=f"unix://{address}")
        assert hit(limiter, "ann")
        old.run("REPLICAOF", "127.0.0.1", new.port)
        address.unlink()
        address.symlink_to("new.sock")
        assert hit(limiter, "ann").remaining == 3
        recovered(limiter)
        assert hit(limiter, "bob")
        assert new.client.keys("*bob")


@pytest.mark.parametrize("store", ["redis"], indirect=True)
@pytest.mark.parametrize("algorithm", RATES)
@sampled(
    10, 25, steps=st.lists(st.tuples(st.integers(0, 2 * 10**6), st.integers(0, 1), st.integers(1, 2), st.booleans()))
)
def test_the_fallback_never_has_more_room_than_redis_had_for_it(build, store, clock, algorithm, steps):
    """After an answer the two agree. From then on the copy frees nothing sooner, whatever the other host did."""
    policies = {"p": {"algorithm": algorithm, "limit": "6/5s", "count": "failures"}}
    with (
        build(policies, **store) as one,
        build(policies, **store, service=one.config.service) as other,
        build(policies, store="memory") as model,
    ):
        for gap_us, which, cost, succeeds in [*steps, (0, 0, 1, False)]:
            clock.advance(gap_us / 1e6)
            decisions = (one, other)[which].hit("p", "k", cost), model.hit("p", "k", cost)
            assert len({(each.allowed, each.retry_after) for each in decisions}) == 1
            for each in decisions if succeeds else ():
                each.refund()
        rate, now_us = one.engine.policies.by_name["p"].rate, clock.microseconds
        copy, truth = (each.open(rate).states["k"] for each in (one.engine.store.local, model.engine.store))
        assert rate.algorithm.peek(copy, now_us) == rate.algorithm.peek(truth, now_us)
        for later_us in range(now_us, now_us + 5_000_001, 250_000):
            assert rate.algorithm.peek(copy, later_us)[0] <= rate.algorithm.peek(truth, later_us + 1)[0]
        assert rate.algorithm.peek(copy, later_us) == (6, 0)


def test_a_reset_reaches_other_hosts_even_if_redis_was_unavailable(host, node):
    here, there = host(), host()
    for name in ("ann", "bob"):
        admitted(lambda name=name: there.hit("p", name), 5)
        assert not here.hit("p", name)
    here.reset("p", "ann")
    with node.paused():
        here.reset("p", "bob")
        assert here.peek("p", "bob").remaining == 5
    recovered(here)
    assert [host().peek("p", name).remaining for name in ("ann", "bob")] == [5, 5]
    wait_for(lambda: there.peek("p", "ann") and there.peek("p", "bob"), "the host that saw the lock")


@pytest.mark.parametrize("without", ["", "+time"])
def test_the_manual_s_rights_are_enough_and_a_missing_one_is_named(host, node, caplog, without):
    (rights,) = re.findall(r"^~throttlewatch:.*", page("stores.md"), re.MULTILINE)
    node.run("ACL", "SETUSER", "shop", "reset", "on", ">secret", *(each for each in rights.split() if each != without))
    policies = {name: {**LOGIN["p"], "algorithm": name} for name in RATES}
    policies |= {"month": {"limit": "5/month"}, "slots": {"algorithm": "concurrency", "limit": 5}}
    limiter = host(policies, store=node.url.replace("//", "//shop:secret@"), store_timeout=30)
    for name in policies:
        limiter.hit(name, "ann").refund()
        limiter.hit(name, "ann").release()
        assert admitted(lambda name=name: limiter.hit(name, "bob"), 6) == 5
        limiter.reset(name, "bob")
    cause = "The Redis user may not run TIME, so each host applies the limits by itself"
    assert [fault.partition(". ")[0] for fault in limiter.engine.store.faults()] == ([cause] if without else [])
    assert (cause in caplog.text, "unavailable" in caplog.text) == (bool(without), False)
