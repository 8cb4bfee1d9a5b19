"""During an alert of a rule in `after`, an address that fails on other accounts logs in to one.

An IPv6 network of size /64 is one address here, since whoever has one of its addresses has them all.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from throttlewatch.alerts.ranges import Ranges
from throttlewatch.alerts.records import Alert
from throttlewatch.alerts.rules.fields import AddressAction, EventFilter, Values, WholeNumber, and_then
from throttlewatch.alerts.rules.grouped import GroupedRule
from throttlewatch.alerts.rules.guessing import AddressAttempts, SuccessfulLogin
from throttlewatch.alerts.rules.rule import Breach, ChartSeries, Rule, ScanContext, chart_times
from throttlewatch.analytics.queries.alerting import logins
from throttlewatch.analytics.queries.alerting.logins import GRACE_MS, KNOWN_FOR_MS
from throttlewatch.analytics.queries.alerting.selection import Group, Selection, ip_prefix
from throttlewatch.analytics.queries.alerting.window_count import Interval, WindowCount
from throttlewatch.config.durations import format_duration
from throttlewatch.config.fields import Duration
from throttlewatch.state.records import Episode, Labels, LoginSign
from throttlewatch.text import counted
from throttlewatch.times import HOUR_MS, SECOND_MS

_LOOKS_PER_WINDOW = 12
_ABOVE_AFTER_REFUSALS = 10  # An alert on refusals alone does not show guessing, so the address has to.


class _Suspect(NamedTuple):
    login: SuccessfulLogin
    ip: str
    address: str
    attack_fired_at: int
    above: int


class TakeoverRule(GroupedRule):
    stage = 2

    kind: Literal["takeover"]
    after: Values
    action: AddressAction = None
    where: EventFilter = {}
    exclude: EventFilter = {}
    above: WholeNumber = 0
    window: Annotated[Duration, Field(ge=SECOND_MS)]

    def selection(self, origins: Sequence[str]) -> Selection:
        return Selection(origins, True, ["ip", "target"], self.where, self.exclude, ["successes"])

    @property
    def login_sign(self) -> LoginSign:
        return "takeover"

    @property
    def needs(self) -> list[str]:
        return self.after

    def wrong_reference(self, rules: Mapping[str, Rule], written: Collection[str]) -> tuple[str, str] | None:
        for name in self.after if "after" in written else ():
            if not (name in rules and rules[name].counts_in_window):
                return "after", f"expected names of count or surge rules, which {name} is not"
        return None

    @property
    def reach(self) -> int:
        return 2 * self.window + GRACE_MS

    @property
    def tables(self) -> set[str]:
        return {"rejections", "attempts"}

    @property
    def fewest_events(self) -> int:
        return self.above + 1

    @property
    def condition(self) -> str:
        login = f"an address logs in that fails on {self.above + 1:,} or more other accounts"
        return f"during {' or '.join(self.after)}, {login}{and_then(self.action)}"

    def summarize(self, breach: Breach, threshold: float) -> str:
        return f"Secure this account: an address that failed on {counted(int(breach.value), 'account')} logged in to it"

    def passes(self, context: ScanContext, start: int, end: int) -> Ranges:
        has_both = all(
            context.activity.at_most([sort], start - self.reach - 1, end) for sort in ("failures", "successes")
        )
        return [(start, end)] if has_both else []

    def scan(self, context: ScanContext, start: int, end: int) -> Iterator[Breach]:
        """A breach for each login that is known by some time in the range to be an attacker's.

        The first guess can be the right one, so a login is looked at after the grace, and again and again for a window.
        Logins that have raised an alert are not looked into again.
        """
        raised = context.episodes.get(self.name, ())
        known = {one.labels for one in raised if one.breached_until_ms > start and one.fired_at_ms < end}
        if not (suspects := list(self._suspects(context, known, start - self.window - GRACE_MS, end))):
            return
        first, last = min(one.login.time for one in suspects), max(one.login.time for one in suspects)
        waits = [GRACE_MS + self.window * look // _LOOKS_PER_WINDOW for look in range(_LOOKS_PER_WINDOW + 1)]
        addresses = {one.address for one in suspects}
        attempts = self._attempts(context, addresses, first + GRACE_MS, min(last + waits[-1] + 1, end))
        suspicious = {}
        for one in suspects:
            looks = (one.login.time + wait for wait in waits if one.login.time + wait < end)
            if moments := attempts[one.address].suspicious(one.login, looks, one.above):
                suspicious[one] = moments
        if not suspicious:
            return
        ips = {one.ip for one in suspicious}
        history = logins.good_hours(context.store, context.origins, ips, first - KNOWN_FOR_MS - HOUR_MS, last)
        for (login, ip, address, attack_fired_at, _), moments in suspicious.items():
            if (proven_at := attempts[address].proven_at(login, moments, history.get(ip, ()))) is not None:
                fires_at = max(attack_fired_at, proven_at)
                failed = max(attempts[address].everyone.failed.at(moment) for moment in (proven_at, fires_at))
                yield Breach(_labels(ip, login.account), fires_at, login.time + waits[-1] + 1, fires_at, failed)

    def _suspects(self, context: ScanContext, known: Collection[Labels], start: int, end: int) -> Iterator[_Suspect]:
        """The unfamiliar logins of a range that fall under an attack, or at most a window before one."""
        by_labels: dict[Labels, list[tuple[int, int, int]]] = defaultdict(list)
        for other, episodes in context.needed(self):
            above = max(self.above, _ABOVE_AFTER_REFUSALS) if other.tables == {"rejections"} else self.above
            for attack in episodes:
                if attack.fired_at_ms < end and attack.resolves_at_ms > start:
                    by_labels[attack.labels].append((attack.fired_at_ms, attack.resolves_at_ms, above))
        if not by_labels:
            return
        lowest = min(above for periods in by_labels.values() for *_, above in periods)
        attacked = logins.under_attack(
            (labels, first - self.window, last) for labels, periods in by_labels.items() for first, last, _ in periods
        )
        rows = _by_address(context)
        found = logins.logins_amid_failures(context.store, rows, attacked, lowest, self.window, start - 1, end)
        if not (addresses := [one for one, pairs in found if any(_labels(*pair) not in known for pair in pairs)]):
            return
        label_names = {tuple(name for name, _ in labels) for labels in by_labels}
        fields = sorted({"ip", "ip_prefix", "target", "user_agent"}.union(*label_names))
        selection = replace(self.selection(context.origins), group_by=["ip_prefix"])
        for time, row in logins.unfamiliar_logins(context.store, selection, addresses, attacked, fields, start, end):
            latest = time + self.window
            own = (by_labels.get(tuple((name, row[name]) for name in names), ()) for names in label_names)
            fired = {
                (first, above) for periods in own for first, last, above in periods if first <= latest and last > time
            }
            if _labels(row["ip"], row["target"]) not in known:
                login = SuccessfulLogin(time, row["target"], row["user_agent"])
                yield from (_Suspect(login, row["ip"], row["ip_prefix"], *one) for one in sorted(fired))

    def _attempts(
        self, context: ScanContext, addresses: Collection[str], start: int, end: int
    ) -> dict[str, AddressAttempts]:
        """A failure counts after the grace, and a login for as long as a failure of the same moment."""
        rows = Selection(context.origins, True, ["ip_prefix", "user_agent"], {"ip_prefix": list(addresses)})
        counts = (
            WindowCount(replace(rows, of=["failures"]), self.window + 1, "target", forgive=True, grace=GRACE_MS),
            WindowCount(replace(rows, of=["successes"]), self.window + GRACE_MS + 1, "target"),
        )
        found: dict[str, tuple[dict[str, list[Interval]], ...]] = {address: ({}, {}) for address in addresses}
        for position, count in enumerate(counts):
            for (address, agent), intervals in count.intervals(context.store, start, end).items():
                found[address][position][agent] = intervals
        return {address: AddressAttempts(own[0], own[1], self.window) for address, own in found.items()}

    def evidence(self, context: ScanContext, episodes: Sequence[Episode]) -> tuple[Selection, list[Group]]:
        """All that the address tried."""
        return _by_address(context), [(ip_prefix(dict(one.labels)["ip"]),) for one in episodes]

    def series(self, context: ScanContext, alert: Alert, start: int, end: int) -> ChartSeries:
        failures, times = replace(_by_address(context), of=["failures"]), chart_times(start, end, SECOND_MS)
        count = WindowCount(failures, self.window, "target", forgive=True, groups=[(ip_prefix(alert.labels["ip"]),)])
        title = f"Accounts that the address failed on in {format_duration(self.window)}"
        return ChartSeries(title, times, count.peaks(context.store, start, end, times.step))


def _by_address(context: ScanContext) -> Selection:
    return Selection(context.origins, True, ["ip_prefix"], of=["failures", "successes"])


def _labels(ip: str, target: str) -> Labels:
    return ("ip", ip), ("target", target)
