import asyncio

import pytest

from tests.support.forks import in_child
from tests.support.limiter import admitted


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "token_bucket"])
def test_peek_foretells_hit_and_reset_empties_one_key(limited, sink, algorithm):
    limiter = limited({"p": {"algorithm": algorithm, "limit": "3/hour"}}, sink=sink)
    assert [limiter.peek("p", "ann").remaining for _ in range(5)] == [3] * 5
    limiter.hit("p", "ann")
    assert (limiter.peek("p", "ann", 2).remaining, limiter.peek("p", "ann", 3).allowed) == (2, False)
    assert [admitted(lambda key=key: limiter.hit("p", key), 4) for key in ("ann", "bob")] == [2, 3]
    foretold, refusal = limiter.peek("p", "ann"), limiter.hit("p", "ann")
    assert foretold.response() == refusal.response()
    assert (foretold.allowed, foretold.policy, foretold.retry_after) == (False, "p", refusal.retry_after)
    limiter.reset("p", "ann")
    assert [admitted(lambda key=key: limiter.hit("p", key), 4) for key in ("ann", "bob")] == [3, 0]
    limiter.close()
    assert (sink.counts()["p", "p"], len(sink.rejections)) == ((18, 9, 0), 9)


def test_an_account_is_unlocked_from_an_event_loop_however_it_is_spelt(limited):
    limiter = limited({"p": {"key": "target", "count": "failures", "limit": "2/15m"}})

    async def scenario():
        seen = [bool(await limiter.ahit("p", "ann")) for _ in range(3)] + [bool(await limiter.apeek("p", "Ann"))]
        await limiter.areset("p", "ANN")
        return seen, (await limiter.apeek("p", "ann")).remaining

    assert asyncio.run(scenario()) == ([True, True, False, False], 2)


def test_peek_takes_no_slot_and_reset_frees_none(limited):
    limiter = limited({"p": {"algorithm": "concurrency", "limit": 1}})
    assert limiter.peek("p", "k")
    with limiter.hit("p", "k") as decision:
        limiter.reset("p", "k")
        assert (decision.allowed, limiter.peek("p", "k").allowed) == (True, False)
    assert limiter.peek("p", "k")


def test_peek_refuses_nobody_under_a_policy_that_is_not_enforced(build):
    limiter = build({"p": {"limit": "1/hour", "mode": "log_only"}})
    limiter.hit("p", "k")
    assert limiter.peek("p", "k")


def test_one_worker_s_reset_holds_for_the_others(build, as_worker):
    limiter = build({"p": {"limit": "2/hour"}})
    admitted(lambda: limiter.hit("p", "k"), 3)
    in_child(lambda: limiter.reset("p", "k"))
    assert admitted(lambda: limiter.hit("p", "k"), 3) == 2
