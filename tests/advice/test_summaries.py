"""Summaries of demand change no number, whatever happens to the reports."""

import zipfile
from datetime import timedelta
from random import Random

import pytest

from tests.support.events import NOON
from tests.support.variants import long
from throttlewatch.advice.report import advise
from throttlewatch.analytics.admin.backup import backup
from throttlewatch.analytics.admin.forget import forget
from throttlewatch.analytics.admin.person import Name
from throttlewatch.analytics.queries.demand import reports, summaries
from throttlewatch.analytics.writing.maintenance import delete_rows
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.events import Demand

LATER = (NOON + timedelta(days=90)).timestamp()
SLIDING = {"sliding": ("sliding_window", 60)}
EVERY_KIND = SLIDING | {
    "bucket": ("token_bucket", 60),
    "long": ("fixed_window", 7000),
    "monthly": ("fixed_window", MONTH_SECONDS),
}


def write(store, policies, source="worker", seed=0):
    """Two workers, which restart twice, report in bursts around the turns of the hours of two days."""
    random, events = Random(seed), []
    minutes = [hour * 60 + minute for hour in range(0, 40, 4) for minute in range(-4, 4)]
    for policy, (algorithm, period) in policies.items():
        for minute in minutes:
            for worker in "ab":
                keys = random.sample([f"user{n}" for n in range(9)], 4)
                asked = [random.randint(1, 3 + 4 * int(key[4:])) for key in keys]
                its_source, ts = f"{source}-{worker}{(minute + 240) // 960}", NOON + timedelta(minutes=minute)
                terms = (algorithm, 12, period, 12, "user", True)
                peaks = [(total + 1) // 2 for total in asked]
                events.append(
                    Demand(1, its_source, len(events), ts, "shop", 60, policy, *terms, sum(asked), keys, peaks, asked)
                )
    EventWriter(store).write_events(events, "live")


def summary_count(store):
    return store.value(f"SELECT count() FROM {summaries.TABLE}")


def unsummarised(store, monkeypatch, *span):
    with monkeypatch.context() as patch:
        patch.setattr(summaries, "_stored", lambda store: set())
        return advise(store, *span)


@pytest.mark.parametrize("policies", [["bucket"], *long(list(EVERY_KIND))], ids=["one", "every kind"])
def test_any_range_gives_the_same_advice_from_summaries(store, policies):
    write(store, {name: EVERY_KIND[name] for name in policies})
    spans = [(None, None), (NOON + timedelta(minutes=241), NOON + timedelta(hours=36, minutes=2))]
    expected = [advise(store, *span) for span in spans]
    assert [advice.keys for advice in expected[0].policies] == [9] * len(policies)
    summaries.summarise(store, LATER)
    count = summary_count(store)
    assert [advise(store, *span) for span in spans] == expected

    summaries.summarise(store, LATER)
    assert summary_count(store) == count
    store.command(f"INSERT INTO {summaries.TABLE} SELECT * FROM {summaries.TABLE}")  # As two hosts might.
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(reports.PolicyReports, "peaks_sql")  # No report's keys are read.
        assert advise(store) == expected[0]


@pytest.mark.long
def test_late_and_expired_reports_count_at_once(store, monkeypatch):
    write(store, SLIDING)
    summaries.summarise(store, LATER)
    before = advise(store)
    write(store, SLIDING, "late", seed=1)
    assert before != advise(store) == unsummarised(store, monkeypatch)

    summaries.summarise(store, LATER)
    delete_rows(store, "demand", f"toUInt32(ts) < {NOON.timestamp() + 8 * 3600}")
    assert advise(store) == unsummarised(store, monkeypatch)
    delete_rows(store, "demand", "true")
    summaries.summarise(store, LATER)
    assert summary_count(store) == 0


@pytest.mark.long
def test_summaries_forget_a_person_and_stay_out_of_backups(store, tmp_path, monkeypatch):
    write(store, SLIDING)
    summaries.summarise(store, LATER)
    backup(store, tmp_path / "backup")
    with zipfile.ZipFile(tmp_path / "backup") as archive:
        assert {name.partition("/")[0] for name in archive.namelist()} & {"demand", summaries.TABLE} == {"demand"}

    forget(store, Name("user8"))
    assert store.value(f"SELECT countIf(has(keys, 'user8')) FROM {summaries.TABLE}") == 0
    summaries.summarise(store, LATER)
    assert advise(store) == unsummarised(store, monkeypatch)
    assert advise(store).policies[0].keys == 8
