"""Reads the evidence for causes. Each alert asks as if it were alone, and what all have asked is read at once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Generic, TypeVar

from throttlewatch.alerts.rules.rule import ScanContext
from throttlewatch.analytics.queries.alerting import scenes
from throttlewatch.analytics.queries.alerting.measures import AlertPeriod
from throttlewatch.analytics.queries.alerting.selection import Selection
from throttlewatch.analytics.queries.changes import Change, read_changes
from throttlewatch.caller_limits import PolicyHistory
from throttlewatch.overrides.assessment import Assessment, Subject, assess
from throttlewatch.times import DAY_MS, to_time

Key = TypeVar("Key", bound=Hashable)
Answer = TypeVar("Answer")
Question = tuple[str, AlertPeriod]
"""The name of one of an inquiry's `selections`, and a group and a period of it."""

ENFORCED, LOG_ONLY, LOCKS, ADDRESSES = " enforced", " log-only", " locks", " addresses"  # Like no rule's name.
CHANGES_MS = DAY_MS


class NotYetRead(Exception):
    """Ask again after `Inquiry.read`."""


class Lookup(Generic[Key, Answer]):
    def __init__(self, read: Callable[[set[Key]], Mapping[Key, Answer]]) -> None:
        self._read = read
        self._known: dict[Key, Answer] = {}
        self._wanted: set[Key] = set()

    def __call__(self, *keys: Key) -> list[Answer]:
        if missing := [key for key in keys if key not in self._known]:
            self._wanted.update(missing)
            raise NotYetRead
        return [self._known[key] for key in keys]

    def read(self) -> bool:
        wanted, self._wanted = self._wanted, set()
        self._known |= self._read(wanted) if wanted else {}
        return bool(wanted)


class Inquiry:
    """Into alerts from `start_ms` to `end_ms`. Unless it is `for_action`, it reads only what bears on their causes."""

    def __init__(self, context: ScanContext, start_ms: int, end_ms: int, for_action: bool) -> None:
        self.context, self.for_action = context, for_action
        self._range = to_time(max(start_ms - CHANGES_MS, 0)), to_time(end_ms)
        by_policy = ["service", "policy"]
        self.selections = {
            ENFORCED: Selection(context.origins, True, by_policy),
            LOG_ONLY: Selection(context.origins, False, by_policy),
            ADDRESSES: Selection(context.origins, True, ["ip"]),
            LOCKS: Selection(context.origins, True, ["service"], {"key_kind": ["target"]}),
        }
        self.scenes = self._lookup(scenes.scenes, scenes.Scene())
        self.services = self._lookup(scenes.main_services, "")
        self.traffic = self._lookup(scenes.traffic, scenes.Traffic())
        self.assessments = Lookup[Subject, Assessment](lambda asked: assess(context.store, asked, context.origins))

    def _lookup(self, query: Callable[..., Mapping[AlertPeriod, Answer]], default: Answer) -> Lookup[Question, Answer]:
        def read(questions: Iterable[Question]) -> dict[Question, Answer]:
            by_name = defaultdict(list)
            for name, period in questions:
                by_name[name].append(period)
            found = {name: query(self.context.store, self.selections[name], own) for name, own in by_name.items()}
            return {(name, period): found[name].get(period, default) for name, period in questions}

        return Lookup(read)

    def read(self) -> None:
        """Assessments cost most, so they wait until all have asked for theirs."""
        if not self.scenes.read() | self.services.read() | self.traffic.read():
            self.assessments.read()

    @cached_property
    def refused_callers(self) -> set[str]:
        """Those with an alert on refusals."""
        rules = (rule for rule in self.context.rules if rule.tables == {"rejections"})
        return {value for rule in rules for one in self.context.episodes.get(rule.name, ()) for _, value in one.labels}

    @cached_property
    def changes(self) -> list[Change]:
        return read_changes(self.context.store, *self._range)

    @cached_property
    def policies(self) -> PolicyHistory:
        return PolicyHistory(self.context.store, *self._range)
