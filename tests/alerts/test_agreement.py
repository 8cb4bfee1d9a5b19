"""Live evaluation, a backtest and a naive model raise the same alerts."""

import random
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.alerting import at
from tests.support.events import rejection, snapshot

TICK = 10  # Seconds. Every event and every length is a multiple, so the model can try each moment.
MINUTE_TICKS = 60 // TICK
BUSY, END = 20 * MINUTE_TICKS, 40 * MINUTE_TICKS
RULES = """
rules:
  sustained-429-rate: {{window: 3m, resolve_after: {ratio_delay}m, min_requests: 3}}
  client-throttles: {{above: 4, window: 2m, resolve_after: {delay}s}}
  address-throttles: {{above: 3, window: 3m, resolve_after: {delay}s}}
  credential-stuffing: {{above: 2, window: 90s, resolve_after: {delay}s}}
  account-attack: {{enabled: false}}
  log-only-would-breach: {{enabled: false}}
"""


def episodes(fires, holds, delay):
    """`(fired, resolved)` in ticks, by a state machine that looks at every tick."""
    found, fired, quiet_since = [], None, None
    for tick in range(END + 1):
        if fired is not None and quiet_since is not None and tick - quiet_since >= delay:
            found.append((fired, tick))
            fired = None
        if fired is None:
            fired, quiet_since = (tick if fires(tick) else None), None
        if fired is not None:
            quiet_since = None if holds(tick) else tick if quiet_since is None else quiet_since
            if quiet_since is not None and not delay:
                found.append((fired, tick))
                fired = None
    return found


