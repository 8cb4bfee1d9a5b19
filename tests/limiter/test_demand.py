import itertools
from collections import Counter
from zlib import crc32

import pytest
from hypothesis import given
from hypothesis import strategies as st

from throttlewatch.events import MAX_LINE_BYTES, decoder, encode_lines
from throttlewatch.limiter.reporting import demand
from throttlewatch.limiter.reporting.demand import DemandMeter


def meter(algorithm, limit=10, period=60):
    terms = {"algorithm": algorithm, "limit": limit, "period": period, "burst": limit}
    return DemandMeter("shop", "login", **terms, key_kind="ip", enforced=True)


def reports(meter):
    return meter.collect(0, "source", itertools.count(), final=True)


def needed_limit(algorithm, times, limit, period):
    """The smallest limit (for a bucket, burst) that admits requests at all these times, found by brute force."""
    if algorithm == "sliding_window":
        return max(sum(start <= time < start + period for time in times) for start in times)
    if algorithm == "token_bucket":
        spans = itertools.combinations_with_replacement(range(len(times)), 2)
        return max(last - first + 1 - (times[last] - times[first]) * limit // period for first, last in spans)
    windows, opened = Counter(), times[0]
    for time in times:
        opened = time if time - opened >= period else opened
        windows[opened] += 1
    return max(windows.values())


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "token_bucket"])
@given(st.lists(st.tuples(st.integers(0, 200), st.sampled_from("ab")), min_size=1), st.integers(1, 60))
def test_a_peak_is_the_smallest_limit_that_admits_everything(algorithm, requests, period):
    measured = meter(algorithm, 3, period)
    for second, group in itertools.groupby(sorted(requests), key=lambda request: request[0]):
        measured.add(second, Counter(key for _, key in group))
    events = reports(measured)
    assert sum(event.requests for event in events) == len(requests)
    for key in {key for _, key in requests}:
        peak = max(event.peaks[event.keys.index(key)] for event in events if key in event.keys)
        assert peak == needed_limit(algorithm, sorted(time for time, name in requests if name == key), 3, period)


def test_concurrency_is_the_most_at_once():
    measured = meter("concurrency", 2, 0)
    for second, at_once in enumerate([1, 4, 2]):
        measured.add(second, {"ann": at_once})
    assert reports(measured)[0].peaks == [4]


def test_an_interval_is_reported_once_it_has_ended():
    measured = meter("fixed_window")
    measured.add(61, {"ann": 1})
    collected = [measured.collect(now, "s", itertools.count(), final=False) for now in (119, 120, 121)]
    assert [[event.ts.timestamp() for event in events] for events in collected] == [[], [60], []]


def test_many_keys_give_the_heaviest_and_a_sample_that_other_sources_share():
    measured = meter("fixed_window")
    measured.add(0, {f"key{n}": n for n in range(1, 5001)})
    [event] = reports(measured)
    sample = {key for n in range(1, 5001) if not crc32((key := f"key{n}").encode()) % 2**event.sample_bits}
    assert set(event.keys) == sample | {f"key{n}" for n in range(4751, 5001)}
    assert event.cutoff == 4750


@pytest.mark.parametrize("algorithm", ["fixed_window", "sliding_window", "token_bucket"])
def test_a_flood_of_keys_is_bounded_and_leaves_the_heavy_key_exact(algorithm, monkeypatch):
    monkeypatch.setattr(demand, "MAX_KEYS", 2000)
    measured = meter(algorithm, 60, 60)
    for second in range(50):
        measured.add(second, {"heavy": 5, **{f"{second}/{n}": 1 for n in range(1000)}})
        assert len(measured._keys) <= 2000
    [event] = reports(measured)
    assert (event.keys[0], event.asked[0], event.requests) == ("heavy", 250, 50_250)
    assert event.peaks[0] == (201 if algorithm == "token_bucket" else 250)


def test_hostile_keys_still_fit_an_event_line():
    measured = meter("fixed_window")
    measured.add(0, {"\0" * 79 + chr(0xD800 + n): 1 for n in range(250)} | {"\1" * n: 1 for n in range(80, 330)})
    line = encode_lines(reports(measured))
    assert len(line) < MAX_LINE_BYTES
    assert len(set(decoder.decode(line).keys)) == 500
