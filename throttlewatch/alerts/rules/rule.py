"""What every kind of rule provides. Times and durations are milliseconds, and a range excludes its end.

These modules import no server package, so that any install can check a rules file.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict

from throttlewatch.alerts.ranges import Ranges, floor, merge_ranges
from throttlewatch.alerts.records import Alert, Chart, Listed
from throttlewatch.alerts.rules.fields import BlockAction, lowered
from throttlewatch.analytics.queries.alerting.activity import Activity
from throttlewatch.analytics.queries.alerting.selection import Group, Selection, ip_prefix
from throttlewatch.config.fields import Duration, HttpUrl
from throttlewatch.state.records import Cause, Episode, Labels, LoginSign
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS, to_milliseconds, to_time

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore

HourlyPeaks = dict[tuple[str, Group, int], int]
"""By measure, group and hour. They hold for as long as the rules and the earlier days' rows stay the same."""


class Breach(NamedTuple):
    """A rule's threshold was exceeded from `start_ms` up to `end_ms`.

    `fires_at_ms` is None for one too short to raise an alert. It still keeps an existing alert from resolving.
    """

    labels: Labels
    start_ms: int
    end_ms: int
    fires_at_ms: int | None
    value: float
    summary: str = ""  # Where the value and the threshold do not say all.
    threshold: float | None = None  # Where it moves.
    once_after_ms: int | None = None  # It raises nothing if an alert with its labels has fired after this.


class Perpetrator(NamedTuple):
    """Under an alert, this `ip` or `client` was itself above the threshold from `since_ms` up to `until_ms`."""

    episode: Episode
    field: str
    value: str
    since_ms: int
    until_ms: int
    by_refusals: bool = False  # Their number is what counted, so it matters whose budget was spent.


class ChartSeries(NamedTuple):
    title: str
    times: range
    values: Sequence[float | None]
    thresholds: Sequence[float | None] = ()
    unit: Literal["ratio", "count"] = "count"


class Completeness(Protocol):
    """How far the data is complete: of one service, of all taken as one, and of the one that is furthest behind."""

    def complete_until(self, service: str | None = None) -> int: ...

    def earliest(self) -> int: ...


@dataclass(frozen=True)
class ScanContext:
    """What rules read: the rows of some origins, and by rule the alerts so far."""

    store: EventStore
    origins: Sequence[str]
    rules: Sequence[Rule] = ()
    episodes: Mapping[str, Sequence[Episode]] = field(default_factory=dict)
    pass_length_ms: int = 3 * DAY_MS  # How much time one query covers, which bounds its memory.
    rows_per_pass: int = 0  # It may cover more where `activity` shows that a rule has no more rows than this.
    up_to_date: bool = False  # Whether `episodes` show every breach, by these very rules, before any range asked for.
    hourly_peaks: HourlyPeaks = field(default_factory=dict)
    activity: Activity = field(default_factory=Activity)
    completeness: Completeness | None = None  # Of live data.

    def needed(self, rule: Rule) -> list[tuple[Rule, Sequence[Episode]]]:
        """The rules in force whose alerts this one reads, with those alerts."""
        others = (other for other in self.rules if other.name in rule.needs and other.counts_in_window)
        return [(other, self.episodes.get(other.name, ())) for other in others]


