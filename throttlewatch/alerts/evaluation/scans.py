"""Runs rules' scans. Live evaluation, backtests and rule tests all come through here."""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import TypeVar

from throttlewatch.alerts.ranges import Ranges, merge_ranges
from throttlewatch.alerts.rules.rule import Breach, Rule, ScanContext
from throttlewatch.analytics.user_sql.guard import QueryCancelled

Result = TypeVar("Result")
_AT_ONCE = 2  # Most of a small query, and the end of a large one, runs on one thread.
_PATIENCE_SECONDS = 0.1


@dataclass
class Scan:
    """Of a rule's `due` ranges. Once it is taken in, a live rule is evaluated `until` that time, but for `later`."""

    context: ScanContext
    rule: Rule
    due: Ranges
    later: Ranges
    until: int
    passes: list[Future[list[Breach]]]

    def breaches(self) -> list[Breach]:
        try:
            return [breach for one in self.passes for breach in one.result()]
        finally:
            self.cancel()

    def cancel(self) -> None:
        for one in self.passes:
            one.cancel()

    @property
    def error(self) -> BaseException | None:
        """Of one that is over."""
        return next(filter(None, (one.exception() for one in self.passes if not one.cancelled())), None)


class ScanExecutor:
    """Users' SQL has threads of its own and may outlast an evaluation, so a slow query holds up no other rule.

    A rule's stored progress moves only when its scan is taken in, so one that is lost is simply done again.
    """

    def __init__(self) -> None:
        self.wake: Callable[[], None] | None = None
        """Asks for another evaluation. Without it, each one waits for the slow scans that it starts."""
        self._threads: dict[object, ThreadPoolExecutor] = {}
        self._slow: dict[str, Scan] = {}
        self._last_slow: dict[str, Scan] = {}

    def start(self, context: ScanContext, rule: Rule, due: Ranges, later: Ranges | None = None, until: int = 0) -> Scan:
        threads = self._threads.setdefault(rule.runs_user_sql, ThreadPoolExecutor(_AT_ONCE, "scan"))
        passes = []
        for start, end in due:
            for first, last in rule.passes(context, start, end):
                own = context if first == start else replace(context, up_to_date=False)
                passes.append(threads.submit(copy_context().run, _scan, rule, own, first, last))
        return Scan(context, rule, due, later or [], until, passes)

    def beside(self, work: Callable[[], Result]) -> Future[Result]:
        """Other work on the store, which holds up no scan and may outlast an evaluation."""
        threads = self._threads.setdefault("beside", ThreadPoolExecutor(_AT_ONCE, "causes"))
        return threads.submit(copy_context().run, work)

    def finished_slow(
        self, context: ScanContext, wanted: Iterable[tuple[Rule, Ranges, Ranges, int]]
    ) -> dict[str, Scan]:
        """Start each rule's `(due, later, until)`, unless a scan of it is under way, and hand over those that are over.

        One that was cancelled, as the process stops, never is.
        """
        started = []
        for rule, due, later, until in wanted:
            if rule.name not in self._slow:
                self._slow[rule.name] = self.start(context, rule, due, later, until)
                started += self._slow[rule.name].passes
        wake = self.wake
        for slow in wait(started, _PATIENCE_SECONDS if wake else None).not_done:
            slow.add_done_callback(lambda _: wake and wake())
        finished = {
            name: scan
            for name, scan in self._slow.items()
            if all(one.done() for one in scan.passes) and not isinstance(scan.error, QueryCancelled)
        }
        self._slow = {name: scan for name, scan in self._slow.items() if name not in finished}
        self._last_slow |= finished
        return finished

    def standing_errors(self) -> dict[str, str]:
        """Of the rules whose last scan failed, while the next is under way."""
        return {name: str(scan.error) for name, scan in self._last_slow.items() if name in self._slow and scan.error}

    def note_arrivals(self, rule: Rule, ranges: Ranges) -> None:
        """A scan under way may have missed these rows."""
        if scan := self._slow.get(rule.name):
            scan.later = merge_ranges(scan.later + ranges)

    def keep_only(self, rules: Collection[Rule]) -> None:
        self._slow = {name: scan for name, scan in self._slow.items() if scan.rule in rules}
        self._last_slow = {name: scan for name, scan in self._last_slow.items() if scan.rule in rules}

    def close(self) -> None:
        """Waits for the queries under way. It can be used again."""
        while self._threads:
            self._threads.popitem()[1].shutdown(cancel_futures=True)
        self._slow = {}


def _scan(rule: Rule, context: ScanContext, start: int, end: int) -> list[Breach]:
    return list(rule.scan(context, start, end))


def in_order(rules: Iterable[Rule], start: Callable[[Rule], Scan | None], take_in: Callable[[Scan], None]) -> None:
    """Scan side by side, but start a rule only once those that it needs, which come before it, are taken in."""
    under_way: dict[str, Scan] = {}
    try:
        for rule in rules:
            for name in rule.needs:
                if name in under_way:
                    take_in(under_way.pop(name))
            if scan := start(rule):
                under_way[rule.name] = scan
        for name in list(under_way):
            take_in(under_way.pop(name))
    finally:
        for scan in under_way.values():
            scan.cancel()
