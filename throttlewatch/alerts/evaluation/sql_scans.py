"""Runs SQL rules' queries beside the evaluation, so that a slow one holds up no other rule."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from throttlewatch.alerts.evaluation.backlog import Ranges
from throttlewatch.alerts.evaluation.breaches import Scanner
from throttlewatch.alerts.evaluation.episodes import Breach, merge_ranges
from throttlewatch.alerts.rules.kinds import Rule, SqlRule
from throttlewatch.analytics.user_sql.guard import QueryCancelled

_RULES_AT_ONCE = 2
_PATIENCE_SECONDS = 0.1


@dataclass
class Scan:
    """Of a rule's `due` ranges. Once it is taken in, the rule is evaluated `until` that time, but for `later`."""

    rule: SqlRule
    until: int
    due: Ranges
    later: Ranges
    breaches: Future[list[Breach]]


class SqlScans:
    """A rule's stored progress moves only when its scan is taken in, so one that is lost is simply done again."""

    def __init__(self) -> None:
        self.wake: Callable[[], None] | None = None
        """Asks for another evaluation. Without it, each one waits for the scans that it starts."""
        self._threads = ThreadPoolExecutor(_RULES_AT_ONCE, "sql-rule")
        self._scans: dict[str, Scan] = {}
        self._started: list[Future[list[Breach]]] = []
        self._last: dict[str, Scan] = {}

    def keep_only(self, rules: Collection[Rule]) -> None:
        self._scans = {name: scan for name, scan in self._scans.items() if scan.rule in rules}
        self._last = {name: scan for name, scan in self._last.items() if scan.rule in rules}

    def note_arrivals(self, rule: Rule, ranges: Ranges) -> None:
        """A scan under way may have missed these rows."""
        if scan := self._scans.get(rule.name):
            scan.later = merge_ranges(scan.later + ranges)

    def start(self, scanner: Scanner, rule: SqlRule, until: int, due: Ranges, later: Ranges) -> None:
        """Unless one of this rule is under way."""
        if rule.name not in self._scans:
            breaches = self._threads.submit(
                lambda: [one for start, end in due for one in scanner.breaches(rule, start, end - 1)]
            )
            self._scans[rule.name] = Scan(rule, until, due, later, breaches)
            self._started.append(breaches)

    def take_finished(self) -> dict[str, Scan]:
        """One that was cancelled, as the process stops, never finishes."""
        started, self._started = self._started, []
        if wake := self.wake:
            for slow in wait(started, _PATIENCE_SECONDS).not_done:
                slow.add_done_callback(lambda _: wake())
        else:
            wait(started)
        finished = {
            name: scan
            for name, scan in self._scans.items()
            if scan.breaches.done() and not isinstance(scan.breaches.exception(), QueryCancelled)
        }
        self._scans = {name: scan for name, scan in self._scans.items() if name not in finished}
        self._last |= finished
        return finished

    def standing_errors(self) -> dict[str, str]:
        """Of the rules whose last scan failed, while the next is under way."""
        last = {name: self._last[name] for name in self._scans if name in self._last}
        return {name: str(error) for name, scan in last.items() if (error := scan.breaches.exception())}

    def close(self) -> None:
        """Waits for the queries under way. It can be used again."""
        self._threads.shutdown(cancel_futures=True)
        self._threads, self._scans = ThreadPoolExecutor(_RULES_AT_ONCE, "sql-rule"), {}
