"""What the remote store missed while it was away: refunds, freed slots, and the failures that were counted here."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.stores.protocol import RemoteStore

MOST_CHARGES = 50_000


class Backlog:
    """Any thread may add while one sends. Every call has a receipt, so sending it twice does no harm."""

    def __init__(self, remote: RemoteStore) -> None:
        self._remote = remote
        self._calls: deque[Callable[[], object]] = deque()
        self._charges: dict[Claim, tuple[bytes, float]] = {}
        """Those not yet sent, which a refund can still cancel here."""

    def add_charges(self, claims: Sequence[Claim], receipt: bytes) -> bool:
        """Returns whether there was room."""
        if len(self._charges) >= MOST_CHARGES:
            return False
        self._charges.update(dict.fromkeys(claims, (receipt, monotonic())))
        return True

    def add_refunds(self, claims: Sequence[Claim], receipt: bytes) -> None:
        if sent := [claim for claim in claims if claim.policy.holds and self._charges.pop(claim, None) is None]:
            self._calls.append(partial(self._remote.give_back, sent, 0, receipt))

    def send(self) -> None:
        """Refunds go first, so that they leave room for the charges. Raises `RedisUnavailable`, and keeps the rest."""
        for _ in range(len(self._charges) + 1):
            while self._calls:
                self._calls[0]()
                self._calls.popleft()
            try:
                claim, (receipt, charged_at) = self._charges.popitem()
            except KeyError:
                return
            if monotonic() - charged_at < claim.policy.period:
                self._calls.append(partial(self._remote.take, [claim], True, receipt))
