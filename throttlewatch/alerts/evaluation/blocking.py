"""The blocks that rules make by themselves. Times are milliseconds since the epoch.

A caller chooses its name, and can spend the budget of another's. So an address is blocked for what it did itself, and
a name only where the rule says that names can be believed.
"""

import heapq
import ipaddress
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from throttlewatch.alerts.rules.fields import BlockAction
from throttlewatch.alerts.rules.rule import Rule, ScanContext
from throttlewatch.analytics.queries.pages.ranking import Caller
from throttlewatch.config.durations import format_duration
from throttlewatch.overrides.allowlist import Allowlist
from throttlewatch.overrides.api import MOST_IN_FORCE, save
from throttlewatch.overrides.assessment import Assessment, Subject, assess
from throttlewatch.overrides.requests import Network, OverrideRefused, OverrideRequest, overlaps, to_override
from throttlewatch.state.database import Transaction
from throttlewatch.state.override_records import Override
from throttlewatch.state.people_records import Actor
from throttlewatch.state.records import Block, Episode
from throttlewatch.state.schema import in_batches
from throttlewatch.state.tables import alerts, overrides
from throttlewatch.times import HOUR_MS, MINUTE_MS, to_milliseconds, to_time

RECENT_MS = 2 * MINUTE_MS
"""A breach that was over this long before it was seen blocks nobody."""

_NOBODY = Block("", "", 0, why_not="no one address passed the threshold by what it did itself")
_CLEARED = "it seems innocent: it "


class BlockCandidate(NamedTuple):
    """A `Perpetrator`, with its rule. An alert that has none gets a candidate with no `value`."""

    rule: Rule
    action: BlockAction
    episode: Episode
    field: str = ""
    value: str = ""
    since_ms: int = 0
    until_ms: int = 0
    by_refusals: bool = False
    cleared_because: str = ""


def block_candidates(
    context: ScanContext, episodes: Iterable[Episode], start_ms: int, end_ms: int
) -> list[BlockCandidate]:
    """Those of `[start_ms, end_ms]` still to decide on, each assessed as of when it could first be blocked."""
    by_rule: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        if episode.fired_at_ms <= end_ms and episode.breached_until_ms > start_ms:
            by_rule[episode.rule].append(episode)
    found: list[BlockCandidate] = []
    for rule in context.rules:
        if (action := rule.block_action) and (own := by_rule[rule.name]):
            theirs = [
                BlockCandidate(rule, action, *one) for one in rule.perpetrators(context, own, start_ms, end_ms + 1)
            ]
            answered = {candidate.episode.id for candidate in theirs}
            found += [candidate for candidate in theirs if _is_open(candidate, end_ms)]
            found += [BlockCandidate(rule, action, one) for one in own if one.id not in answered and not one.blocks]
    subjects = [_subject(one, start_ms, end_ms) for one in found]
    assessed = assess(context.store, (subject for subject in subjects if subject.name), context.origins)
    return [
        one._replace(cleared_because=_why_cleared(one, assessed[subject])) if subject.name else one
        for one, subject in zip(found, subjects, strict=True)
    ]


def _why_cleared(candidate: BlockCandidate, assessment: Assessment) -> str:
    """The rule's threshold stands in for evidence of abuse, but not where a log does not say what the limit counts."""
    main = assessment.pace.main
    if candidate.by_refusals and main and not main.key_kind and assessment.verdict not in ("attacker", "runaway"):
        return "was refused by a limit that may be one for all callers"
    return assessment.reason if assessment.is_cleared else ""


def _subject(candidate: BlockCandidate, start_ms: int, end_ms: int) -> Subject:
    at_ms = min(max(_not_before_ms(candidate), start_ms) + RECENT_MS, end_ms) + 1
    by: Caller = "client" if candidate.field == "client" else "ip"
    return Subject(by, candidate.value, at_ms - max(candidate.rule.reach + RECENT_MS, HOUR_MS), at_ms)


