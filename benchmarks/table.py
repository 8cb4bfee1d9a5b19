"""One measurement beside its peer or its bound, and the table that they make."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """`ours` and `theirs` are costs in `unit`, so less is better. For a fixed bound, the peer is "bound"."""

    what: str
    ours: float
    theirs: float
    unit: str
    peer: str
    target: float | None = None

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    def __str__(self) -> str:
        target = "" if self.target is None else f"{self.target:.2g}x" if self.target < 10 else f"{self.target:.0f}x"
        verdict = "" if self.target is None else "met" if self.ratio >= self.target else "**missed**"
        ours, theirs = (f"{cost:,.0f}" if cost >= 100 else f"{cost:.3g}" for cost in (self.ours, self.theirs))
        return (
            f"| {self.what} | {ours} {self.unit} | {self.peer} | {theirs} {self.unit} "
            f"| {self.ratio:,.2f}x | {target} | {verdict} |"
        )


def print_table(rows: Iterable[Row]) -> None:
    print("| What | Ours | Against | Theirs | Ratio | Target | |\n|---|--:|---|--:|--:|--:|---|")
    for row in rows:
        print(row, flush=True)
