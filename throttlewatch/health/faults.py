"""A fault, and the checks that find faults. Imports no server package, so that any install can check a rules file."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import msgspec

from throttlewatch.notify.markup import escape_error

NEXT_STEP = ". Next step: "


class Fault(msgspec.Struct, frozen=True):
    """`cause` and `next_step` are safe to send as they are. `detail` may quote errors, paths and senders' text.

    It is stored as JSON with the scheduler's progress, so a new field needs a default.
    """

    cause: str
    next_step: str
    detail: str = ""
    labels: tuple[tuple[str, str], ...] = ()
    value: float = 1
    rule: str = ""  # The name of the check that found it.
    since_ms: int = 0
    is_over: bool = False  # Its alert has yet to resolve.

    @property
    def key(self) -> tuple[str, tuple[tuple[str, str], ...]]:
        return self.rule, self.labels

    @property
    def what(self) -> str:
        return f"{self.cause}: {self.detail}" if self.detail else self.cause

    @property
    def summary(self) -> str:
        """For an alert."""
        detail = f": {escape_error(self.detail).rstrip('.')}" if self.detail else ""
        return f"{self.cause}{detail}{NEXT_STEP}{self.next_step}"

    def since(self, since_ms: int) -> "Fault":
        return msgspec.structs.replace(self, since_ms=since_ms)


class HealthEvidence:
    """What one kind of check looks at."""

    def rules_out(self, rule: str) -> bool:
        """Whether finding no fault of this rule means that there is none."""
        return True


@dataclass(frozen=True)
class HealthCheck:
    """A health rule: how to find its faults, and the defaults that a rules file can change."""

    name: str
    evidence: type[HealthEvidence]
    find: Callable[[Any], Iterable[Fault]]
    description: str
    window: str = "30s"
    resolve_after: str = "5m"
    severity: Literal["info", "warning", "critical"] = "warning"
    labels: tuple[str, ...] = ()
    is_blinding: bool = False
    """While it has a fault a breach could go unseen, so `/readyz` fails and the watchdog is not pinged."""
    is_direct: bool = False
    """Its faults stop the scheduler, so they are sent from memory. No rules file or silence changes it."""
    headline: str = ""
    """For the Health page, in place of a cause that the page states elsewhere."""


REGISTRY: dict[str, HealthCheck] = {}
_Find = TypeVar("_Find", bound=Callable[[Any], Iterable[Fault]])


def check(name: str, evidence: type[HealthEvidence], **options: Any) -> Callable[[_Find], _Find]:
    """Make a function from that evidence to faults a health rule. `options` are fields of `HealthCheck`."""

    def register(find: _Find) -> _Find:
        REGISTRY[name] = HealthCheck(name, evidence, find, **options)
        return find

    return register


def some_of(names: Iterable[str], most: int = 5) -> str:
    listed = list(dict.fromkeys(names))
    return ", ".join(listed[:most]) + (" and others" if len(listed) > most else "")