class _Judge:
    """Decides on one candidate after another, and remembers its blocks. No I/O and no clock."""

    def __init__(self, allowlist: Allowlist, known: Iterable[Override], room: int = MOST_IN_FORCE) -> None:
        self._allowlist, self._room = allowlist, room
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

    def decide(self, candidate: BlockCandidate, at_ms: int) -> list[Block]:
        """The alert's blocks, with this decision among them."""
        earlier = candidate.episode.blocks
        if not candidate.value:
            return earlier or [_NOBODY]
        kept = [one for one in earlier if one.value and (one.until_ms or one.value != candidate.value)]
        try:
            draft = self._draft(candidate, at_ms)
            why_not = self._objection(candidate, draft, at_ms)
        except OverrideRefused as error:
            why_not = str(error)
        if not why_not:
            self._remember(draft)
            self.made.append(draft)
            return [*kept, Block(candidate.field, candidate.value, at_ms, at_ms + candidate.action.block)]
        is_restated = any(one.value == candidate.value and one.why_not in (why_not, "") for one in earlier)
        if is_restated and not candidate.cleared_because:
            return earlier
        return [*kept, Block(candidate.field, candidate.value, at_ms, why_not=why_not)]

    def _draft(self, candidate: BlockCandidate, at_ms: int) -> Override:
        episode = candidate.episode
        order = OverrideRequest(
            "block",
            episode.summary,
            client=candidate.value if candidate.field == "client" else "",
            ip=candidate.value if candidate.field == "ip" else "",
            service=dict(episode.labels).get("service", ""),
            duration=format_duration(candidate.action.block),
            alert=episode.id,
        )
        return to_override(order, actor(candidate.rule.name).signature, to_time(at_ms), candidate.rule.name)

    def _objection(self, candidate: BlockCandidate, draft: Override, at_ms: int) -> str:
        network = ipaddress.ip_network(draft.ip) if draft.ip else None
        if network and (guarded := self._allowlist.reason(network, draft.service)):
            return guarded
        if candidate.cleared_because:
            return _CLEARED + candidate.cleared_because
        for other in self._blocks[draft.client, draft.ip]:
            end_ms = to_milliseconds(other.expires_at)
            if end_ms > at_ms and other.service in ("", draft.service):
                return "it is blocked already"
            if other.ended_by and (other.alert == draft.alert or at_ms < end_ms + _rest_ms(candidate)):
                return "a person has ended its block"
        if any(_favours(other, candidate.episode, network) for other in self._favours):
            return "a person has changed its limit or unlocked it"
        ends = self._ends[draft.rule] = [end_ms for end_ms in self._ends[draft.rule] if end_ms > at_ms]
        if len(ends) >= candidate.action.at_most or len(self.made) >= self._room:
            return f"the cap of {min(candidate.action.at_most, len(ends)):,} blocks in force is reached"
        return ""


def _favours(override: Override, episode: Episode, network: Network | None) -> bool:
    if override.ip and network:
        return overlaps(ipaddress.ip_network(override.ip), network)
    return any(name in ("client", "user") and value == override.client for name, value in episode.labels if value)


def _rest_ms(candidate: BlockCandidate) -> int:
    """From one block to the next. What led to the first, and was under way meanwhile, must have left the window."""
    return max(candidate.action.block, candidate.rule.reach + MINUTE_MS)


def _not_before_ms(candidate: BlockCandidate) -> int:
    made = (one.at_ms for one in candidate.episode.blocks if one.value == candidate.value and one.until_ms)
    return max([candidate.since_ms, *(at_ms + _rest_ms(candidate) for at_ms in made)])


def _is_open(candidate: BlockCandidate, by_ms: int) -> bool:
    """One that was cleared is assessed again now and then, and not at every evaluation."""
    its_own = (one for one in candidate.episode.blocks if one.value == candidate.value)
    is_cleared = any(one.why_not.startswith(_CLEARED) and by_ms < one.at_ms + RECENT_MS for one in its_own)
    return not is_cleared and _not_before_ms(candidate) < min(candidate.until_ms, by_ms + 1)


def actor(rule: str) -> Actor:
    return Actor(f"the rule {rule}", None, "rule")


def block(db: Transaction, found: Sequence[BlockCandidate], never_block: Iterable[Network], now_ms: int) -> None:
    """In the transaction that stores the alerts and queues their notifications, so each block is made exactly once."""
    if not found:
        return
    now = to_time(now_ms)
    known = overrides.in_force(db, now, action=["limit", "reset"])
    known += overrides.in_force(db, now, rule=list({candidate.rule.name for candidate in found}))
    for field in ("ip", "client"):
        for values in in_batches({candidate.value for candidate in found if candidate.field == field}):
            known += overrides.of_subjects(db, field, values)
    judge = _Judge(Allowlist(db, never_block, now), known, MOST_IN_FORCE - overrides.count_in_force(db, now))
    stored = {one.id: one for one, *_ in alerts.with_ids(db, {candidate.episode.id for candidate in found})}
    changed = {alert_id: msgspec.structs.replace(episode) for alert_id, episode in stored.items()}
    for candidate in sorted(found, key=lambda one: (-one.episode.value, one.value)):
        if episode := changed.get(candidate.episode.id):  # Or it was erased meanwhile.
            episode.blocks = judge.decide(candidate._replace(episode=episode), now_ms)
    alerts.update(db, ((stored[alert_id], episode) for alert_id, episode in changed.items()))
    for override in judge.made:
        save(db, [override], actor(override.rule), now)


def would_block(context: ScanContext, episodes: Sequence[Episode], allowlist: Allowlist) -> None:
    """Give a backtest's alerts their blocks, under today's allowlist, and as if no person had stepped in."""
    if not episodes:
        return
    start_ms, end_ms = min(one.fired_at_ms for one in episodes), max(one.breached_until_ms for one in episodes)
    judge = _Judge(allowlist, [])
    due = [
        (one.since_ms, number, one) for number, one in enumerate(block_candidates(context, episodes, start_ms, end_ms))
    ]
    heapq.heapify(due)
    while due:
        at_ms, number, candidate = heapq.heappop(due)
        if not candidate.value or _not_before_ms(candidate) <= at_ms:
            candidate.episode.blocks = judge.decide(candidate, at_ms)
        # One that was not blocked, as under the cap, is looked at again when a block may have ended.
        if (next_ms := _not_before_ms(candidate)) <= at_ms:
            next_ms = at_ms + candidate.action.block
        if next_ms < candidate.until_ms:
            heapq.heappush(due, (next_ms, number, candidate))
