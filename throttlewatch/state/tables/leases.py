"""Who leads, on PostgreSQL. Leases run on the database's clock, so the hosts' clocks do not matter."""

import sqlalchemy as sa

from throttlewatch.state.schema import Text, metadata

table = sa.Table(
    "leases",
    metadata,
    sa.Column("name", Text, primary_key=True),
    sa.Column("token", sa.BigInteger, nullable=False),  # Rises with each new holder, and so fences off the last.
    sa.Column("expires_at_ms", sa.BigInteger, nullable=False),
    info={"transient": True},
)
_c = table.c
_NOW_MS = sa.cast(sa.extract("epoch", sa.func.clock_timestamp()) * 1000, sa.BigInteger)


def token(db: sa.Connection, name: str) -> int | None:
    """That of the latest holder, or None if there has never been one."""
    return db.execute(sa.select(_c.token).where(_c.name == name)).scalar()


def is_held(db: sa.Connection, name: str) -> bool:
    return bool(db.scalar(sa.select(_c.expires_at_ms > _NOW_MS).where(_c.name == name)))


def acquire(db: sa.Connection, name: str, length_ms: int) -> int | None:
    """A new token, unless the lease is held."""
    if token(db, name) is None:
        db.execute(table.insert().values(name=name, token=0, expires_at_ms=0))
    expired = table.update().where(_c.name == name, _c.expires_at_ms <= _NOW_MS)
    # Not just the next number: a failover may have lost the last, which its holder would go on using.
    taken = expired.values(token=sa.func.greatest(_c.token + 1, _NOW_MS), expires_at_ms=_NOW_MS + length_ms)
    return db.execute(taken.returning(_c.token)).scalar()


def renew(db: sa.Connection, name: str, token: int, length_ms: int) -> bool:
    """Whether the token is still the latest. A length of 0 gives the lease up."""
    own = table.update().where(_c.name == name, _c.token == token)
    return bool(db.execute(own.values(expires_at_ms=_NOW_MS + length_ms)).rowcount)
