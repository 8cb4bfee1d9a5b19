"""Workers that follow one another are one worker. Those that run together are added up."""

from types import SimpleNamespace

import pytest

from tests.support.events import NOON
from tests.support.variants import long
from throttlewatch.advice.report import advise
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.limiter import LimiterConfig
from throttlewatch.replay.simulation import simulate

DAY = 86_400
POLICIES = {
    "sliding": {"algorithm": "sliding_window", "limit": "100/minute"},
    "fixed": {"algorithm": "fixed_window", "limit": "100/minute"},
    "bucket": {"algorithm": "token_bucket", "limit": "1/minute", "burst": 9000},
    "hourly": {"algorithm": "sliding_window", "limit": "9000/hour"},
    "hourly-fixed": {"algorithm": "fixed_window", "limit": "9000/hour"},
}


def steady(start, end, offset=0, every=6):
    return range(start + offset, end, every)


def advice_for(store, workers, names=POLICIES):
    """Each worker is the seconds of its requests, which are all one caller's."""
    policies = {name: {"key": "ip", **POLICIES[name]} for name in names}
    config, events = LimiterConfig.model_validate({"service": "shop", "policies": policies}), []
    for number, seconds in enumerate(workers):
        entries = [Entry(NOON.timestamp() + second, "GET", "/", "192.0.2.1", "", 200) for second in seconds]
        simulate([entries], config, SimpleNamespace(send=events.extend, close=lambda: None), f"worker{number}")
    EventWriter(store).write_events(events, "replay")
    return {advice.terms.policy: advice for advice in advise(store).policies}


@pytest.mark.parametrize(
    "workers",
    [
        [[*steady(0, 4530), *steady(4530, 4590, 0, 12)], [*steady(4530, 4590, 6, 12), *steady(4590, 9000)]],
        *long([steady(0, 4500), steady(4500, 9000)], [steady(0, 4530), steady(4530, 9000)]),
        *long([steady(start, start + 750) for start in range(0, 9000, 750)]),
    ],
    ids=["overlapping for a minute", "once, on the minute", "once, within a minute", "again and again"],
)
def test_a_restart_changes_no_peak(store, workers):
    advice = advice_for(store, workers)
    peaks = {name: each.ordinary_peak for name, each in advice.items()}
    assert peaks == {"sliding": 10, "fixed": 10, "bucket": 1350, "hourly": 600, "hourly-fixed": 600}
    assert (advice["sliding"].recommended, advice["sliding"].coverage.workers) == (20, 1)


def test_a_process_that_restarts_daily_is_one_worker(store):
    advice = advice_for(store, [steady(day * DAY, day * DAY + 1800) for day in range(5)], ["sliding"])["sliding"]
    assert (advice.recommended, advice.coverage.workers) == (20, 1)


@pytest.mark.long
@pytest.mark.parametrize("restarts", [[4530], *long([])])
def test_workers_that_run_together_are_added_up(store, restarts):
    lives = list(zip([0, *restarts], [*restarts, 9000], strict=True))
    workers = [steady(start, end, offset) for start, end in lives for offset in (0, 2, 4)]
    advice = advice_for(store, workers, ["sliding", "fixed", "hourly"])
    assert (advice["sliding"].ordinary_peak, advice["sliding"].coverage.workers) == (30, 3)
    assert (advice["fixed"].ordinary_peak, advice["hourly"].ordinary_peak) == (30, 1800)


def test_a_burst_that_a_restart_cuts_in_two_is_seen_whole(store):
    advice = advice_for(store, [[*steady(0, 4500), *[4510] * 40], [*[4520] * 40, *steady(4560, 9000)]], ["sliding"])
    assert advice["sliding"].ordinary_peak == 80
