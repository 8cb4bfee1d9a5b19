"""What people do with incidents and alerts: acknowledge, silence, and have notifications sent again."""

import re
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from throttlewatch import NotFound
from throttlewatch.alerts.paging import ledger
from throttlewatch.alerts.reading import AlertApiError, AlertReader, is_id, named_by
from throttlewatch.alerts.records import Action, Alert, as_action
from throttlewatch.alerts.rules.matchers import RULE_LABELS, why_unmatchable
from throttlewatch.alerts.settings import SEVERITIES, AlertSettings
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.config.durations import parse_lifetime
from throttlewatch.config.yaml_file import ConfigError
from throttlewatch.notify import outbox
from throttlewatch.state.database import Transaction
from throttlewatch.state.people_records import Actor, AuditAction, AuditEntry, new_id
from throttlewatch.state.records import Episode, Silence
from throttlewatch.state.tables import alerts, audit, silences

MAX_MATCHERS, MAX_TEXT = 20, 2000
_ACTIONS = ("acknowledge", "unacknowledge", "silence", "expire")


class AlertApi(AlertReader):
    """It changes alerts only where a scheduler will see it, unless `offline`. An `id` may be an incident's too."""

    def __init__(
        self,
        store: EventStore,
        settings: AlertSettings,
        clock: Callable[[], float] = time.time,
        *,
        offline: bool = False,
    ) -> None:
        super().__init__(store, settings, clock)
        self._offline = offline

    def acknowledge(self, id: str, actor: Actor, note: str = "") -> Alert:
        """Stops reminders, and returns the first alert. The first acknowledgement stands; a later one adds its note."""
        with self._writing() as db:
            entry, episodes = self._about(db, id, actor, "acknowledge", "acknowledged the {}", note)
            if sum(alerts.acknowledge(db, one.id, entry.at, actor.signature) for one in episodes) or entry.detail:
                audit.add(db, entry)
        return self._first(entry)

    def unacknowledge(self, id: str, actor: Actor, note: str = "") -> Alert:
        """Reminders are due again, as if nobody had acknowledged it."""
        with self._writing() as db:
            entry, episodes = self._about(db, id, actor, "unacknowledge", "undid the acknowledgement", note)
            if not sum(alerts.unacknowledge(db, one.id) for one in episodes):
                raise AlertApiError(f"this {'alert' if id == entry.alert else 'incident'} is not acknowledged")
            audit.add(db, entry)
        return self._first(entry)

    def sendable_again(self, id: str) -> Counter[str]:
        """By receiver, how many notifications `send_again` would queue."""
        with self.state.reading() as db:
            refused = ledger.to_send_again(db, [one.episode for one in named_by(db, id)], self._now_ms())
        return Counter(one.receiver for one in refused)

    def send_again(self, id: str, actor: Actor, receiver: str = "") -> Counter[str]:
        """Queue the notifications that were given up, for one receiver or for all. Returns how many, by receiver."""
        with self._writing() as db:
            entry, episodes = self._about(db, id, actor, "send-again", "had notifications sent again", "")
            found = ledger.to_send_again(db, episodes, self._now_ms())
            if not (refused := [one for one in found if receiver in ("", one.receiver)]):
                whose = f" to {receiver!r}" if receiver else ""
                raise AlertApiError(f"it has no failed notification{whose} that can be sent again")
            for one in refused:
                outbox.send_again(db, one, self._now_ms())
            counts = Counter(one.receiver for one in refused)
            audit.add(db, replace(entry, detail=", ".join(f"{count:,} to {name}" for name, count in counts.items())))
        return counts

    def silence(self, matchers: Mapping[str, str], duration: str, reason: str, actor: Actor) -> Silence:
        """For `duration`, send nothing about the alerts that have all of these labels. They are still raised."""
        _check_matchers(matchers)
        with suppress(ConfigError):
            self._check_can_match(matchers)
        _check_text("the reason", reason)
        _check_text("the name", actor.signature)
        now = self._now()
        try:
            expires_at = now + parse_lifetime(duration)
        except ValueError as error:
            raise AlertApiError(f"the duration: {error}") from None
        silence = Silence(new_id(), dict(matchers), reason, actor.signature, now, expires_at)
        with self._writing() as db:
            if "incident" in matchers and not alerts.of_incidents(db, [matchers["incident"]]):
                raise NotFound(f"no live incident has the id {matchers['incident']!r}")
            silences.add(db, silence)
            audit.add(
                db, AuditEntry(now, actor, "silence", "silenced", silence.id, "", silence.matchers, expires_at, reason)
            )
        return silence

    def silences(self, expired: bool = False) -> list[Silence]:
        """Newest first; with `expired`, the past ones as well."""
        with self.state.reading() as db:
            return silences.everything(db) if expired else silences.in_force(db, self._now())

    def expire_silence(self, silence_id: str, actor: Actor) -> None:
        _check_text("the name", actor.signature)
        with self._writing() as db:
            if not (is_id(silence_id) and silences.expire(db, silence_id, self._now())):
                raise NotFound(f"no silence in force has the id {silence_id!r}")
            labels = next((entry.labels for entry in audit.of_subjects(db, [silence_id])), {})
            audit.add(db, AuditEntry(self._now(), actor, "expire", "ended the silence", silence_id, labels=labels))

    def actions(self, limit: int = 1000) -> list[Action]:
        """The latest acknowledgements and changes to silences, newest first."""
        with self.state.reading() as db:
            return list(map(as_action, audit.latest(db, limit, actions=_ACTIONS)))

    def record_of(self, own: Sequence[Alert]) -> tuple[list[Silence], list[AuditEntry]]:
        """The silences that have covered these alerts, and what was done about them or their incident, oldest first."""
        ids, now = {one.id for one in own} | {one.incident for one in own}, self._now()
        with self.state.reading() as db:
            covering = [
                silence
                for silence in silences.everything(db)
                if any(
                    one.fired_at <= silence.expires_at
                    and silence.created_at <= (one.resolved_at or now)
                    and silence.covers(one)
                    for one in own
                )
            ]
            direct = audit.of_alerts(db, ids)
            subjects = {*ids, *(one.id for one in covering), *(entry.subject for entry in direct)} - {""}
            entries = {entry.id: entry for entry in [*audit.of_subjects(db, subjects), *direct]}
        return covering, sorted(entries.values(), key=lambda entry: entry.at)

    def _first(self, entry: AuditEntry) -> Alert:
        if alert := self._one(entry.alert):
            return alert
        raise NotFound("the alert has just been erased")

    def _check_can_match(self, matchers: Mapping[str, str]) -> None:
        names = [matchers[label] for label in RULE_LABELS if label in matchers]
        if why_unmatchable(self.rules(), names, matchers, ()):  # An alert keeps its labels when its rule is edited.
            seen = {label for alert in self.firing() if alert.rule in names or not names for label in alert.labels}
            if why := why_unmatchable(self.rules(), names, matchers, seen):
                raise AlertApiError(why)

    def _writing(self) -> AbstractContextManager[Transaction]:
        if not (self._offline or self.writable):
            raise AlertApiError(
                f"no alert scheduler is using {self.state.place}, so nobody would read this. Give the data directory "
                "or the `state` setting of the `throttlewatch serve` that runs alerts"
            )
        return self.state.writing()

    def _about(
        self, db: Transaction, id: str, actor: Actor, action: AuditAction, summary: str, note: str
    ) -> tuple[AuditEntry, list[Episode]]:
        _check_text("the name", actor.signature)
        if note := note.strip():
            _check_text("the note", note)
        if not (episodes := [one.episode for one in named_by(db, id)]):
            raise NotFound(f"no live alert has the id {id!r}, and no incident")
        first = episodes[0]
        what, subject, labels = "incident", first.incident_id, {"cause": str(episodes[-1].cause)}
        if id == first.id:
            what, subject, labels = "alert", id, {"rule": first.rule, **dict(first.labels)}
        return AuditEntry(
            self._now(), actor, action, summary.format(what), subject, first.id, labels, detail=note
        ), episodes


def _check_text(what: str, text: str) -> None:
    if not text.strip():
        raise AlertApiError(f"{what} is empty")
    if len(text) > MAX_TEXT:
        raise AlertApiError(f"{what} is longer than the limit of {MAX_TEXT:,} characters")
    if re.search("[\ud800-\udfff]", text):
        raise AlertApiError(f"{what} is not valid Unicode")


def _check_matchers(matchers: Mapping[str, str]) -> None:
    if not 1 <= len(matchers) <= MAX_MATCHERS:
        raise AlertApiError(f"a silence needs from 1 to {MAX_MATCHERS} matchers, such as rule=client-throttles")
    for name, value in matchers.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,99}", name):
            raise AlertApiError(f"{name[:100]!r} is not a label's name")
        if value:  # A label can be empty, as the user agent of a caller that sent none.
            _check_text(f"the value of {name}", value)
    if matchers.get("severity", "info") not in SEVERITIES:
        raise AlertApiError(f"severity is one of {', '.join(SEVERITIES)}")
