import asyncio
from concurrent.futures import ThreadPoolExecutor
from time import time

from tests.support.limiter import ANN, acall, echo
from tests.support.services import wait_for
from throttlewatch.limiter import LimiterConfig, RateLimitMiddleware, Request

SLOT = {"algorithm": "concurrency", "limit": 1}


def waiting(limiter):
    return sum(map(len, list(limiter.engine.queues.lines.values())))


async def until_waiting(limiter, count):
    await asyncio.to_thread(wait_for, lambda: waiting(limiter) == count)


def test_threads_are_served_in_order_and_a_full_queue_refuses(limited):
    limiter, served = limited({"p": {**SLOT, "queue": 3}}), []

    def work(number):
        with limiter.hit("p", "k") as decision:
            served.append((number, decision.allowed))

    with ThreadPoolExecutor(3) as pool, limiter.hit("p", "k"):
        for number in range(3):
            pool.submit(work, number)
            wait_for(lambda number=number: waiting(limiter) == number + 1)
        assert not limiter.hit("p", "k")
        assert limiter.hit("p", "another key")
    assert served == [(0, True), (1, True), (2, True)]
    assert waiting(limiter) == 0


def test_a_newcomer_does_not_overtake_the_queue(limited, clock):
    limiter = limited({"p": {"algorithm": "fixed_window", "limit": "2/0.2s", "queue": 1}})

    async def scenario():
        await limiter.ahit("p", "k")
        costly = asyncio.create_task(limiter.ahit("p", "k", cost=2))
        await until_waiting(limiter, 1)
        cheap = await limiter.ahit("p", "k")
        clock.advance(0.2)
        return cheap, await costly

    cheap, costly = asyncio.run(scenario())
    assert (cheap.allowed, cheap.retry_after > 0, costly.allowed) == (False, True, True)


def test_a_rate_queue_admits_each_as_the_budget_returns(build):
    limiter = build({"p": {"algorithm": "token_bucket", "limit": "50/second", "burst": 1, "queue": 9}}, clock=time)
    order = []

    async def one(number):
        order.append((number, (await limiter.ahit("p", "k")).allowed))

    async def scenario():
        await asyncio.gather(*map(one, range(10)))

    asyncio.run(scenario())
    assert order == [(number, True) for number in range(10)]


def test_the_longest_wait(limited):
    limiter = limited({"slot": {**SLOT, "queue": 1, "max_wait": "20ms"}, "rate": {"limit": "1/day", "queue": 1}})
    for policy, wait in (("slot", 1), ("rate", 86_400)):
        assert limiter.hit(policy, "k")
        assert limiter.hit(policy, "k").retry_after == wait
    assert waiting(limiter) == 0


def test_nobody_queues_when_a_policy_without_a_queue_refuses(limited):
    limiter = limited({"slot": {**SLOT, "queue": 1}, "rate": {"limit": "1/10s"}})
    assert limiter.check(Request(ip=ANN))
    assert limiter.check(Request(ip=ANN)).policy == "rate"


def test_a_policy_that_has_become_log_only_keeps_nobody_behind_its_old_queue(build):
    policies = {"p": {**SLOT, "queue": 1}, "q": {"limit": "9/minute", "queue": 1}}
    limiter = build(policies)
    with ThreadPoolExecutor(1) as pool, limiter.hit("p", ANN):
        pool.submit(limiter.hit, "p", ANN)
        wait_for(lambda: waiting(limiter))
        limiter.engine.apply(LimiterConfig(policies={**policies, "p": {**policies["p"], "mode": "log_only"}}))
        assert limiter.check(Request(ip=ANN))


def test_requests_that_cross_two_queues_all_finish(limited):
    limiter = limited({"by-user": {**SLOT, "key": "user", "queue": 40}, "by-ip": {**SLOT, "key": "ip", "queue": 40}})

    async def one(number):
        with await limiter.acheck(Request(ip=f"192.0.2.{number % 2}", user=f"u{number % 3}")) as decision:
            await asyncio.sleep(0)
            return decision.allowed

    async def scenario():
        return await asyncio.gather(*map(one, range(24)))

    assert all(asyncio.run(scenario()))


def test_a_client_that_leaves_gives_up_its_place_and_one_that_stays_keeps_its_body(limited):
    limiter = limited({"p": {**SLOT, "queue": 2}})
    app = RateLimitMiddleware(echo, limiter)

    async def scenario():
        leave = asyncio.Event()
        with await limiter.ahit("p", ANN):
            leaver = asyncio.create_task(acall(app, leave=leave))
            await until_waiting(limiter, 1)
            stayer = asyncio.create_task(acall(app, chunks=[b"a" * 50_000] * 3))
            await until_waiting(limiter, 2)
            leave.set()
            assert (await leaver).status is None
            assert waiting(limiter) == 1
        return await stayer

    reply = asyncio.run(scenario())
    assert (reply.status, reply.body) == (200, b"a" * 150_000)
