"""What the engine asks of a store, and what a fallback asks of its two."""

from asyncio import Future
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from msgspec import Struct

from throttlewatch.limiter.policies.policy import Claim, Policy

GiveBack = Callable[[Sequence[Claim]], Awaitable[object] | None]
"""Undoes charges. Where that takes I/O on an event loop, it is under way and the result may be awaited."""

Argument = TypeVar("Argument")
Result = TypeVar("Result")
Action = Callable[[Sequence[Claim], int, Argument], Result]
"""Works on the claims' keys in their policies' tables. Its second argument is the time in microseconds."""


class RedisUnavailable(Exception):
    """A store cannot answer. A fallback catches this, so the engine never sees it."""


class Lender(Protocol):
    def borrow(self, charges: Sequence[tuple[Policy, int]], key: str) -> None:
        """Take the engine's lock, keep other processes out, and put the key's state in each policy's table."""

    def hand_back(self) -> None:
        """Keep what the tables now hold, and let go of both locks."""


class Store(Protocol):
    @property
    def name(self) -> str:
        """Where the counters are, as heartbeats say it."""

    @property
    def is_local(self) -> bool:
        """Whether this is a `LocalStore`, whose counters the engine may reach in `policy.table`, under its lock."""

    @property
    def lender(self) -> Lender | None:
        """Set where a local store's counters are in the tables only while they are borrowed. A fork may set it."""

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


class LocalStore(Store, Protocol):
    """A store on this host, which always answers."""

    def update(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result:
        """Run `action` with the claims' keys in their tables, while nobody else can read or change them."""


UPHELD = -1
"""In place of what remains: the store had room, but upheld a refusal that the caller knew of."""


class Answer(Struct, gc=False):
    at_us: int
    """On the remote store's clock."""
    rows: Sequence[tuple[int, ...]]
    """For each claim: the wait, what remains, and the time until that grows."""
    charged: bool = False


class RemoteStore(Protocol):
    """A store across the network. It leaves claims as they are, and raises `RedisUnavailable` when it cannot answer.

    A call that failed may yet have run. A `receipt` is a request's random name, under which each of its claims that
    `holds` is charged once and given back once at most, however often and in whichever order the calls arrive.
    """

    name: str
    poll_seconds: float

    def take(self, claims: Sequence[Claim], charge: bool, receipt: bytes) -> Answer:
        """A claim's `wait_us` is a refusal that the caller knows of. It stands unless a refund has made room since."""

    async def atake(self, claims: Sequence[Claim], charge: bool, receipt: bytes) -> Answer: ...

    def give_back(self, claims: Sequence[Claim], taken_at_us: int, receipt: bytes) -> Answer: ...

    def start_giving_back(self, claims: Sequence[Claim], taken_at_us: int, receipt: bytes) -> "Future[Answer]":
        """On the running loop, ahead of that loop's later calls."""

    def reset(self, claims: Sequence[Claim], receipt: bytes) -> None:
        """Empty these counters, unless that has been done under this receipt. No host's refusal of them stands."""

    def reconnect(self) -> None:
        """Find the server anew, and prove that it takes writes."""

    def after_fork(self) -> None: ...

    def close(self) -> None: ...
