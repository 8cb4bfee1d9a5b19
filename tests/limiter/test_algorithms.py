"""Each algorithm against a naive model in exact fractions, and the bounds on memory."""

import math
import random
from fractions import Fraction

import pytest
from hypothesis import strategies as st

from tests.support.limiter import admitted, sampled
from throttlewatch.limiter.stores import memory

RATES = ["fixed_window", "sliding_window", "token_bucket"]
gaps_us = st.sampled_from([0, 0, 1, 999_999, 10**6, 3 * 10**6]) | st.integers(0, 2 * 10**6)
steps = st.lists(st.tuples(gaps_us, st.sampled_from("ab"), st.integers(1, 3)), min_size=10, max_size=40)


def room(algorithm, history, now, limit, period):
    """What may be spent at `now`, worked out from zero from every admitted `(time, cost)`."""
    if algorithm == "sliding_window":
        return limit - sum(cost for time, cost in history if now - time < period)
    if algorithm == "fixed_window":
        opened, used = -math.inf, 0
        for time, cost in [*history, (now, 0)]:
            opened, used = (time, cost) if time - opened >= period else (opened, used + cost)
        return limit - used
    tokens, last = Fraction(limit), 0
    for time, cost in [*history, (now, 0)]:
        tokens, last = min(limit, tokens + Fraction((time - last) * limit, period)) - cost, time
    return math.floor(tokens)


@pytest.mark.parametrize("algorithm", RATES)
@sampled(15, 60, limit=st.integers(3, 7), seconds=st.sampled_from([1, 3, 7]), steps=steps)
def test_decisions_match_the_model_and_waits_are_exact(limited, clock, algorithm, limit, seconds, steps):
    histories, period = {"a": [], "b": []}, seconds * 10**6
    with limited({"p": {"algorithm": algorithm, "limit": f"{limit}/{seconds}s"}}) as limiter:
        for gap, key, cost in steps:
            clock.advance(gap / 1e6)
            now, history = clock.microseconds, histories[key]
            available, decision = room(algorithm, history, now, limit, period), limiter.hit("p", key, cost)
            assert decision.allowed == (cost <= available)
            if decision.allowed:
                assert decision.remaining == available - cost
                history.append((now, cost))
            else:
                due = now + round(decision.retry_after * 1e6)
                assert room(algorithm, history, due - 1, limit, period) < cost
                assert room(algorithm, history, due, limit, period) >= cost


