"""The blocks that rules make by themselves. Times are milliseconds since the epoch.

A caller chooses its name, and can spend the budget of another's. So an address is blocked for what it did itself, and
a name only where the rule says that names can be believed.
"""

import heapq
import ipaddress
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from throttlewatch.alerts.evaluation.breaches import Scanner
from throttlewatch.alerts.rules.kinds import BlockAction, BlockingRule, CountRule
from throttlewatch.analytics.queries import abuse
from throttlewatch.analytics.queries.alerting.selection import ip_prefix
from throttlewatch.analytics.queries.alerting.window_count import WindowCount
from throttlewatch.config.durations import format_duration
from throttlewatch.overrides.allowlist import Allowlist
from throttlewatch.overrides.api import MOST_IN_FORCE, save
from throttlewatch.overrides.requests import Network, OverrideRefused, OverrideRequest, read_network, to_override
from throttlewatch.state.database import Transaction
from throttlewatch.state.override_records import Override
from throttlewatch.state.people_records import Actor
from throttlewatch.state.records import Block, Episode
from throttlewatch.state.schema import in_batches
from throttlewatch.state.tables import alerts, overrides
from throttlewatch.times import MINUTE_MS, SECOND_MS, to_milliseconds, to_time

RECENT_MS = 2 * MINUTE_MS
"""A breach that was over this long before it was seen blocks nobody."""

_NOBODY = Block("", "", 0, why_not="no one address passed the threshold by what it did itself")
_SHARED = f"{abuse.SHARED_FROM} or more signed-in users share it"
_OWN_DOING = f"(toString(status) = '' OR {abuse.OWN_BUDGET})"  # An attempt has no status.
_NOT_BY_OTHERS = "(toString(status) = '' OR key_kind NOT IN ('global', 'target'))"


class Culprit(NamedTuple):
    """Under an alert, this `ip` or `client` was above the rule's threshold from `since_ms` up to `until_ms`."""

    rule: BlockingRule
    action: BlockAction
    episode: Episode
    field: str
    value: str
    since_ms: int
    until_ms: int
    shared_since_ms: int | None = None


