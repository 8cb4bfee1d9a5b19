import pytest
from hypothesis import given
from hypothesis import strategies as st

from throttlewatch.advice.recommend import recommend, round_up
from throttlewatch.analytics.queries.demand.keys import DemandCoverage, KeyPeaks
from throttlewatch.analytics.queries.demand.reports import ReportedPolicy

A_WEEK = DemandCoverage(requests=10_000, minutes=5000, span_seconds=7 * 86_400, workers=1, floor=0, sample_bits=0)


def keys_of(peaks):
    return [KeyPeaks(f"key{n}", peak, peak, 1, peak, peak, 3) for n, peak in enumerate(sorted(peaks, reverse=True))]


def advice_for(peaks, coverage=A_WEEK, **terms):
    defaults = {"algorithm": "sliding_window", "limit": 30, "period": 60, "burst": 30, "enforced": True}
    return recommend(ReportedPolicy("shop", "api", key_kind="ip", **(defaults | terms)), coverage, keys_of(peaks))


@given(st.lists(st.integers(1, 10) | st.integers(1, 10_000), min_size=1, max_size=300))
def test_the_limit_is_twice_every_key_that_is_not_named(peaks):
    advice = advice_for(peaks)
    left_out = len(advice.outliers)
    assert advice.recommended >= 2 * sorted(peaks, reverse=True)[left_out]
    assert left_out <= max(1, len(peaks) // 8)
    for limit in (1, 5, advice.recommended):
        assert advice.touched(limit).at_most == sum(peak > limit for peak in peaks)


def test_a_few_keys_far_above_the_rest_are_named_with_the_reason():
    advice = advice_for([900, 300, *[12] * 40])
    assert [(outlier.key, outlier.peak) for outlier in advice.outliers] == [("key0", 900), ("key1", 300)]
    assert advice.outliers[1].reason == "25 times the heaviest ordinary key (12), in 3 minutes of use"
    assert (advice.ordinary_peak, advice.recommended, advice.verdict) == (12, 25, "fits")


def test_a_large_class_of_heavy_customers_is_ordinary():
    advice = advice_for([300] * 10 + [12] * 30)
    assert (advice.outliers, advice.recommended, advice.verdict) == ([], 600, "too_tight")
    assert advice.summary == "Too tight: 10 ordinary keys asked for more than 30, up to 300."


@pytest.mark.parametrize(
    ("peak", "safe", "changes"),
    [
        (10, True, {"mode": "enforce"}),
        (30, True, {"limit": "60/minute", "mode": "enforce"}),
        (31, False, {"limit": "80/minute", "mode": "enforce"}),
    ],
)
def test_a_log_only_policy_is_safe_when_it_touches_no_ordinary_key(peak, safe, changes):
    advice = advice_for([5000, *[peak] * 20], enforced=False)
    assert advice.safe_to_enforce is safe
    assert advice.changes == changes


def test_a_bucket_gets_a_burst_and_if_need_be_a_rate():
    assert advice_for([50] * 9, algorithm="token_bucket", limit=10, period=1).changes == {"burst": 100}
    assert advice_for([50] * 9, algorithm="token_bucket").changes == {"limit": "100/minute", "burst": 100}
    assert advice_for([3] * 9, algorithm="concurrency", limit=1, period=0).changes == {"limit": 6}


def test_too_little_data_gives_no_limit():
    advice = advice_for([5] * 9, DemandCoverage(45, 3, 180, 1, 0, 0), enforced=False)
    assert (advice.recommended, advice.safe_to_enforce, advice.diff) == (None, None, "")
    assert advice.summary == "Too little data: 45 requests in 3 minutes. Advice needs 100 requests and 30 minutes."


def test_limits_are_round_numbers():
    assert [round_up(n) for n in (1, 7, 10, 11, 24, 148, 801)] == [1, 8, 10, 15, 25, 150, 1000]
