"""Audit entries in the forms in which receivers take them. No I/O."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from throttlewatch.alerts.notify.messages import cef_line, escape_markup
from throttlewatch.state.people_records import AuditEntry
from throttlewatch.times import to_milliseconds


def webhook(entries: Sequence[AuditEntry]) -> dict[str, Any]:
    return {"type": "audit", "entries": [entry.as_row() | {"sentence": entry.sentence} for entry in entries]}


def title(entries: Sequence[AuditEntry]) -> str:
    return f"Throttlewatch audit: {', '.join(dict.fromkeys(entry.action for entry in entries))}"


def text(entries: Sequence[AuditEntry], public_url: str) -> str:
    lines = [f"{entry.at:%F %T} UTC {escape_markup(entry.sentence, 300)}" for entry in entries]
    return "\n".join([*lines, f"Audit: {public_url.rstrip('/')}/audit"])


def cef(entries: Sequence[AuditEntry], host: str, now: datetime) -> list[str]:
    return [cef_line(f"audit-{one.action}", f"audit {one.action}", "info", _fields(one), host, now) for one in entries]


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
