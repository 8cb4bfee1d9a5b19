"""Calendar-month quotas, in every store."""

from datetime import UTC, datetime

import pytest
from hypothesis import strategies as st

from tests.support.limiter import admitted, call, echo, sampled
from throttlewatch.events import Demand
from throttlewatch.limiter import ConfigError, Limiter, RateLimitMiddleware


def move_to(clock, *date):
    clock.advance(datetime(*date, tzinfo=UTC).timestamp() - clock())


@sampled(15, 40, year=st.sampled_from([2027, 2028, 2100]), month=st.integers(1, 12), day=st.sampled_from([1, 15, 28]))
def test_a_quota_lasts_until_the_month_s_last_microsecond(limited, clock, year, month, day):
    next_month = datetime(year + month // 12, month % 12 + 1, 1, tzinfo=UTC).timestamp()
    move_to(clock, year, month, day)
    with limited({"p": {"limit": "3/month"}}) as limiter:
        assert admitted(lambda: limiter.hit("p", "k"), 5) == 3
        assert limiter.hit("p", "k").retry_after == next_month - clock()
        clock.advance(next_month - clock() - 1e-6)
        assert not limiter.hit("p", "k")
        assert limiter.hit("p", "late", 3)
        clock.advance(1e-6)
        assert [admitted(lambda key=key: limiter.hit("p", key), 5) for key in ("k", "late")] == [3, 3]


def test_a_refund_does_not_reach_into_the_next_month(limited, clock):
    limiter = limited({"p": {"limit": "3/month", "count": "failures"}})
    move_to(clock, 2027, 1, 31, 23, 59, 59)
    limiter.hit("p", "k").refund()
    old = limiter.hit("p", "k")
    assert old.remaining == 2
    clock.advance(2)
    limiter.hit("p", "k")
    old.refund()
    assert limiter.hit("p", "k").remaining == 1


def test_the_headers_give_this_month_s_length_and_the_time_to_its_end(limited, clock):
    app = RateLimitMiddleware(echo, limited({"plan": {"limit": "1/month"}}))
    for month, days in ((2, 29), (3, 31)):
        move_to(clock, 2028, month, days)
        for status in (200, 429):
            reply = call(app)
            assert (reply.status, reply.headers["ratelimit-policy"]) == (status, f'"plan";q=1;w={days * 86_400}')
            assert (reply.headers["ratelimit"], reply.headers["x-ratelimit-reset"]) == ('"plan";r=0;t=86400', "86400")
        assert reply.headers["retry-after"] == "86400"


def test_demand_adds_up_within_a_calendar_month(build, sink, clock):
    with build({"p": {"limit": "3/month"}}, sink) as limiter:
        for date in ((1, 20), (1, 31), (2, 1), (2, 28), (3, 1)):
            move_to(clock, 2027, *date)
            admitted(lambda: limiter.hit("p", "k"), 4)
    assert [report.peaks for report in sink.of(Demand)] == [[4], [8], [4], [8], [4]]


@pytest.mark.parametrize("limit", ["1000/month", "1,000 per Month", "1000/1 month", "1000/1mo", "1000/MONTH"])
def test_spellings_of_a_month(limit):
    policy = Limiter({"policies": {"p": {"limit": limit}}}).config.policies["p"]
    assert (str(policy.limit), policy.algorithm) == ("1000/month", "fixed_window")


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        ({"limit": "1000/1M"}, "a minute or a month"),
        ({"limit": "1000/M"}, "a minute or a month"),
        ({"limit": "1000 per 3 M"}, "a minute or a month"),
        ({"limit": "1000/3 months"}, "one calendar month"),
        ({"limit": "1000/month", "algorithm": "sliding_window"}, "needs `algorithm: fixed_window`"),
        ({"limit": "1000/day", "networks": {"office": "9/month"}}, "needs `algorithm: fixed_window`"),
    ],
)
def test_what_is_no_calendar_month_is_refused_with_the_cause(policy, cause):
    with pytest.raises(ConfigError, match=cause):
        Limiter({"networks": {"office": ["10.0.0.0/8"]}, "policies": {"p": policy}})


def test_a_clock_that_steps_across_the_start_of_a_month_renews_no_quota(limited, clock):
    limiter, passed = limited({"p": {"limit": "3/month"}}), []
    for date in [(1, 31, 23, 59, 59), (2, 1)] * 3:
        move_to(clock, 2027, *date)
        passed.append(admitted(lambda: limiter.hit("p", "k"), 2))
    assert passed == [2, 2, 1, 1, 0, 0]
