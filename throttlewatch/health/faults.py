"""What is wrong, in words for whoever is on call."""

from collections.abc import Iterable

import msgspec

NEXT_STEP = ". Next step: "
"""Parts a health alert's summary into the cause and what to do about it."""

BLINDING_RULES = ("clickhouse-unreachable", "ingest-stalled")
"""While one of these has a fault, a breach could go unseen."""


class Fault(msgspec.Struct, frozen=True):
    """`rule` is the health rule that reports it.

    `cause` and `next_step` are our own words, fit for anyone to read. `detail` may name hosts and paths, and quote
    errors and senders' text.
    """

    rule: str
    cause: str
    next_step: str
    detail: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    value: float = 1

    @property
    def what(self) -> str:
        return f"{self.cause}: {self.detail}" if self.detail else self.cause

    @property
    def is_blinding(self) -> bool:
        return self.rule in BLINDING_RULES


def some_of(names: Iterable[str], most: int = 5) -> str:
    listed = list(dict.fromkeys(names))
    return ", ".join(listed[:most]) + (" and others" if len(listed) > most else "")
