"""Overrides, their changes, and the limiters that follow them."""

from typing import Any

import sqlalchemy as sa
from alembic.operations import Operations


def upgrade(op: Operations) -> None:
    op.create_table(
        "overrides",
        sa.Column("id", sa.Text, primary_key=True),
        *_required(sa.Text, "action", "client", "ip", "target", "service", "policy", "new_limit", "reason"),
        *_required(sa.Text, "created_by", "alert", "rule", "ended_by"),
        *_required(sa.BigInteger, "created_at_ms", "expires_at_ms", "change"),
        *_required(sa.LargeBinary, "reset_keys"),
    )
    op.create_index("overrides_by_expiry", "overrides", ["expires_at_ms"])
    op.create_index("overrides_by_subject", "overrides", ["ip", "client", "target"])
    op.create_table(
        "override_changes",
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        *_required(sa.Text, "nonce", "override"),
        *_required(sa.BigInteger, "at_ms"),
    )
    op.create_table(
        "override_followers",
        sa.Column("source", sa.Text, primary_key=True),
        *_required(sa.Text, "service", "host"),
        *_required(sa.BigInteger, "pid", "change", "seen_at_ms"),
        *_required(sa.LargeBinary, "trusted_proxies", "policies"),
    )


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]