def model(refusals, minutes, delay, ratio_delay):
    alerts = defaultdict(list)

    def count_rule(rule, field, window, above, measure):
        for name in {row[field] for row in refusals}:
            own = [row for row in refusals if row[field] == name]

            def breached(now, own=own):
                return measure([row for row in own if now - window < row["tick"] <= now], now) > above

            alerts[rule, name] = episodes(breached, breached, delay)

    def uncovered(rows, now):
        covers = ((row, alerts.get(("client-throttles", row["client"]), ())) for row in rows)
        return sum(not any(fired <= now and end > row["tick"] for fired, end in own) for row, own in covers)

    count_rule("client-throttles", "client", 2 * MINUTE_TICKS, 4, lambda rows, _: len(rows))
    count_rule("address-throttles", "ip", 3 * MINUTE_TICKS, 3, uncovered)
    count_rule("credential-stuffing", "ip", 9, 2, lambda rows, _: len({row["target"] for row in rows} - {""}))
    for policy in {row["policy"] for row in minutes}:

        def bad(minute, policy=policy):
            rows = [row for row in minutes if row["policy"] == policy and row["tick"] // MINUTE_TICKS == minute]
            requests = sum(row["requests"] for row in rows)
            return requests >= 3 and sum(row["rejected"] for row in rows) / requests > 0.25

        alerts["sustained-429-rate", policy] = episodes(
            lambda now, bad=bad: now % MINUTE_TICKS == 0 and all(bad(now // MINUTE_TICKS - ago) for ago in (1, 2, 3)),
            lambda now, bad=bad: bad(now // MINUTE_TICKS),
            ratio_delay * MINUTE_TICKS,
        )
    return sorted((*key, at(0, fired * TICK), at(0, end * TICK)) for key, own in alerts.items() for fired, end in own)


def traffic(dice, groups):
    refusals, minutes = [], []
    for group in range(groups):
        for _ in range(dice.randint(1, 6)):
            start, length, clients = dice.randrange(BUSY), dice.randint(1, 30), dice.choice([1, 2, 8])
            refusals += [
                {
                    "tick": min(start + dice.randrange(length), BUSY - 1),
                    "client": f"client-{group}-{dice.randrange(clients)}",
                    "ip": f"192.0.2.{2 * group + (dice.random() < 0.2)}",
                    "target": dice.choice(["", "a", "b", "c", "d"]),
                }
                for _ in range(dice.randint(1, 14))
            ]
        for tick in dice.sample(range(BUSY), 40):
            minutes.append({"tick": tick, "policy": f"policy-{group}", "requests": dice.choice([2, 4, 4])})
            minutes[-1]["rejected"] = dice.choice([0, 1, 1, 2, 2])
    return refusals, minutes


def as_events(refusals, minutes):
    rows = [(rejection, row) for row in refusals] + [(snapshot, row) for row in minutes]
    return [make(ts=at(0, row["tick"] * TICK), **{k: v for k, v in row.items() if k != "tick"}) for make, row in rows]


def listed(alerts):
    def name(alert):
        return alert.labels.get("policy") or next(iter(alert.labels.values()))

    return sorted((alert.rule, name(alert), alert.fired_at, alert.resolved_at) for alert in alerts)


def start_from_zero(watch, **lengths):
    watch.service.stop()
    for table in ("rejections", "snapshots", "heartbeats"):
        watch.store.command(f"TRUNCATE TABLE {table}")
    for file in watch.store.data.glob("alerts.sqlite*"):
        file.unlink()
    watch.start(RULES.format(**lengths))


@pytest.mark.long
def test_live_backtest_and_model_agree(watch):
    check_agreement(watch, seed=1, delay=6, ratio_delay=2, looks=[47, 98], groups=8)


@pytest.mark.long
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(),
    delay=st.sampled_from([0, 1, 6, 18]),
    ratio_delay=st.integers(1, 4),
    looks=st.lists(st.integers(1, BUSY + 5 * MINUTE_TICKS), min_size=2, max_size=7, unique=True).map(sorted),
)
def test_they_agree_whatever_the_traffic_and_the_times_of_evaluation(watch, seed, delay, ratio_delay, looks):
    check_agreement(watch, seed, delay, ratio_delay, looks)


def check_agreement(watch, seed, delay, ratio_delay, looks, groups=25):
    dice = random.Random(seed)
    refusals, minutes = traffic(dice, groups)
    expected = model(refusals, minutes, delay, ratio_delay)
    assert len({rule for rule, *_ in expected}) == 4
    start_from_zero(watch, delay=delay * TICK, ratio_delay=ratio_delay)
    events, sent = as_events(refusals, minutes), 0
    for tick in [*looks, END]:
        watch.write([event for event in events if at(0, sent * TICK) <= event.ts < at(0, tick * TICK)])
        watch.beat(0, tick * TICK)
        if dice.random() < 0.3:
            watch.start()
        watch.run(0, tick * TICK - 0.001 if tick < END else END * TICK + 5)
        sent = tick
    assert listed(watch.alert_api.alerts(at(0), at(100))) == expected
    assert listed(watch.alert_api.backtest()) == expected
    middle = at(0, looks[len(looks) // 2] * TICK)
    assert listed(watch.alert_api.backtest(middle)) == [alert for alert in expected if alert[3] > middle]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(2))
def test_refusals_in_any_order_end_in_the_same_periods(watch, seed):
    """An alert that has been announced is not taken back, so two that late data joins stay two."""
    dice = random.Random(seed)
    refusals, _ = traffic(dice, groups=25)
    start_from_zero(watch, delay=30, ratio_delay=1)
    events = as_events(refusals, [])
    dice.shuffle(events)
    for part in range(4):
        watch.write(events[part::4])
        watch.run(40 + part, beat=True)

    def covered(alerts):
        monotone = (alert for alert in alerts if alert[0] in ("client-throttles", "credential-stuffing"))
        moments = [at(0, tick * TICK) for tick in range(END)]
        return {(rule, name, time) for rule, name, fired, end in monotone for time in moments if fired <= time < end}

    assert covered(listed(watch.alert_api.alerts(at(0), at(100)))) == covered(model(refusals, [], 3, 1))
