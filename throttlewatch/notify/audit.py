"""Sends the audit's entries to the receivers that the `audit` setting names."""

import uuid
from dataclasses import replace
from typing import Any

from throttlewatch.events import clip
from throttlewatch.notify import outbox
from throttlewatch.notify.markup import escape_markup
from throttlewatch.notify.notification import CefEvent, Message, Notification
from throttlewatch.notify.settings import NotifySettings
from throttlewatch.state.database import Transaction
from throttlewatch.state.people_records import AuditEntry
from throttlewatch.state.records import StoredNotification
from throttlewatch.state.schema import in_batches
from throttlewatch.state.tables import audit
from throttlewatch.times import to_milliseconds

_QUEUE = "the audit"  # No rule's name has a space.
_ENTRIES_A_PASS, _LONGEST_DETAIL = 5000, 4096


class AuditNotification(Notification, tag="audit"):
    entries: list[AuditEntry]

    def stored(self, now_ms: int) -> StoredNotification:
        return StoredNotification(0, self.receiver, _QUEUE, "firing", now_ms, self.key)

    def message(self, public_url: str) -> Message:
        lines = [f"{entry.at:%F %T} UTC {escape_markup(entry.sentence, 300)}" for entry in self.entries]
        actions = ", ".join(dict.fromkeys(entry.action for entry in self.entries))
        return Message(f"Throttlewatch audit: {actions}", "\n".join([*lines, f"Audit: {public_url.rstrip('/')}/audit"]))

    def webhook(self, public_url: str) -> dict[str, Any]:
        return {"type": "audit", "entries": [entry.as_row() | {"sentence": entry.sentence} for entry in self.entries]}

    def cef(self, public_url: str) -> list[CefEvent]:
        return [CefEvent(f"audit-{one.action}", f"audit {one.action}", "info", _fields(one)) for one in self.entries]


def enqueue_audit(db: Transaction, settings: NotifySettings, now_ms: int) -> None:
    """Notifications stay small enough for any receiver, since one that is refused for its size is given up."""
    entries, route = audit.not_yet(db, "routed", _ENTRIES_A_PASS), settings.audit
    audit.mark(db, "routed", entries)
    wanted = [
        replace(entry, detail=clip(entry.detail, _LONGEST_DETAIL))
        for entry in entries
        if entry.action in route.actions or not route.actions
    ]
    for name in dict.fromkeys(route.to):
        for batch in in_batches(wanted, 5 if settings.receivers[name].apprise else 50):
            outbox.add(db, AuditNotification(str(uuid.uuid4()), name, batch), now_ms)


def _fields(entry: AuditEntry) -> dict[str, object]:
    actor = entry.actor
    return {
        "externalId": entry.id,
        "act": entry.action,
        "rt": to_milliseconds(entry.at),
        "suser": actor.name,
        "spriv": actor.role,
        "c6a2" if ":" in actor.address else "src": actor.address,
        "cs1Label": "via",
        "cs1": actor.via,
        "msg": entry.sentence,
    }
