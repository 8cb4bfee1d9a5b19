"""Costs that are corrected after the decision, here or in another process, and the usage that they leave."""

import asyncio
import random
from collections import Counter
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse

from tests.support.limiter import START, acall, call
from throttlewatch.events import MAX_LINE_BYTES, Attempt, Demand, Usage, encode_lines
from throttlewatch.limiter import Decision, Identity, RateLimitMiddleware, Request, holds
from throttlewatch.limiter.fastapi import RateLimit
from throttlewatch.limiter.stores.redis.link import Link
from throttlewatch.limiter.stores.redis.store import RedisStore, RedisUnavailable

TOKENS = {"limit": "1000/day", "unit": "tokens", "key": "user"}
LOGIN = {"limit": "1/hour", "key": "target", "count": "failures"}
COUNTERS = [{"algorithm": name} for name in ("fixed_window", "sliding_window", "token_bucket")] + [
    {"limit": "1000/month"}
]


def usage(sink, column="used", by=lambda event, key: key):
    totals = Counter()
    for event in sink.of(Usage):
        for key, count in zip(event.keys, getattr(event, column), strict=True):
            totals[by(event, key)] += count
    return {name: total for name, total in totals.items() if total}


@pytest.mark.parametrize("counter", COUNTERS, ids=str)
def test_of_five_calls_of_600_tokens_two_are_served_and_the_debt_is_in_retry_after(limited, clock, sink, counter):
    with limited({"p": TOKENS | counter}, sink=sink) as limiter:
        decisions = [(decision := limiter.hit("p", "ann"), decision.settle(600))[0] for _ in range(5)]
        assert [each.allowed for each in decisions] == [True, True, False, False, False]
        assert not decisions[0].settle(600)
        assert not decisions[0].refund()
    assert (len(sink.rejections), usage(sink), usage(sink, "refused")) == (3, {"ann": 1200}, {"ann": 3})
    assert [(event.peaks, event.asked) for event in sink.of(Demand)] == [([1203], [1203])]

    limiter.hit("p", "bob", 10).settle(50_000)
    wait = limiter.hit("p", "bob", 100).retry_after
    assert 0 < wait < 50 * 86_400
    clock.advance(wait - 0.001)
    assert not limiter.hit("p", "bob", 100)
    clock.advance(0.001)
    assert limiter.hit("p", "bob", 100)


@pytest.mark.parametrize("counter", COUNTERS, ids=str)
def test_an_estimate_is_settled_down_or_refunded(limited, clock, sink, counter):
    with limited({"p": TOKENS | counter, "calls": {"limit": "9/hour", "unit": "requests"}}, sink=sink) as limiter:
        first, second = (limiter.check(Request(user="ann", cost={"p": 500})) for _ in range(2))
        assert not limiter.hit("p", "ann")
        clock.advance(2)
        assert first.settle(100)
        assert second.refund()
        assert not second.settle(9)
        assert (limiter.peek("p", "ann").remaining, limiter.peek("calls", "ann").remaining) == (900, 8)
    assert usage(sink) == {"ann": 100}
    assert [event.asked for event in sink.of(Demand) if event.policy == "p"] == [[101]]


def test_what_is_given_back_belongs_to_the_day_of_its_charge_and_more_to_the_present(limited, clock, sink):
    with limited({"p": TOKENS | {"algorithm": "fixed_window"}}, sink=sink) as limiter:
        less, more = limiter.hit("p", "ann", 500), limiter.hit("p", "ann", 400)
        clock.advance(86_400)
        less.settle(100), more.settle(700)
        assert limiter.peek("p", "ann").remaining == 700
    assert usage(sink, by=lambda event, _: int(event.ts.timestamp()) - START) == {0: 500, 86_400: 300}


