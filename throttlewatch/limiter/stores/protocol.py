"""What the engine asks of a store."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from throttlewatch.limiter.policies.policy import Claim

GiveBack = Callable[[Sequence[Claim]], Awaitable[object] | None]
"""Undoes charges. Where that takes I/O on an event loop, it is under way and the result may be awaited."""


class StoreUnavailable(Exception):
    """A store cannot answer. A fallback catches this, so the engine never sees it."""


class Store(Protocol):
    @property
    def name(self) -> str:
        """Where the counters are, as heartbeats say it."""

    @property
    def in_process(self) -> bool:
        """Whether the counters are those of `policy.table`, under the engine's lock. `after_fork` may change this."""

    @property
    def poll_seconds(self) -> float:
        """How often a queued request must look for slots that other processes have freed."""

    def take(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        """Answer every claim at one instant. If `charge` is set and no enforced policy refuses, charge them.

        Returns a way to undo the charges, or None if the request was not admitted. Call it without the engine's lock.
        """

    async def atake(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        """`take` without blocking the event loop on the network."""

    def was_degraded(self) -> bool:
        """Whether limits have been shared less widely than the policy file asks, since the last call."""

    def after_fork(self) -> None:
        """Forget what belongs to the parent process. The engine's lock may be held."""

    def close(self) -> None:
        """Stop threads and close connections. The next request opens them again."""
