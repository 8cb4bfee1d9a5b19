"""What the kinds share that filter rows and group them by fields."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from throttlewatch.alerts.records import Listed
from throttlewatch.alerts.rules.fields import EventField, EventFilter, Outcomes, WholeNumber
from throttlewatch.alerts.rules.rule import Rule, ScanContext
from throttlewatch.analytics.queries.alerting import measures
from throttlewatch.analytics.queries.alerting.logins import GRACE_MS
from throttlewatch.analytics.queries.alerting.selection import Group, Selection
from throttlewatch.analytics.queries.alerting.window_count import Inhibition, WindowCount
from throttlewatch.config.durations import format_duration
from throttlewatch.config.fields import Duration, as_list
from throttlewatch.events import ALL_POLICIES
from throttlewatch.state.records import Episode, Labels, LoginSign
from throttlewatch.times import SECOND_MS

TOP_COUNT = 5
_PLURALS = {
    "ip": "addresses", "target": "accounts", "policy": "policies", "status": "statuses", "country": "countries",
    "asn": "autonomous systems", "ip_prefix": "addresses",
}  # fmt: skip
_OUTCOME_NAMES = {"refusals": "refusals", "failures": "failed logins", "successes": "logins"}


class GroupedRule(Rule):
    @property
    def group_fields(self) -> Sequence[str]:
        return self.selection(()).group_by

    @property
    def grace(self) -> int:
        """How late a failure enters the window."""
        return 0

    def labels_of(self, group: Group) -> Labels:
        return tuple(sorted(dict(zip(self.group_fields, group, strict=True)).items()))

    def describe(self, context: ScanContext, episodes: Sequence[Episode]) -> None:
        selection, groups = self.evidence(context, episodes)
        asked = [
            (group, one.fired_at_ms - self.window - self.grace, one.breached_until_ms)
            for group, one in zip(groups, episodes, strict=True)
        ]
        tops = measures.top_values(context.store, selection, asked, TOP_COUNT)
        for episode, alert in zip(episodes, asked, strict=True):
            episode.top = tops.get(alert, {})

    def evidence(self, context: ScanContext, episodes: Sequence[Episode]) -> tuple[Selection, list[Group]]:
        """The rows that describe these alerts, and the group of each alert among them."""
        return self.selection(context.origins), [group_of(self, one.labels) for one in episodes]

    def involving(
        self, context: ScanContext, alerts: Sequence[Listed], wanted: Mapping[str, str], start: int, end: int
    ) -> set[str]:
        selection = self.selection(context.origins)
        where = {
            name: values for name, values in selection.where.items() if name != "policy" or ALL_POLICIES not in values
        }
        if any(value not in where.get(name, [value]) for name, value in wanted.items()):
            return set()
        periods = {
            alert.id: (
                group_of(self, alert.labels),
                max(alert.fired_at_ms, start) - self.reach,
                min(alert.resolved_at_ms or end, end),
            )
            for alert in alerts
        }
        query = self.involvement_query(wanted)
        found = query(context.store, replace(selection, where=where).narrowed(wanted), [*periods.values()])
        return {alert_id for alert_id, period in periods.items() if period in found}

    def involvement_query(self, wanted: Mapping[str, str]) -> Callable[..., set[measures.AlertPeriod]]:
        return measures.with_events


class WindowRule(GroupedRule):
    """Measures the number of some events, or of distinct values among them, in a sliding window."""

    counts_in_window = True

    of: Outcomes = ["refusals"]
    where: EventFilter = {}
    exclude: EventFilter = {}
    group_by: Annotated[list[EventField], BeforeValidator(as_list)] = []
    enforced: bool = True
    distinct: EventField | None = None
    forgive: bool = False
    above: WholeNumber
    window: Annotated[Duration, Field(ge=SECOND_MS)]

    @model_validator(mode="after")
    def _forgives_no_success(self) -> Self:
        if self.forgive and "successes" in self.of:
            raise ValueError("`forgive` would leave no success to count")
        return self

    def selection(self, origins: Sequence[str]) -> Selection:
        return Selection(origins, self.enforced, self.group_by, self.where, self.exclude, self.of)

    @property
    def grace(self) -> int:
        return GRACE_MS if self.forgive and "failures" in self.of else 0

    @property
    def reach(self) -> int:
        return self.window + self.grace

    @property
    def tables(self) -> set[str]:
        return {"rejections" if outcome == "refusals" else "attempts" for outcome in self.of}

    @property
    def login_sign(self) -> LoginSign:
        """Without `forgive`, an office's mistakes would count."""
        if not self.forgive or not self.enforced:
            return ""
        is_of_account = "target" in self.group_by and self.distinct in ("ip", "ip_prefix")
        return "accounts" if self.distinct == "target" else "addresses" if is_of_account else ""

    @property
    def fewest_events(self) -> int:
        return self.above + 1

    @property
    def measure(self) -> str:
        events = ("" if self.enforced else "log-only ") + " or ".join(_OUTCOME_NAMES[outcome] for outcome in self.of)
        counted = f"{_PLURALS.get(self.distinct, f'{self.distinct}s')} with {events}" if self.distinct else events
        return f"{counted} in {format_duration(self.window)}"

    def most_rows(self, context: ScanContext, start: int, end: int) -> float:
        """No more of its rows than this have a time in the range."""
        return context.activity.at_most(self.of, start, end, [*self.group_by, self.distinct or ""])

    def pass_length(self, context: ScanContext, start: int, end: int) -> int:
        """How much time one query covers from `start`. A rule on logins has few rows, and much to look up in each."""
        length = max(context.pass_length_ms, 4 * self.window)
        while start + length < end and self.most_rows(context, start, start + 2 * length) < context.rows_per_pass:
            length *= 2
        return length

    def count(self, context: ScanContext, start: int, end: int, labels: Mapping[str, str] | None = None) -> WindowCount:
        """Its measure during a range; with `labels`, of that group."""
        inhibitions = []
        for other, episodes in context.needed(self):
            periods = [
                (group_of(other, episode.labels), episode.fired_at_ms, episode.resolves_at_ms)
                for episode in episodes
                if episode.fired_at_ms < end and episode.resolves_at_ms > start - self.reach
            ]
            inhibitions += [Inhibition(other.group_fields or (), periods)] if periods else []
        selection = self.selection(context.origins).narrowed(labels or {})
        return WindowCount(selection, self.window, self.distinct, inhibitions, self.forgive, self.grace)

    def counted_evidence(self, context: ScanContext, episodes: Sequence[Episode]) -> tuple[Selection, list[Group]]:
        """The `evidence` without the rows that were inhibited or forgiven."""
        selection, groups = super().evidence(context, episodes)
        start, end = min(one.fired_at_ms for one in episodes), max(one.breached_until_ms for one in episodes)
        count = replace(self.count(context, start, end), groups=groups)
        return replace(selection, conditions=count.always_counted(start, end)), groups


def group_of(rule: Rule, labels: Labels | Mapping[str, str]) -> Group:
    named = dict(labels)
    return tuple(named.get(name, "") for name in rule.group_fields or ())