def culprits(scanner: Scanner, episodes: Iterable[Episode], start_ms: int, end_ms: int) -> list[Culprit]:
    """Those of `[start_ms, end_ms]` still to decide on. An alert with none has one with no `value`."""
    by_rule: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        if episode.fired_at_ms <= end_ms and episode.breached_until_ms > start_ms:
            by_rule[episode.rule].append(episode)
    found: list[Culprit] = []
    for rule in scanner.rules:
        if isinstance(rule, BlockingRule) and rule.action and (own := by_rule[rule.name]):
            theirs = list(_of_rule(scanner, rule, rule.action, own, start_ms, end_ms))
            answered = {culprit.episode.id for culprit in theirs}
            found += [culprit for culprit in theirs if _is_open(culprit, end_ms)]
            unexplained = (one for one in own if one.id not in answered and not one.blocks)
            found += [Culprit(rule, rule.action, one, "", "", 0, 0) for one in unexplained]
    if not (addresses := {culprit.value for culprit in found if culprit.field == "ip"}):
        return found
    shared = abuse.sharing(scanner.store, addresses, start_ms // SECOND_MS, end_ms // SECOND_MS)
    return [
        one._replace(shared_since_ms=shared[one.value].since_ms) if one.field == "ip" and one.value in shared else one
        for one in found
    ]


def _of_rule(
    scanner: Scanner, rule: BlockingRule, action: BlockAction, episodes: Sequence[Episode], start_ms: int, end_ms: int
) -> Iterator[Culprit]:
    if not isinstance(rule, CountRule):
        for one in episodes:
            if address := dict(one.labels).get("ip"):
                yield Culprit(rule, action, one, "ip", ip_prefix(address), one.fired_at_ms, one.breached_until_ms)
        return
    by_group: dict[tuple[str, ...], list[Episode]] = defaultdict(list)
    for episode in episodes:
        by_group[tuple(dict(episode.labels).get(name, "") for name in rule.group_by)].append(episode)
    names = {group: _believed_name(action, own[0]) for group, own in by_group.items()}
    selection, width = scanner.selection(rule), len(rule.group_by)
    start_ms = max(start_ms, min(episode.fired_at_ms for episode in episodes))
    for by_name in (True, False):
        if not (groups := [group for group, name in names.items() if bool(name) == by_name]):
            continue
        # To be refused on many accounts, say, is a caller's own doing, whoever locked them.
        own = [] if rule.distinct else [_NOT_BY_OTHERS if by_name else _OWN_DOING]
        group_by = [*rule.group_by, *([] if by_name else ["ip_prefix"])]
        rows = replace(selection, group_by=group_by, conditions=[selection.among(groups), *own])
        count = WindowCount(rows, rule.window, rule.distinct, (), rule.forgive, rule.grace)
        for group, since_ms, until_ms, _ in count.above(scanner.store, rule.above, start_ms, end_ms + 1):
            subject = ("client", names[group]) if by_name else ("ip", group[-1])
            for one in by_group[group[:width]]:
                first, last = max(since_ms, one.fired_at_ms), min(until_ms, one.breached_until_ms)
                if first < last:
                    yield Culprit(rule, action, one, *subject, first, last)


def _believed_name(action: BlockAction, episode: Episode) -> str:
    """A name that reads as an address is an anonymous caller's, or a lie. Either way the real address answers."""
    labels = dict(episode.labels)
    name = labels.get("client") or labels.get("user") or ""
    return name if action.by == "name" and not read_network(name.strip()) else ""


class _Judge:
    """Decides on one culprit after another, and remembers its blocks. No I/O and no clock."""

    def __init__(self, guards: Allowlist, known: Iterable[Override], room: int = MOST_IN_FORCE) -> None:
        self._guards, self._room = guards, room
        self._blocks: dict[tuple[str, str], list[Override]] = defaultdict(list)
        self._ends: dict[str, list[int]] = defaultdict(list)
        self._favours: list[Override] = []
        self.made: list[Override] = []
        for override in {each.id: each for each in known}.values():
            self._remember(override)

    def _remember(self, override: Override) -> None:
        if override.action != "block":
            self._favours.append(override)
            return
        self._blocks[override.client, override.ip].append(override)
        self._ends[override.rule].append(to_milliseconds(override.expires_at))

    def decide(self, culprit: Culprit, at_ms: int) -> list[Block]:
        """The alert's blocks, with this decision among them."""
        earlier = culprit.episode.blocks
        if not culprit.value:
            return earlier or [_NOBODY]
        kept = [one for one in earlier if one.value and (one.until_ms or one.value != culprit.value)]
        try:
            draft = self._draft(culprit, at_ms)
            why_not = self._objection(culprit, draft, at_ms)
        except OverrideRefused as error:
            why_not = str(error)
        if not why_not:
            self._remember(draft)
            self.made.append(draft)
            return [*kept, Block(culprit.field, culprit.value, at_ms, at_ms + culprit.action.block)]
        if any(one.value == culprit.value and one.why_not in (why_not, "") for one in earlier):
            return earlier
        return [*kept, Block(culprit.field, culprit.value, at_ms, why_not=why_not)]

    def _draft(self, culprit: Culprit, at_ms: int) -> Override:
        episode = culprit.episode
        order = OverrideRequest(
            "block",
            episode.summary,
            client=culprit.value if culprit.field == "client" else "",
            ip=culprit.value if culprit.field == "ip" else "",
            service=dict(episode.labels).get("service", ""),
            duration=format_duration(culprit.action.block),
            alert=episode.id,
        )
        return to_override(order, actor(culprit.rule.name).signature, to_time(at_ms), culprit.rule.name)

    def _objection(self, culprit: Culprit, draft: Override, at_ms: int) -> str:
        network = ipaddress.ip_network(draft.ip) if draft.ip else None
        if network and (guarded := self._guards.reason(network)):
            return guarded
        if culprit.shared_since_ms is not None and culprit.shared_since_ms <= at_ms:
            return _SHARED
        for other in self._blocks[draft.client, draft.ip]:
            end_ms = to_milliseconds(other.expires_at)
            if end_ms > at_ms and other.service in ("", draft.service):
                return "it is blocked already"
            if other.ended_by and (other.alert == draft.alert or at_ms < end_ms + _rest_ms(culprit)):
                return "a person has ended its block"
        if any(_favours(other, culprit.episode, network) for other in self._favours):
            return "a person has changed its limit or unlocked it"
        ends = self._ends[draft.rule] = [end_ms for end_ms in self._ends[draft.rule] if end_ms > at_ms]
        if len(ends) >= culprit.action.at_most or len(self.made) >= self._room:
            return f"the cap of {min(culprit.action.at_most, len(ends)):,} blocks in force is reached"
        return ""


def _favours(override: Override, episode: Episode, network: Network | None) -> bool:
    if override.ip and network:
        own = ipaddress.ip_network(override.ip)
        return own.version == network.version and own.overlaps(network)
    return any(name in ("client", "user") and value == override.client for name, value in episode.labels if value)


def _rest_ms(culprit: Culprit) -> int:
    """From one block to the next. What led to the first, and was under way meanwhile, must have left the window."""
    return max(culprit.action.block, culprit.rule.reach + MINUTE_MS)


def _not_before_ms(culprit: Culprit) -> int:
    made = (one.at_ms for one in culprit.episode.blocks if one.value == culprit.value and one.until_ms)
    return max([culprit.since_ms, *(at_ms + _rest_ms(culprit) for at_ms in made)])


def _is_open(culprit: Culprit, by_ms: int) -> bool:
    is_shared = any((one.value, one.why_not) == (culprit.value, _SHARED) for one in culprit.episode.blocks)
    return not is_shared and _not_before_ms(culprit) < min(culprit.until_ms, by_ms + 1)


def actor(rule: str) -> Actor:
    return Actor(f"the rule {rule}", None, "rule")


def block(db: Transaction, found: Sequence[Culprit], never_block: Iterable[Network], now_ms: int) -> None:
    """In the transaction that stores the alerts and queues their notifications, so each block is made exactly once."""
    if not found:
        return
    now = to_time(now_ms)
    known = overrides.in_force(db, now, action=["limit", "reset"])
    known += overrides.in_force(db, now, rule=list({culprit.rule.name for culprit in found}))
    for field in ("ip", "client"):
        for values in in_batches({culprit.value for culprit in found if culprit.field == field}):
            known += overrides.of_subjects(db, field, values)
    judge = _Judge(Allowlist(db, never_block, now), known, MOST_IN_FORCE - overrides.count_in_force(db, now))
    stored = {one.id: one for one, *_ in alerts.with_ids(db, {culprit.episode.id for culprit in found})}
    changed = {alert_id: msgspec.structs.replace(episode) for alert_id, episode in stored.items()}
    for culprit in sorted(found, key=lambda one: (-one.episode.value, one.value)):
        if episode := changed.get(culprit.episode.id):  # Or it was erased meanwhile.
            episode.blocks = judge.decide(culprit._replace(episode=episode), now_ms)
    alerts.update(db, ((stored[alert_id], episode) for alert_id, episode in changed.items()))
    for override in judge.made:
        save(db, [override], actor(override.rule), now)


def would_block(scanner: Scanner, episodes: Sequence[Episode], guards: Allowlist) -> None:
    """Give a backtest's alerts their blocks, under today's guards, and as if no person had stepped in."""
    if not episodes:
        return
    start_ms, end_ms = min(one.fired_at_ms for one in episodes), max(one.breached_until_ms for one in episodes)
    judge = _Judge(guards, [])
    due = [(one.since_ms, number, one) for number, one in enumerate(culprits(scanner, episodes, start_ms, end_ms))]
    heapq.heapify(due)
    while due:
        at_ms, number, culprit = heapq.heappop(due)
        if not culprit.value or _not_before_ms(culprit) <= at_ms:
            culprit.episode.blocks = judge.decide(culprit, at_ms)
        # One that was not blocked, as under the cap, is looked at again when a block may have ended.
        if (next_ms := _not_before_ms(culprit)) <= at_ms:
            next_ms = at_ms + culprit.action.block
        if next_ms < culprit.until_ms:
            heapq.heappush(due, (next_ms, number, culprit))
