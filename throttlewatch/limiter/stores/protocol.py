"""What the engine asks of a store."""

from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from typing import Any, Protocol, TypeVar

from throttlewatch.limiter.policies.policy import Claim, PolicyRate

Argument = TypeVar("Argument")
Result = TypeVar("Result")
Action = Callable[[Sequence[Claim], int, Argument], Result]
"""Works on each claim's `state`, while its store is locked. The second argument is the time in microseconds."""

Taken = bool | Coroutine[Any, Any, bool]
"""Whether the claims were charged; or, if that takes a wait on the event loop, the step that finds out."""


class Store(Protocol):
    """Each store takes and frees its own locks, whatever is raised meanwhile."""

    @property
    def name(self) -> str:
        """Where the counters are, as heartbeats say it."""

    @property
    def poll_seconds(self) -> float:
        """How often a queued request must look for slots that other processes have freed."""

    def configure(self, rates: Collection[PolicyRate], max_keys: int) -> None:
        """Keep the counters of these rates, and free all others."""

    def take(self, claims: Sequence[Claim], charge: bool, blocking: bool) -> Taken:
        """Answer every claim at one instant. If `charge` is set and no enforced policy refuses, charge them."""

    def give_back(self, claims: Sequence[Claim]) -> Awaitable[object] | None:
        """Undo charges of one `take`: of policies that hold, or of others. A negative cost is charged, into debt.

        Where that takes I/O on an event loop, it is under way and may be awaited.
        """

    def hand_over(self, claims: Sequence[Claim]) -> None:
        """Another host may give these back, and this one will not hear of it."""

    def abandon(self, claims: Sequence[Claim]) -> None:
        """A decision was interrupted. Free whatever its claims may hold."""

    def reset(self, claims: Sequence[Claim], once: Claim | None) -> bool:
        """Empty these counters. With `once`, only if that is admitted, so it happens once however many hear of it.

        False if it is done on this host alone. With `once` it must then be asked for again.
        """

    def faults(self) -> list[str]:
        """Why limits have been weaker than the policy file asks, since the last call."""

    def quotas_since_ms(self) -> int:
        """When this host's record of quotas began; 0 if it is not meant to keep one. It may read the disk."""

    def start(self) -> None:
        """Start any thread that `close` or a fork has ended."""

    def after_fork(self) -> None:
        """Forget what belongs to the parent process."""

    def close(self) -> None:
        """Stop threads and close connections. Counters stay."""