class Rule(BaseModel):
    """A kind gives its keys and its `condition`. One that reads events adds `tables` and `scan`, at least."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    shipped_only: ClassVar[bool] = False
    runs_user_sql: ClassVar[bool] = False  # So it can be slow, can fail by itself, and can fire with no rows.
    is_periodic: ClassVar[bool] = False  # It is judged at fixed times, each once its data is complete.
    counts_in_window: ClassVar[bool] = False  # So other rules can read its alerts.
    can_inhibit: ClassVar[bool] = False  # Another rule can name it in `unless`.
    stage: ClassVar[int] = 0  # It needs only rules of a lower stage, or of its own that need none.
    keeps_peak: ClassVar[bool] = True  # An alert shows its highest value, rather than its latest.
    own_cause: ClassVar[Cause | None] = None  # That of all its alerts, so that none is searched for.
    beside_measure: ClassVar[set[str]] = {"above", "action", "description", "severity", "runbook", "resolve_after"}

    name: str
    description: str = ""
    enabled: bool = True
    severity: Annotated[Literal["info", "warning", "critical"], lowered] = "warning"
    runbook: HttpUrl | None = None
    window: Duration
    resolve_after: Duration = 5 * MINUTE_MS
    if TYPE_CHECKING:
        kind: str

    # What it is

    @property
    def condition(self) -> str:
        raise NotImplementedError

    @property
    def threshold(self) -> float:
        return float(getattr(self, "above", 0))

    @property
    def group_fields(self) -> Sequence[str] | None:
        """The fields of events that are its alerts' labels, if it has such."""
        return None

    def selection(self, origins: Sequence[str]) -> Selection:
        """The events that it looks at."""
        return Selection(origins, True, [])

    def possible_labels(self, asked: Collection[str]) -> Collection[str]:
        """Those that its alerts can have. A kind that cannot list them picks among the `asked`."""
        return self.group_fields or ()

    def excludes(self, labels: Labels) -> bool:
        """Whether to ignore a fault with these labels."""
        return False

    @property
    def watches_refusal_rate(self) -> bool:
        return False

    @property
    def measure_digest(self) -> str:
        """It is stored with alerts, and changes with the keys that change what is measured, and with their order."""
        definition = self.model_dump_json(exclude=self.beside_measure, exclude_defaults=True)
        return hashlib.blake2b(definition.encode(), digest_size=4).hexdigest()

    def check(self, context: ScanContext) -> None:
        """Raise `QueryRefused` for a mistake that only ClickHouse can find."""

    # How it depends on other rules

    @property
    def needs(self) -> list[str]:
        """The rules whose alerts it reads."""
        return []

    def wrong_reference(self, rules: Mapping[str, Rule], written: Collection[str]) -> tuple[str, str] | None:
        """The key that names a rule which it cannot use, and why. `written` are the keys that the file gives it."""
        return None

    # Finding its breaches

    @property
    def tables(self) -> set[str]:
        """Those whose rows bear on it."""
        return set()

    @property
    def reads_events(self) -> bool:
        return bool(self.tables)

    @property
    def reach(self) -> int:
        """For how long after its time a row bears on it."""
        return self.window

    @property
    def memory(self) -> int:
        """For how long an alert bears on later breaches, beside `resolve_after`."""
        return self.reach

    @property
    def lead(self) -> int:
        """For how long a breach has lasted when it fires."""
        return 0

    @property
    def fewest_events(self) -> int:
        """How many rejections and attempts a breach takes. Above 0, a large backlog is scanned in slices."""
        return 0

    def final_until(self, data: Completeness, now: int) -> int:
        """How far it can be judged for good."""
        return data.complete_until() if self.is_periodic else now

    def batch(self, due: Ranges) -> tuple[Ranges, Ranges]:
        """What one live evaluation scans of the ranges that are due, and what it leaves to the next."""
        return merge_ranges(due, self.window), []

    def passes(self, context: ScanContext, start: int, end: int) -> Ranges:
        """The parts of a range that may hold a breach. They are scanned side by side."""
        return [(start, end)]

    def scan(self, context: ScanContext, start: int, end: int) -> Iterable[Breach]:
        return ()

    # Explaining its alerts

    def summarize(self, breach: Breach, threshold: float) -> str:
        return breach.summary

    def describe(self, context: ScanContext, episodes: Sequence[Episode]) -> None:
        """Fill in who and what was counted most, from the window that raised each episode."""

    def involving(
        self, context: ScanContext, alerts: Sequence[Listed], wanted: Mapping[str, str], start: int, end: int
    ) -> set[str]:
        """The ids of the alerts that counted a row with the `wanted` fields while they fired in the range."""
        return {alert.id for alert in alerts}

    def chart(self, context: ScanContext, alert: Alert, now: int) -> Chart | None:
        if self.group_fields is not None and {*self.group_fields} != {*alert.labels}:
            return None
        fired_at = to_milliseconds(alert.fired_at)
        start = floor(fired_at - min(max(self.window, 15 * MINUTE_MS), 6 * HOUR_MS) - self.lead, MINUTE_MS)
        end = to_milliseconds(alert.resolved_at) + 10 * MINUTE_MS if alert.resolved_at else now
        if not (series := self.series(context, alert, start, max(min(end, now), fired_at) + 1)):
            return None
        title, times, values, thresholds, unit = series
        return Chart([*map(to_time, times)], [*values], alert.threshold, unit, title, [*thresholds])

    def series(self, context: ScanContext, alert: Alert, start: int, end: int) -> ChartSeries | None:
        """What it measured for an alert's labels."""
        return None

    # Finding its cause

    @property
    def login_sign(self) -> LoginSign:
        """What its alerts show, if they show an attack on logins whatever else is known."""
        return ""

    # Blocking

    @property
    def block_action(self) -> BlockAction | None:
        return getattr(self, "action", None)

    def perpetrators(
        self, context: ScanContext, episodes: Sequence[Episode], start: int, end: int
    ) -> Iterable[Perpetrator]:
        """Whom its action may block, for what they did in the range."""
        for one in episodes:
            if address := dict(one.labels).get("ip"):
                yield Perpetrator(one, "ip", ip_prefix(address), one.fired_at_ms, one.breached_until_ms)


def chart_times(start: int, end: int, unit: int, most: int = 360) -> range:
    return range(start, end, unit * (1 + (end - start) // (unit * most)))