def test_a_refund_or_a_settlement_that_cannot_apply_says_so(build, caplog):
    holds._warn_once.cache_clear()
    limiter = build({"all": {"limit": "3/hour"}, "login": LOGIN})
    assert limiter.check(Request(target="ann")).refund()
    assert limiter.hit("all", "bob").refund()
    assert not caplog.text
    decision = limiter.check(Request())
    assert not any([decision.refund(), decision.settle(5)])
    assert "`refund` does nothing" in caplog.text
    assert "`settle` does nothing" in caplog.text
    assert [limiter.peek(*each).remaining for each in (("all", "bob"), ("login", "ann"))] == [3, 1]
    assert limiter.check(Request()).remaining == 0
    for cost in (-1, 1.5, None, {"all": "7"}):
        with pytest.raises(ValueError, match="a whole number from 0 up"):
            decision.settle(cost)


@pytest.mark.parametrize("manual", [True, False])
@pytest.mark.parametrize("way", ["dependency", "current"])
def test_a_stream_that_breaks_is_settled(limited, sink, manual, way):
    app, limiter = FastAPI(), limited({"p": TOKENS | {"manual": manual, "plans": {"pro": "2000/day"}}}, sink=sink)
    identity = Identity("ann", plan="pro", cost={"p": 500})
    app.add_middleware(RateLimitMiddleware, limiter=limiter, identify=lambda _: identity)

    @app.get("/")
    async def stream(own: Annotated[Decision, Depends(RateLimit(limiter, "p"))]):
        decision = own if way == "dependency" else limiter.current_decision()

        async def words():
            try:
                yield "one"
                await asyncio.Event().wait()
            finally:
                await decision.asettle(30)

        return StreamingResponse(words())

    async def leave_early():
        leave = asyncio.Event()
        reply = await acall(app, leave=leave, on_send=lambda message: message.get("body") and leave.set())
        return reply.headers["x-ratelimit-remaining"], (await limiter.apeek("p", "ann", plan="pro")).remaining

    assert asyncio.run(leave_early()) == ("1500", 1970)
    limiter.close()
    assert usage(sink, by=lambda event, key: (key, event.plan, event.limit, event.unit)) == {
        ("ann", "pro", 2000, "tokens"): 30
    }


def test_a_request_that_the_dependency_refuses_has_used_nothing(build, sink):
    app = FastAPI()
    with build({"p": {"limit": "9/day"}, "q": {"limit": "1/hour", "manual": True}}, sink) as limiter:
        app.add_middleware(RateLimitMiddleware, limiter=limiter, identify=lambda _: {"user": "ann"})
        app.get("/", dependencies=[Depends(RateLimit(limiter, "q"))])(lambda: None)
        assert [call(app).status for _ in range(3)] == [200, 429, 429]
    assert usage(sink) == {"ann": 1}


def test_a_settlement_whose_answer_is_lost_is_charged_once_and_never_blocks_the_loop(build, redis_url, monkeypatch):
    limiter, give_back = build({"p": TOKENS}, store=redis_url, store_timeout=30), RedisStore.give_back
    decision = limiter.hit("p", "ann", 10)

    async def lose_the_answer(*given):
        await give_back(*given)
        monkeypatch.undo()
        raise RedisUnavailable("timed out")

    monkeypatch.setattr(RedisStore, "give_back", lose_the_answer)
    monkeypatch.setattr(Link, "call", lambda *_: pytest.fail("it blocks"))
    assert asyncio.run(decision.asettle(300))
    assert limiter.peek("p", "ann").remaining == 700
    limiter.close()
    assert limiter.peek("p", "ann").remaining == 700
    assert not limiter.engine.store.faults()


