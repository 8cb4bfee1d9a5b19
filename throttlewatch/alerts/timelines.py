"""Rule tests: timelines of traffic with the alerts expected of them, run by the real queries in a scratch store."""

import itertools
import re
import tempfile
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from throttlewatch.alerts.backtest import backtest
from throttlewatch.alerts.episodes import Episode
from throttlewatch.alerts.records import to_milliseconds, to_time
from throttlewatch.alerts.rules import HealthRule, RejectionField, Rule, load_rules
from throttlewatch.alerts.settings import MINUTE, SECOND, Duration, as_list, format_duration, parse_duration
from throttlewatch.analytics.store import Store
from throttlewatch.analytics.writer import EventWriter
from throttlewatch.events import ALL_POLICIES, Event, Rejection, Snapshot
from throttlewatch.limiter.yaml_file import ConfigError, read_yaml

START = to_milliseconds(datetime(2024, 1, 1, tzinfo=UTC))
MAX_EVENTS = 1_000_000

Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value), Field(max_length=200)]
Name = Annotated[Text, Field(min_length=1)]


def _parse_minutes(value: object) -> tuple[int, int, int]:
    match = re.fullmatch(r"([0-9]{1,9}) */ *([0-9]{1,9})(?: *[xX] *([0-9]{1,7}))?", str(value).strip())
    if not match or int(match[1]) > int(match[2]):
        raise ValueError("expected refused/requests, such as 26/100, or 26/100 x5 for five such minutes")
    return int(match[1]), int(match[2]), int(match[3] or 1)


def _parse_end(value: object) -> int | str:
    return "never" if str(value).lower() == "never" else parse_duration(value)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Traffic(_Strict):
    """A policy's refusals and requests in successive minutes."""

    at: Duration = 0
    service: Name = "shop"
    policy: Name = "login"
    endpoint: Text = "/login"
    enforced: bool = True
    minutes: Annotated[list[Annotated[tuple[int, int, int], BeforeValidator(_parse_minutes)]], BeforeValidator(as_list)]

    @property
    def count(self) -> int:
        return sum(times for _, _, times in self.minutes)

    def events(self, source: str) -> Iterator[Event]:
        minutes = (counts for *counts, times in self.minutes for _ in range(times))
        for number, (refused, requests) in enumerate(minutes):
            time = to_time(START + self.at + number * MINUTE)
            counts = (refused, 0) if self.enforced else (0, refused)
            for seq, policy in enumerate(dict.fromkeys([self.policy, ALL_POLICIES]), 2 * number):
                yield Snapshot(1, source, seq, time, self.service, 60, policy, self.endpoint, requests, *counts)


class Refusals(_Strict):
    """Evenly spaced refusals. In a field's value, `{n}` is the refusal's number."""

    at: Duration = 0
    count: Annotated[int, Field(ge=1)] = 1
    every: Duration = SECOND
    enforced: bool = True
    fields: dict[RejectionField, Name] = {}

    def events(self, source: str) -> Iterator[Event]:
        given = {"service": "shop", "policy": "login", "endpoint": "/login", "client": "acme", "status": "429"}
        given.update(self.fields.items())
        for number in range(self.count):
            values = {name: value.replace("{n}", str(number + 1)) for name, value in given.items()}
            time = to_time(START + self.at + number * self.every)
            event = {"v": 1, "source": source, "seq": number, "ts": time, "enforced": self.enforced, **values}
            yield msgspec.convert(event, Rejection, strict=False)


class Expected(_Strict):
    """An alert. What is left out is not checked."""

    rule: str
    labels: dict[str, Text] | None = None
    fired_at: Duration | None = None
    resolved_at: Annotated[int | Literal["never"] | None, BeforeValidator(_parse_end)] = None

    def fits(self, found: "Expected") -> bool:
        return all(value is None or value == getattr(found, name) for name, value in self)

    def __str__(self) -> str:
        times = {name: value for name, value in self if name.endswith("_at") and value is not None}
        shown = (self.labels or {}) | {name: at if at == "never" else format_duration(at) for name, at in times.items()}
        return " ".join([self.rule, *(f"{name}={value}" for name, value in shown.items())])


class Timeline(_Strict):
    traffic: list[Traffic] = []
    refusals: list[Refusals] = []
    until: Duration = 120 * MINUTE
    expect: list[Expected]


class _TestFile(_Strict):
    rules: Path | None = None
    tests: Annotated[dict[str, Timeline], Field(min_length=1)]


def run_timelines(path: Path, default_rules: Path | None = None) -> Iterator[tuple[str, list[str]]]:
    """Each test's name, and how its alerts differ from those expected. Raises `ConfigError` for a bad file."""
    file = read_yaml(path)
    content = file.validate(_TestFile)
    rules = load_rules(path.parent / content.rules if content.rules else default_rules)
    testable = {rule.name for rule in rules if not isinstance(rule, HealthRule)}
    for name, timeline in content.tests.items():
        parts: list[Traffic | Refusals] = [*timeline.traffic, *timeline.refusals]
        if sum(part.count for part in parts) > MAX_EVENTS:
            raise ConfigError(f"{file.place(['tests', name])}: more than the limit of {MAX_EVENTS:,} events")
        for position, expected in enumerate(timeline.expect):
            if expected.rule not in testable:
                place = file.place(["tests", name, "expect", position, "rule"])
                raise ConfigError(f"{place}: expected one of {', '.join(sorted(testable))}")
        try:
            events = list(itertools.chain(*(part.events(f"part-{number}") for number, part in enumerate(parts))))
        except (msgspec.ValidationError, OverflowError) as error:
            raise ConfigError(f"{file.place(['tests', name])}: {error}") from None
        yield name, _differences(timeline.expect, _alerts(rules, events, START + timeline.until))


def _alerts(rules: Sequence[Rule], events: list[Event], end: int) -> list[Episode]:
    with tempfile.TemporaryDirectory() as data, Store(Path(data)) as store:
        EventWriter(store).write_events([event for event in events if to_milliseconds(event.ts) <= end], "live")
        return backtest(store, rules, end, START, end)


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
    resolved_at: Any = episode.quiet_at - START if episode.resolved else "never"
    return Expected.model_construct(
        rule=episode.rule, labels=dict(episode.labels), fired_at=episode.fired_at - START, resolved_at=resolved_at
    )
