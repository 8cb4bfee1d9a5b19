"""Cron expressions in time zones, and the settings around them."""

import random
from datetime import datetime

import pytest

from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.reports.settings import ScheduledReport
from throttlewatch.server.settings import load_settings
from throttlewatch.times import HOUR_MS, MINUTE_MS, to_milliseconds, to_time


def schedule(at, zone="UTC"):
    return ScheduledReport(builtin="weekly", at=at, timezone=zone, to="mail").schedule


def moment(text):
    return to_milliseconds(datetime.fromisoformat(text))


@pytest.mark.parametrize(
    ("at", "zone", "after", "expected"),
    [
        ("0 9 * * mon", "europe/paris", "03-20", "03-22T08:00 03-29T07:00"),
        ("0 9 * * 1", "UTC", "03-20", "03-22T09:00"),
        ("0 9 * * 0", "UTC", "03-20", "03-21T09:00 03-28T09:00"),
        ("0 9 * * 7", "UTC", "03-20", "03-21T09:00 03-28T09:00"),
        ("0 9 * * Sat-Sun", "UTC", "03-20", "03-20T09:00 03-21T09:00 03-27T09:00"),
        ("0 9 1 * fri", "UTC", "03-20", "03-26T09:00 04-01T09:00 04-02T09:00"),
        ("@monthly", "Tokyo", "03-20", "03-31T15:00"),
        ("30 2 * * *", "Europe/Paris", "03-27", "03-27T01:30 03-28T01:00 03-29T00:30"),
        ("30 2 * * *", "Europe/Paris", "10-30", "10-30T00:30 10-31T00:30 11-01T01:30"),
        ("30 * * * *", "Europe/Paris", "10-31", "10-31T00:30 10-31T01:30 10-31T02:30"),
    ],
)
def test_runs_fall_when_cron_s_do(at, zone, after, expected):
    time = moment(f"2027-{after}T00:00Z")
    runs = [f"{to_time(time := schedule(at, zone).following(time)):%m-%dT%R}" for _ in expected.split()]
    assert runs == expected.split()


@pytest.mark.parametrize("at", ["30 2 * * *", "0 0 * * *", "15,45 1-3 * * *", "*/20 * * * *", "0 */2 * * *"])
@pytest.mark.parametrize(
    ("zone", "change"),
    [
        ("Europe/Paris", "2027-03-28T01:00Z"),
        ("Europe/Paris", "2027-10-31T01:00Z"),
        ("America/Santiago", "2027-09-05T04:00Z"),
        ("America/Santiago", "2027-04-04T03:00Z"),
    ],
)
def test_around_a_change_of_offset_the_latest_run_is_the_last_that_was_announced(at, zone, change):
    cron, runs, chance = schedule(at, zone), [moment(change) - 50 * HOUR_MS], random.Random(0)
    while runs[-1] < moment(change) + 4 * HOUR_MS:
        runs.append(cron.following(runs[-1]))
    for _ in range(30):
        time = moment(change) + chance.randrange(-12, 12) * 15 * MINUTE_MS + chance.choice([-1, 0, 1, 999])
        assert cron.latest(time) == max(run for run in runs if run <= time), to_time(time)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("at: 9:00, builtin: weekly, to: mail", r"yaml:3: reports.r.at: expected five fields"),
        ("at: '0 0 9 * * mon', builtin: weekly, to: mail", "expected five fields"),
        ("at: '0 25 * * *', builtin: weekly, to: mail", "bad hour"),
        ("at: '0 9 30 feb *', builtin: weekly, to: mail", "bad day-of-month"),
        ("at: '@daily', timezone: Paris/Europe, builtin: weekly, to: mail", "not a time zone's whole name"),
        ("at: '@daily', builtin: monthly, to: mail", "builtin: Input should be 'weekly'"),
        ("at: '@daily', builtin: weekly, sql: SELECT 1, to: mail", "either `sql` or `builtin: weekly`"),
        ("at: '@daily', to: mail", "either `sql` or `builtin: weekly`"),
        ("at: '@daily', builtin: weekly, to: []", "reports.r.to: .*at least 1"),
        ("at: '@daily', builtin: weekly, to: post", "r goes to post, but no receiver"),
        ("at: '@daily', builtin: weekly, to: mail, tz: UTC", "reports.r.tz: unknown key"),
    ],
)
def test_bad_settings_are_refused_with_their_cause(tmp_path, keys, cause):
    file = tmp_path / "settings.yaml"
    file.write_text(f"receivers: {{mail: {{webhook: 'http://127.0.0.1'}}}}\nreports:\n  r: {{{keys}}}")
    with pytest.raises(ConfigError, match=cause):
        load_settings(file)
