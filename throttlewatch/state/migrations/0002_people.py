"""Named tokens, sessions and the audit, which takes over the rows of `actions`."""

import hashlib
import json
import re
from datetime import datetime
from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations

from throttlewatch.state.schema import SERIAL
from throttlewatch.times import to_milliseconds

_SUMMARIES = {"acknowledge": "acknowledged the alert", "silence": "silenced", "expire": "ended the silence"}


def upgrade(op: Operations) -> None:
    op.create_table(
        "tokens",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        *_required(sa.Text, "name", "role", "created_by"),
        *_required(sa.BigInteger, "created_at_ms"),
        *(sa.Column(name, sa.BigInteger) for name in ("expires_at_ms", "last_used_at_ms", "revoked_at_ms")),
    )
    op.create_table(
        "sessions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("digest", sa.Text, nullable=False, unique=True),
        *_required(sa.Text, "name", "role", "via", "basis", "address", "ended_because"),
        *_required(sa.BigInteger, "created_at_ms", "expires_at_ms"),
    )
    op.create_table(
        "login_links",
        sa.Column("digest", sa.Text, primary_key=True),
        *_required(sa.Text, "name", "role"),
        *_required(sa.BigInteger, "expires_at_ms"),
    )
    audit = op.create_table(
        "audit",
        sa.Column("number", SERIAL, primary_key=True),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        *_required(sa.BigInteger, "at_ms"),
        *_required(sa.Text, "actor", "role", "via", "address", "claimed_name"),
        *_required(sa.Text, "action", "summary", "subject", "alert", "detail"),
        *_required(sa.LargeBinary, "labels"),
        sa.Column("until_ms", sa.BigInteger),
        *_required(sa.Boolean, "copied", "routed"),
    )
    op.create_index("audit_by_time", "audit", ["at_ms", "number"])
    op.create_index("audit_by_action", "audit", ["action", "at_ms"])
    for column in ("alert", "subject", "copied", "routed"):
        op.create_index(f"audit_by_{column}", "audit", [column])
    actions = """
        SELECT at_ms, actor, action, subject, detail, matchers, episode FROM actions
        LEFT JOIN silences ON silences.id = subject LEFT JOIN alerts ON alerts.id = subject ORDER BY actions.number
    """
    op.bulk_insert(audit, [_entry(row) for row in op.get_bind().execute(sa.text(actions))])
    op.drop_table("actions")


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _entry(row: sa.Row[Any]) -> dict[str, Any]:
    """The name on an action was whatever its author typed. A silence's detail was `MATCHERS until TIME: REASON`."""
    labels, until_ms, detail = json.loads(row.matchers or "{}"), None, row.detail
    if row.episode:
        episode = json.loads(row.episode)
        labels = {"rule": episode["rule"], **dict(episode["labels"])}
    matchers = ", ".join(f"{name}={value}" for name, value in labels.items())
    if found := re.fullmatch(rf"{re.escape(matchers)} until ([\dT:.-]+Z): (.*)", detail, re.DOTALL):
        until_ms, detail = to_milliseconds(datetime.fromisoformat(found[1])), found[2]
    identity = f"{row.at_ms} {row.action} {row.subject}"  # The same in a backup, so that restoring adds none twice.
    return {
        **{name: getattr(row, name) for name in ("at_ms", "actor", "action", "subject")},
        "id": hashlib.blake2b(identity.encode(), digest_size=8).hexdigest(),
        "role": "",
        "via": "unverified",
        "address": "",
        "claimed_name": "",
        "summary": _SUMMARIES[row.action],
        "alert": row.subject if row.action == "acknowledge" else "",
        "detail": detail,
        "labels": json.dumps(labels).encode(),
        "until_ms": until_ms,
        "copied": False,
        "routed": True,
    }
