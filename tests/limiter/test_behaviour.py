"""What a limiter does, on either store."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.limiter import ANN, BOB, admitted
from throttlewatch.limiter import LimiterConfig, Request, UnknownPolicy

RATES = ["fixed_window", "sliding_window", "token_bucket"]
ann = Request(ip=ANN)


def test_a_fixed_window_opens_at_the_first_request_and_lasts_one_period(limited, clock):
    limiter = limited({"p": {"algorithm": "fixed_window", "limit": "2/20s"}})
    clock.advance(7)
    assert limiter.hit("p", "k").remaining == 1
    clock.advance(19.2)
    assert limiter.hit("p", "k").remaining == 0
    refused = limiter.hit("p", "k")
    assert (refused.allowed, refused.policy, refused.status, refused.retry_after) == (False, "p", 429, 0.8)
    assert refused.response().headers["retry-after"] == "1"
    clock.advance(0.799999)
    assert not limiter.hit("p", "k")
    clock.advance(0.000001)
    assert admitted(lambda: limiter.hit("p", "k"), 3) == 2


def test_a_sliding_window_frees_each_request_when_it_is_one_period_old(limited, clock):
    limiter = limited({"p": {"algorithm": "sliding_window", "limit": "3/minute"}})
    for _ in range(3):
        assert limiter.hit("p", "k")
        clock.advance(10)
    assert limiter.hit("p", "k").retry_after == 30
    assert limiter.hit("p", "k", cost=2).retry_after == 40
    clock.advance(30)
    assert admitted(lambda: limiter.hit("p", "k"), 3) == 1


def test_a_large_sliding_window_never_admits_early_and_is_at_most_a_hundredth_late(limited, clock):
    limiter = limited({"p": {"algorithm": "sliding_window", "limit": "2000/100s"}})
    clock.advance(0.25)
    assert limiter.hit("p", "k", cost=2000)
    wait = limiter.hit("p", "k").retry_after
    assert 100 <= wait <= 101
    clock.advance(wait)
    assert limiter.hit("p", "k", cost=2000)


def test_a_token_bucket_starts_full_and_refills_continuously(limited, clock):
    limiter = limited({"p": {"algorithm": "token_bucket", "limit": "3/second", "burst": 5}})
    assert admitted(lambda: limiter.hit("p", "k"), 9) == 5
    assert limiter.hit("p", "k").retry_after == 0.333334
    clock.advance(1)
    assert admitted(lambda: limiter.hit("p", "k"), 9) == 3
    clock.advance(3600)
    assert admitted(lambda: limiter.hit("p", "k"), 9) == 5


def test_a_costly_request_s_wait_grows_when_a_cheap_one_gets_in(limited):
    limiter = limited({"p": {"algorithm": "token_bucket", "limit": "3/3s"}})
    assert limiter.hit("p", "k", cost=2)
    assert limiter.hit("p", "k", cost=2).retry_after == 1
    assert limiter.hit("p", "k")
    assert limiter.hit("p", "k", cost=2).retry_after == 2


def test_concurrency_slots_come_back_once(limited):
    limiter = limited({"p": {"algorithm": "concurrency", "limit": 2}})
    first, second, third = (limiter.check(ann) for _ in range(3))
    assert (first.allowed, second.allowed, third.allowed, third.retry_after) == (True, True, False, 1)
    for decision in (first, first, third):
        decision.release()
    with limiter.check(ann) as fourth:
        assert fourth
        assert not limiter.check(ann)
    assert admitted(lambda: limiter.check(ann), 2) == 1


@pytest.mark.parametrize("algorithm", RATES)
def test_a_request_is_charged_to_every_policy_or_to_none(limited, algorithm):
    limiter = limited(
        {
            "outer": {"algorithm": algorithm, "limit": "10/minute"},
            "inner": {"algorithm": algorithm, "limit": "3/minute", "match": {"path": "/inner"}},
        }
    )
    assert admitted(lambda: limiter.check(Request(path="/inner", ip=ANN)), 5) == 3
    assert admitted(lambda: limiter.check(ann), 10) == 7


def test_a_refused_request_opens_no_window_and_takes_no_slot(limited, clock):
    limiter = limited(
        {
            "window": {"algorithm": "fixed_window", "limit": "1/minute"},
            "slots": {"algorithm": "concurrency", "limit": 1},
            "all": {"algorithm": "fixed_window", "limit": "1/30s", "key": "global"},
        }
    )
    assert limiter.check(Request(ip=BOB))
    assert limiter.check(ann).policy == "all"
    clock.advance(30)
    assert limiter.check(ann)
    assert limiter.check(ann).retry_after == 60


def test_the_policy_with_the_longest_wait_is_named(limited):
    limiter = limited({"short": {"limit": "1/second"}, "long": {"limit": "1/hour", "status": 503}})
    limiter.check(ann)
    refused = limiter.check(ann)
    assert (refused.policy, refused.status, refused.retry_after) == ("long", 503, 3600)
    assert b'"violated-policies":["short","long"]' in refused.response().body


def test_log_only_affects_no_request_and_no_other_policy(limited):
    limiter = limited({"trial": {"limit": "1/minute", "mode": "log_only"}, "real": {"limit": "3/minute"}})
    assert [limiter.check(ann).remaining for _ in range(3)] == [2, 1, 0]
    assert limiter.check(ann).policy == "real"
    assert admitted(lambda: limiter.hit("trial", "k"), 3) == 3


def test_a_policy_s_own_mode_wins(limited):
    limiter = limited({"idle": {"limit": "1/minute"}, "on": {"limit": "2/minute", "mode": "enforce"}}, mode="off")
    assert admitted(lambda: limiter.check(ann), 5) == 2
    assert admitted(lambda: limiter.hit("idle", "k"), 5) == 5


@pytest.mark.parametrize("algorithm", RATES)
def test_costs(limited, algorithm):
    limiter = limited({"p": {"algorithm": algorithm, "limit": "10/minute", "costs": {"/a": 2, "/a/{x}/b": 3}}})
    requests = [Request(path="/a/1", ip=ANN), Request(path="/a/1/b", ip=ANN, cost=2), ann]
    assert [limiter.check(request).remaining for request in requests] == [8, 2, 1]
    assert not limiter.hit("p", ANN, cost=2)
    assert not limiter.hit("p", "fresh", cost=11)
    assert limiter.hit("p", "fresh", cost=10)


@pytest.mark.parametrize("algorithm", RATES)
def test_only_failures_count_and_they_are_reserved_first(limited, clock, algorithm):
    limiter = limited({"p": {"algorithm": algorithm, "limit": "5/day", "key": "target", "count": "failures"}})
    for _ in range(20):
        success = limiter.hit("p", "ann")
        assert success
        clock.advance(1)
        success.refund()
        success.refund()
    with ThreadPoolExecutor(50) as pool:
        attempts = [attempt for attempt in pool.map(limiter.hit, ["p"] * 50, ["Ann", " ann"] * 25) if attempt]
    assert len(attempts) == 5
    attempts[0].refund()
    assert admitted(lambda: limiter.check(Request(target="ANN")), 5) == 1


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window"])
def test_a_late_refund_does_not_pay_for_a_newer_failure(limited, clock, algorithm):
    limiter = limited({"p": {"algorithm": algorithm, "limit": "1/minute", "count": "failures"}})
    slow = limiter.hit("p", "k")
    clock.advance(60)
    assert limiter.hit("p", "k")
    slow.refund()
    assert not limiter.hit("p", "k")


@pytest.mark.parametrize("algorithm", [*RATES, "concurrency"])
def test_eight_threads_admit_exactly_the_limit(limited, algorithm):
    limiter = limited({"p": {"algorithm": algorithm, "limit": 500 if algorithm == "concurrency" else "500/day"}})
    calls = [lambda: limiter.hit("p", ANN), lambda: limiter.check(ann)] * 4
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(admitted, calls, [150] * 8)) == 500


def test_tasks_admit_exactly_the_limit(limited):
    limiter = limited({"p": {"limit": "100/day"}})

    async def burst():
        calls = [call for _ in range(200) for call in (limiter.acheck(ann), limiter.ahit("p", ANN))]
        return sum(map(bool, await asyncio.gather(*calls)))

    assert asyncio.run(burst()) == 100


@pytest.mark.parametrize("algorithm", RATES)
@pytest.mark.parametrize(("limit", "left"), [("6/minute", 2), ("3/300s", 0), ("2000/minute", 1996)])
def test_a_changed_limit_keeps_what_was_used(limited, algorithm, limit, left):
    limiter = limited({"p": {"algorithm": algorithm, "limit": "10/minute"}})
    limiter.hit("p", "k", cost=4)
    changed = {"service": limiter.config.service, "policies": {"p": {"algorithm": algorithm, "limit": limit}}}
    limiter.engine.apply(LimiterConfig.model_validate(changed))
    assert not limiter.hit("p", "k", cost=left + 1)
    assert left == 0 or limiter.hit("p", "k", cost=left)


def test_a_named_network_has_its_own_limit(limited):
    limiter = limited(
        {"p": {"algorithm": "token_bucket", "limit": "2/minute", "burst": 4, "networks": {"office": "6/minute"}}},
        networks={"office": ["198.51.100.0/24", "2001:db8:1::/48"]},
    )
    addresses = [ANN, "198.51.100.9", "2001:db8:1::9"]
    assert [admitted(lambda ip=ip: limiter.check(Request(ip=ip)), 20) for ip in addresses] == [4, 12, 12]


def test_odd_keys_have_budgets_of_their_own(limited):
    limiter = limited({"p": {"limit": "1/minute"}})
    keys = ["", "\0", "é", "\ud800", "x" * 100_000, "x" * 100_001, "a|b"]
    assert [admitted(lambda key=key: limiter.hit("p", key), 2) for key in keys] == [1] * len(keys)


def test_mistakes_in_a_call_are_named(build):
    limiter = build({"token": {"limit": "1/minute"}})
    with pytest.raises(UnknownPolicy, match="no policy is named 'tokn'; there are: token"):
        limiter.hit("tokn", "k")
    with pytest.raises(ValueError, match="a cost is a whole number"):
        limiter.hit("token", "k", cost=-1)
    with pytest.raises(ValueError, match="a cost is a whole number"):
        limiter.check(Request(cost=0))