def test_usage_counts_what_was_spent_by_every_key(limited, sink, clock):
    chance, spent, refused = random.Random(1), Counter(), Counter()
    policies = {"p": {"limit": "20/day", "plans": {"pro": "40/day"}, "unit": "u"}, "burst": {"limit": "2/second"}}
    with limited(policies | {"trial": {"limit": "1/day", "mode": "log_only"}}, sink=sink) as limiter:
        for _ in range(300):
            clock.advance(chance.choice([0, 0, 0.3]))
            key, plan, cost = chance.choice("abcd"), chance.choice([None, "Free", "pro"]), chance.choice([1, 1, 1, 3])
            by_check, name = chance.random() < 0.5, (key, (plan or "").lower())
            decision = limiter.check(Request(user=key, plan=plan)) if by_check else limiter.hit("p", key, cost, plan)
            cost, is_served = 1 if by_check else cost, decision.allowed
            if is_served and (step := chance.random()) < 0.4:
                is_served = step > 0.1 or not decision.refund()
                decision.settle(cost := chance.randint(0, 4))
            spent["p", *name] += cost * is_served
            spent["trial", *name] += by_check * is_served
            refused["p", *name] += decision.policy == "p"
    for column, expected in (("used", spent), ("refused", refused)):
        assert usage(sink, column, lambda event, key: (event.policy, key, event.plan)) == +expected != {}


def test_usage_lists_every_key_in_lines_that_the_server_takes(build, sink):
    keys = [f"{number:03}" + "\x01" * 250 + "\ud800" for number in range(400)]
    with build({"p": {"limit": "1/day", "key": "target"}}, sink) as limiter:
        assert all(limiter.hit("p", key) for key in keys)
    assert list(usage(sink).values()) == [1] * 400
    assert max(len(encode_lines([event])) for event in sink.of(Usage)) < MAX_LINE_BYTES


@pytest.fixture
def twins(limited, store, sink, request, monkeypatch):
    """Makes two limiters that count together, as two workers do."""
    if "as_worker" not in request.fixturenames and not store:
        return lambda policies: [limited(policies, sink=sink)] * 2
    monkeypatch.setattr("throttlewatch.limiter.stores.host.store._number", lambda *_: 0)
    return lambda policies: [limited(policies, sink=sink, service=request.node.name, lease=3600) for _ in range(2)]


def test_a_handle_is_settled_refunded_and_released_once_by_whoever_gets_it(twins, sink):
    one, other = twins({"p": TOKENS, "slot": {"algorithm": "concurrency", "limit": 1}, "login": LOGIN})
    handle = one.handles.export(one.check(Request(user="ann", target="ann", cost={"p": 500}, plan="pro")))
    named = one.handles.export(one.hit("p", "ann"))

    async def steps(limiter):
        handles = limiter.handles
        done = [await handles.settle(handle, 80), await handles.refund(handle), await handles.release(handle)]
        return [*done, await handles.refund(named), await handles.settle(named, 7)]

    assert asyncio.run(steps(other)) == [True, True, True, True, False]
    assert asyncio.run(steps(one)) == [False] * 5
    assert [one.peek(name, "ann").remaining for name in ("p", "slot", "login")] == [920, 1, 1]
    one.close(), other.close()
    assert (usage(sink), [event.refunded for event in sink.of(Attempt)]) == ({"ann": 80}, [True])


def test_a_handle_that_nobody_ends_frees_its_slot_and_is_a_failed_login(twins, sink, clock):
    one, other = twins({"slot": {"algorithm": "concurrency", "limit": 1}, "login": LOGIN})
    handle = one.handles.export(one.check(Request(user="ann", target="ann")), seconds=100)
    for seconds, failures, slots in ((59, 0, 0), (6, 1, 0), (35, 1, 1)):
        one.handles._ticker.stop()
        clock.advance(seconds)
        one.handles.expire(), one.flush()
        assert [event.refunded for event in sink.of(Attempt)] == [False] * failures
        assert other.peek("slot", "ann").remaining == slots
    for text, cause in ((handle, "has expired"), (handle[:-9], "not a handle"), ("é", "not a handle")):
        with pytest.raises(ValueError, match=cause):
            asyncio.run(other.handles.refund(text))
