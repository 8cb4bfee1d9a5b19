"""Two stores as one: a remote store while it answers, and a local one while it does not."""

import logging
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Protocol

from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.stores.protocol import GiveBack, Store, StoreUnavailable
from throttlewatch.limiter.ticker import Ticker

log = logging.getLogger("throttlewatch.limiter")

PROBE_SECONDS = 1.0


class RemoteStore(Store, Protocol):
    """Its decisions, refunds and probes raise `StoreUnavailable` when it cannot answer."""

    def probe(self) -> None: ...


class FallbackStore:
    in_process = False

    def __init__(self, remote: RemoteStore, local: Store) -> None:
        self._remote, self._local = remote, local
        self.name, self.poll_seconds = remote.name, remote.poll_seconds
        self._prober = Ticker("throttlewatch-fallback", PROBE_SECONDS, self._probe)
        self._away = self._was_away = False

    def take(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        if claims and not self._away:
            try:
                give_back = self._remote.take(claims, charge)
                return give_back and partial(self._give_back, give_back)
            except StoreUnavailable as error:
                self._fall_back(error)
        return self._local.take(claims, charge)

    async def atake(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        if claims and not self._away:
            try:
                give_back = await self._remote.atake(claims, charge)
                return give_back and partial(self._give_back, give_back)
            except StoreUnavailable as error:
                self._fall_back(error)
        return self._local.take(claims, charge)

    def _give_back(self, give_back: GiveBack, claims: Sequence[Claim]) -> Awaitable[object] | None:
        try:
            return give_back(claims)
        except StoreUnavailable as error:
            self._fall_back(error)
            return None

    def _fall_back(self, error: Exception) -> None:
        if not self._away:
            log.warning("Redis is away (%s). Until it is back, each process applies the limits by itself.", error)
        self._away = self._was_away = True
        self._prober.start()

    def _probe(self) -> None:
        if self._away:
            try:
                self._remote.probe()
            except StoreUnavailable:
                return
            self._away = False
            log.warning("Redis is back, and limits are shared again.")

    def was_degraded(self) -> bool:
        was_away, self._was_away = self._was_away, self._away
        return was_away

    def after_fork(self) -> None:
        self._prober.after_fork()
        self._remote.after_fork()
        self._local.after_fork()
        self._away = self._was_away = False

    def close(self) -> None:
        self._prober.stop()
        self._remote.close()
        self._local.close()
        self._away = False
