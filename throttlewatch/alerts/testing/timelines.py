"""Runs rule tests, by the real queries in a scratch store."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from throttlewatch.alerts.evaluation.backtest import backtest
from throttlewatch.alerts.rules.rule import Rule
from throttlewatch.alerts.testing.timeline_file import START_MS, Expected, Requests, Timeline, load_timelines
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.analytics.writing.maintenance import mutate
from throttlewatch.analytics.writing.writer import TABLES, EventWriter
from throttlewatch.state.records import Episode
from throttlewatch.times import to_milliseconds


def run_timelines(path: Path, default_rules: Path | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each test's name, and how its alerts differ from those expected. Raises `ConfigError` for a bad file."""
    rules, tests = load_timelines(path, default_rules)
    with tempfile.TemporaryDirectory() as data, EventStore(Path(data)) as store:
        for name, timeline in tests.items():
            yield name, _differences(timeline.expect, _alerts(store, rules, timeline))


def _alerts(store: EventStore, rules: Sequence[Rule], timeline: Timeline) -> list[Episode]:
    for table in ("rejections", "attempts", "snapshots", "usage_entries"):
        store.command(f"TRUNCATE TABLE {table}")
    end = START_MS + timeline.until
    EventWriter(store).write_events((event for event in timeline.events() if to_milliseconds(event.ts) <= end), "live")
    for number, part in enumerate(timeline.parts):
        if isinstance(part, Requests) and part.location:
            values = ", ".join(f"{name} = {string_literal(value)}" for name, value in part.location.items())
            mutate(store, TABLES[part.kind], f"UPDATE {values} WHERE startsWith(source, '{number}.')")
    return backtest(store, rules, end, START_MS, end)


def _differences(expect: list[Expected], episodes: list[Episode]) -> list[str]:
    found = [_as_expected(episode) for episode in episodes]
    missing = []
    for expected in sorted(expect, key=lambda one: -len(one.model_fields_set)):
        if match := next(filter(expected.fits, found), None):
            found.remove(match)
        else:
            missing.append(f"missing: {expected}")
    return missing + [f"unexpected: {alert}" for alert in found]


def _as_expected(episode: Episode) -> Expected:
    resolved_at: Any = episode.resolves_at_ms - START_MS if episode.resolved else "never"
    return Expected.model_construct(
        rule=episode.rule, labels=dict(episode.labels), fired_at=episode.fired_at_ms - START_MS, resolved_at=resolved_at
    )