@pytest.mark.parametrize("algorithm", RATES)
@sampled(15, 60, limit=st.sampled_from([3, 7, 1001, 3000]), steps=steps, as_in_header=st.booleans())
def test_a_retry_that_respects_the_wait_succeeds(limited, clock, algorithm, limit, steps, as_in_header):
    policies = {"p": {"algorithm": algorithm, "limit": f"{limit}/7s"}}
    with limited(policies) as limiter:
        for gap, key, thirds in steps:
            clock.advance(gap / 1e7)
            decision = limiter.hit("p", key, limit * thirds // 3)
            if not decision:
                clock.advance(int(decision.response().headers["retry-after"]) if as_in_header else decision.retry_after)
                assert limiter.hit("p", key, limit * thirds // 3)


@sampled(15, 60, steps=steps)
def test_a_large_sliding_window_is_within_its_stated_bounds(limited, clock, steps):
    history = []
    with limited({"p": {"limit": "1500/3s"}}) as limiter:
        for gap, _, size in steps:
            clock.advance(gap / 3e6)
            now, cost = clock.microseconds, size * 200
            if limiter.hit("p", "k", cost):
                assert room("sliding_window", history, now, 1500, 3_000_000) >= cost
                history.append((now, cost))
            else:
                assert room("sliding_window", history, now, 1500, 3_030_000) < cost


@sampled(15, 60, actions=st.lists(st.none() | st.integers(0, 20), max_size=40))
def test_concurrency_matches_a_count_of_unreleased_decisions(limited, actions):
    decisions, in_flight = [], set()
    with limited({"p": {"algorithm": "concurrency", "limit": 3}}) as limiter:
        for action in actions:
            if action is None:
                decisions.append(limiter.hit("p", "k"))
                assert decisions[-1].allowed == (len(in_flight) < 3)
                in_flight |= {len(decisions) - 1} if decisions[-1] else set()
            elif decisions:
                decisions[action % len(decisions)].release()
                in_flight.discard(action % len(decisions))


def states(limiter):
    return limiter.engine.store.open(limiter.engine.policies.by_name["p"].rate).states


def test_a_large_sliding_window_keeps_about_a_hundred_entries(build, clock):
    limiter = build({"p": {"limit": "100000/100s"}})
    for _ in range(20_000):
        clock.advance(0.01)
        limiter.hit("p", "k")
    assert len(states(limiter)["k"]) <= 1 + 2 * 102


@pytest.mark.parametrize("algorithm", RATES)
@pytest.mark.parametrize("limit", [1, 5])
def test_a_flood_of_keys_is_capped_and_frees_nobody(build, clock, algorithm, limit):
    limiter = build({"p": {"algorithm": algorithm, "limit": f"{limit}/day"}}, max_keys=2000)
    for number in range(300):
        admitted(lambda number=number: limiter.hit("p", f"refused-{number}"), limit + 1)
    limiter.hit("p", "nearly", max(1, limit - 1))
    for number in range(10_000):
        clock.advance(0.001)
        assert limiter.hit("p", f"once-{number}")
    assert len(states(limiter)) <= 2000
    assert not any(limiter.hit("p", f"refused-{number}") for number in range(300))
    assert limit == 1 or limiter.hit("p", "nearly").remaining == 0


@pytest.mark.long
def test_a_million_keys_stay_under_the_default_cap(build):
    limiter = build({"p": {"algorithm": "token_bucket", "limit": "2/day"}})
    admitted(lambda: limiter.hit("p", "guesser"), 3)
    for number in range(1_000_000):
        limiter.hit("p", str(number))
    assert len(states(limiter)) <= 250_000
    assert not limiter.hit("p", "guesser")


def test_spent_keys_go_long_before_the_cap(build, clock):
    limiter = build({"p": {"limit": "5/second"}})
    for number in range(70_000):
        clock.advance(0.01)
        limiter.hit("p", str(number))
    assert len(states(limiter)) < 40_000


@pytest.mark.parametrize("algorithm", RATES)
def test_a_clock_that_is_set_back_locks_nobody_out_for_the_difference(build, clock, algorithm):
    limiter = build({"p": {"algorithm": algorithm, "limit": "2/minute"}})
    admitted(lambda: limiter.hit("p", "k"), 2)
    clock.advance(-3600)
    wait = limiter.hit("p", "k").retry_after
    assert 0 < wait <= 60
    clock.advance(wait)
    assert limiter.hit("p", "k")


def test_packed_buckets_give_the_answers_of_unpacked_ones(build, clock, monkeypatch):
    def play(most_unpacked):
        monkeypatch.setattr(memory, "_MOST_UNPACKED", most_unpacked)
        policy = {"algorithm": "token_bucket", "limit": "7/minute", "plans": {"pro": "13/minute"}, "unit": "tokens"}
        chance, limiter, answers = random.Random(1), build({"p": policy}, store="memory"), []
        for _ in range(2000):
            clock.advance(chance.choice([0, 0.25, 1]))
            key, plan = chance.randrange(20), chance.choice([None, "pro"])
            decision = limiter.hit("p", key, chance.choice([1, 1, 2]), plan)
            if chance.random() < 0.05:
                decision.settle(chance.choice([0, 20]))
            elif chance.random() < 0.05:
                limiter.reset("p", key)
            answers.append(repr(decision))
            kinds.update(map(type, states(limiter).values()))
        return answers

    kinds = set()
    assert play(100) == play(2)
    assert kinds == {list, int}
