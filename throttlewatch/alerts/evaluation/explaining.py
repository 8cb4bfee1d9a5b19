"""Gives live alerts their causes: at once, and again as the evidence grows."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial

from msgspec.structs import replace

from throttlewatch import ThrottlewatchError
from throttlewatch.alerts.evaluation.scans import ScanExecutor
from throttlewatch.alerts.incidents.findings import evident_findings, find, last_look
from throttlewatch.alerts.incidents.sentences import of_health, unexplained
from throttlewatch.alerts.rules.rule import ScanContext
from throttlewatch.alerts.settings import SEVERITIES
from throttlewatch.health.checks import CHECKS
from throttlewatch.state.database import Transaction
from throttlewatch.state.records import Episode, Finding, StoredAlert
from throttlewatch.state.tables import alerts
from throttlewatch.times import MINUTE_MS, SECOND_MS

PATIENCE_SECONDS = 5.0
"""A page waits no longer for its cause, or up to four times that if it is late anyway. It then says `unknown`."""
_ARRIVAL_MS = 15 * SECOND_MS  # By when the events of a moment are stored.
_MOST_FOR_ACTION = 200

log = logging.getLogger(__name__)


class Explainer:
    """A search that is lost is simply done again, since a stored finding says how far its evidence went."""

    def __init__(self, scans: ScanExecutor) -> None:
        self._scans = scans
        self._under_way: dict[Future[dict[str, Finding]], list[Episode]] = {}

    def findings(
        self, context: ScanContext, open_alerts: Sequence[Episode], now_ms: int, *, store_answers: bool
    ) -> dict[str, Finding]:
        """By id: one for each alert that has none, and any newer one."""
        evident = evident_findings(context.rules, open_alerts)
        busy = {one.id for asked in self._under_way.values() for one in asked} | evident.keys()
        due = [one for one in open_alerts if one.rule not in CHECKS and one.id not in busy and _is_due(one, now_ms)]
        if due and store_answers:
            search = self._scans.beside(partial(find, context, due, now_ms, len(due) <= _MOST_FOR_ACTION))
            self._under_way[search], wake = due, self._scans.wake
            age_minutes = (now_ms - max(one.fired_at_ms for one in due)) / MINUTE_MS
            if wait([search], PATIENCE_SECONDS * min(1 + 3 * age_minutes, 4) if wake else None).not_done:
                search.add_done_callback(lambda _: wake and wake())
        found = evident
        for search in [search for search in self._under_way if search.done()]:
            asked = self._under_way.pop(search)
            if not search.cancelled():
                found |= _outcome(search, asked, now_ms)
        for alert in open_alerts:
            if alert.id in found or not alert.finding:
                finding = found.get(alert.id) or (
                    of_health(alert.rule) if alert.rule in CHECKS else unexplained(str(now_ms))
                )
                if alert.finding:
                    found[alert.id] = replace(finding, raised_ms=alert.finding.raised_ms)
                else:  # Late events come in pieces, so no first finding is final.
                    found[alert.id] = replace(
                        finding, raised_ms=now_ms, until_ms=min(finding.until_ms, last_look(alert) - 1)
                    )
        return found


def _is_due(alert: Episode, now_ms: int) -> bool:
    if not alert.finding or alert.finding.until_ms >= (final_ms := last_look(alert)):
        return not alert.finding
    is_vague = alert.cause == "unknown" and now_ms >= alert.finding.until_ms + MINUTE_MS
    return (is_vague or now_ms >= final_ms + _ARRIVAL_MS) and now_ms >= alert.finding.raised_ms + _ARRIVAL_MS


def _outcome(search: Future[dict[str, Finding]], asked: list[Episode], now_ms: int) -> dict[str, Finding]:
    if not (error := search.exception()):
        return search.result()
    details = None if isinstance(error, ThrottlewatchError) else error
    log.warning("the causes of some alerts cannot be found: %s", error, exc_info=details)
    return {one.id: replace(one.finding or unexplained(one.rule), until_ms=now_ms) for one in asked}


def carry_acknowledgements(db: Transaction, before: Sequence[StoredAlert], started: Sequence[Episode]) -> None:
    """Whoever acknowledged an incident has acknowledged the alerts that join it, unless one makes it worse."""
    members: dict[str, list[StoredAlert]] = {}
    for alert in before:
        if not alert.episode.resolved:
            members.setdefault(alert.episode.incident, []).append(alert)
    known = {
        (incident, own[0].episode.cause): (own[0], max(SEVERITIES.index(one.episode.severity) for one in own))
        for incident, own in members.items()
        if all(one.acknowledged_at for one in own)
    }
    for episode in started:
        first, level = known.get((episode.incident, episode.cause), (None, -1))
        if first and first.acknowledged_at and SEVERITIES.index(episode.severity) <= level and not episode.is_takeover:
            alerts.acknowledge(db, episode.id, first.acknowledged_at, first.acknowledged_by)
