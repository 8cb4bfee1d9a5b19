"""A rule-test file: timelines of traffic, with the alerts expected of them. Imports no server package."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

from throttlewatch.alerts.rules.fields import EventField
from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.alerts.rules.rule import Rule
from throttlewatch.config.durations import MONTH_SECONDS, format_duration, parse_duration
from throttlewatch.config.fields import Duration, as_list
from throttlewatch.config.yaml_file import ConfigError, read_yaml
from throttlewatch.events import ALL_POLICIES, Attempt, Event, Rejection, Snapshot, Usage
from throttlewatch.times import DAY_MS, MINUTE_MS, SECOND_MS, to_milliseconds, to_time

START_MS = to_milliseconds(datetime(2024, 1, 1, tzinfo=UTC))
MAX_EVENTS = 1_000_000
_LOCATION_FIELDS = {"country": "[A-Z]{2}", "asn": "[1-9][0-9]{0,8}", "as_name": ".*"}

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


class _Part(_Strict):
    """It begins `at` some time, and again a day later, on `days` days in all."""

    at: Duration = 0
    days: Annotated[int, Field(ge=1, le=400)] = 1

    @property
    def starts_ms(self) -> range:
        return range(START_MS + self.at, START_MS + self.at + self.days * DAY_MS, DAY_MS)


class SteadyTraffic(_Part):
    """A policy's refusals and requests in successive minutes."""

    service: Name = "shop"
    policy: Name = "login"
    endpoint: Text = "/login"
    enforced: bool = True
    minutes: Annotated[list[Annotated[tuple[int, int, int], BeforeValidator(_parse_minutes)]], BeforeValidator(as_list)]

    @property
    def count(self) -> int:
        return sum(times for _, _, times in self.minutes)

    def events(self, source: str, start_ms: int) -> Iterator[Event]:
        minutes = (counts for *counts, times in self.minutes for _ in range(times))
        for number, (refused, requests) in enumerate(minutes):
            time = to_time(start_ms + number * MINUTE_MS)
            counts = (refused, 0) if self.enforced else (0, refused)
            for seq, policy in enumerate(dict.fromkeys([self.policy, ALL_POLICIES]), 2 * number):
                yield Snapshot(1, source, seq, time, self.service, 60, policy, self.endpoint, requests, *counts)


class Requests(_Part):
    """Evenly spaced events. In a field's value, `{n}` is the event's number."""

    kind: ClassVar[type[Rejection | Attempt]]
    defaults: ClassVar[dict[str, Any]]

    count: Annotated[int, Field(ge=1)] = 1
    every: Duration = SECOND_MS
    enforced: bool = True
    fields: dict[EventField, Name] = {}

    @field_validator("fields")
    @classmethod
    def _has_real_locations(cls, fields: dict[str, str]) -> dict[str, str]:
        if not all(re.fullmatch(form, fields[name]) for name, form in _LOCATION_FIELDS.items() if name in fields):
            raise ValueError("expected a country such as DE, and an asn such as 64496")
        return fields

    @property
    def location(self) -> dict[str, str]:
        """The fields that are no event's, since the writer looks them up."""
        return {name: value for name, value in self.fields.items() if name in _LOCATION_FIELDS}

    def events(self, source: str, start_ms: int) -> Iterator[Event]:
        common = {"v": 1, "source": source, "service": "shop", "endpoint": "/login", "enforced": self.enforced}
        for number in range(self.count):
            values = {name: value.replace("{n}", str(number + 1)) for name, value in self.fields.items()}
            labels = {name.partition("_")[2]: value for name, value in values.items() if name.startswith("label_")}
            own = {"seq": number, "ts": to_time(start_ms + number * self.every), "labels": labels}
            yield msgspec.convert(common | self.defaults | values | own, self.kind, strict=False)


class Refusals(Requests):
    kind = Rejection
    defaults: ClassVar = {"policy": "login", "client": "acme", "status": 429}


class Failures(Requests):
    kind = Attempt
    defaults: ClassVar = {"policy": "account", "client": "", "target": "ann", "refunded": False}


class Successes(Failures):
    defaults: ClassVar = Failures.defaults | {"refunded": True}


class Spending(_Part):
    """What a customer uses of a monthly quota, at one time."""

    count: ClassVar[int] = 1

    service: Name = "shop"
    policy: Name = "quota"
    plan: Text = ""
    customer: Name = "acme"
    used: Annotated[int, Field(ge=0, le=2**31)]
    limit: Annotated[int, Field(ge=1, le=2**31)]

    def events(self, source: str, start_ms: int) -> Iterator[Event]:
        terms, spent = (self.policy, self.limit, MONTH_SECONDS), ([self.customer], [self.used], [0])
        yield Usage(1, source, 0, to_time(start_ms), self.service, *terms, *spent, self.plan)
        yield Snapshot(1, source, 1, to_time(start_ms), self.service, 60, self.policy, "", 1, 0, 0)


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
    traffic: list[SteadyTraffic] = []
    refusals: list[Refusals] = []
    failures: list[Failures] = []
    successes: list[Successes] = []
    usage: list[Spending] = []
    until: Duration = 120 * MINUTE_MS
    expect: list[Expected]

    @property
    def parts(self) -> list[SteadyTraffic | Requests | Spending]:
        return [*self.traffic, *self.refusals, *self.failures, *self.successes, *self.usage]

    def events(self) -> Iterator[Event]:
        """The `source` of each begins with its part's number and a dot."""
        for number, part in enumerate(self.parts):
            for day, start_ms in enumerate(part.starts_ms):
                yield from part.events(f"{number}.{day}", start_ms)


class _TestFile(_Strict):
    rules: Path | None = None
    tests: Annotated[dict[str, Timeline], Field(min_length=1)]


def load_timelines(path: Path, default_rules: Path | None = None) -> tuple[list[Rule], dict[str, Timeline]]:
    """The rules under test, and the timelines by name. Raises `ConfigError`."""
    file = read_yaml(path)
    content = file.validate(_TestFile)
    rules = load_rules(path.parent / content.rules if content.rules else default_rules)
    testable = {rule.name for rule in rules if rule.reads_events}
    for name, timeline in content.tests.items():
        if sum(part.count * part.days for part in timeline.parts) > MAX_EVENTS:
            raise ConfigError(f"{file.place(['tests', name])}: more than the limit of {MAX_EVENTS:,} events")
        for position, expected in enumerate(timeline.expect):
            if expected.rule not in testable:
                place = file.place(["tests", name, "expect", position, "rule"])
                raise ConfigError(f"{place}: expected one of {', '.join(sorted(testable))}")
        try:
            for _ in timeline.events():
                pass
        except (msgspec.ValidationError, OverflowError) as error:
            raise ConfigError(f"{file.place(['tests', name])}: {error}") from None
    return rules, content.tests
