"""Two stores as one: a remote store while it answers, and a local one while it does not.

The local store hears every answer, so it carries on from the last known counts, and a refusal that it knows of stands
even if the remote store loses its data.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from secrets import token_hex

from throttlewatch.limiter.algorithms import SECOND_US, microseconds
from throttlewatch.limiter.policies.policy import Claim
from throttlewatch.limiter.stores import mirror
from throttlewatch.limiter.stores.backlog import Backlog
from throttlewatch.limiter.stores.protocol import Answer, GiveBack, LocalStore, RedisUnavailable, RemoteStore
from throttlewatch.limiter.stores.recent_refusals import RecentRefusals, fill
from throttlewatch.limiter.ticker import Ticker

log = logging.getLogger("throttlewatch.limiter")

RECONNECT_SECONDS = 0.25


class FallbackStore:
    is_local = False
    lender = None

    def __init__(self, remote: RemoteStore, local: LocalStore, clock: Callable[[], float]) -> None:
        self._remote, self.local, self._clock = remote, local, clock
        self.name, self.poll_seconds = remote.name, remote.poll_seconds
        self._recovery = Ticker("throttlewatch-fallback", RECONNECT_SECONDS, self._recover)
        self._refusals, self._backlog = RecentRefusals(), Backlog(remote)
        self._away = self._was_away = False

    def take(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        if self._away or not claims:
            return self._take_locally(claims, charge)
        if self._refusals and self._refusals.recall(claims, self._now_us()):
            return None
        asked_at_us, receipt = self.local.update(mirror.find_refusals, None, claims), _new_receipt(claims)
        try:
            answer = self._remote.take(claims, charge, receipt)
        except RedisUnavailable as error:
            self._fall_back(error, claims, receipt)
            return self._take_locally(claims, charge)
        return self._conclude(claims, answer, asked_at_us, receipt, on_loop=False)

    async def atake(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        if self._away or not claims:
            return self._take_locally(claims, charge)
        if self._refusals and self._refusals.recall(claims, self._now_us()):
            return None
        asked_at_us, receipt = self.local.update(mirror.find_refusals, None, claims), _new_receipt(claims)
        try:
            answer = await self._remote.atake(claims, charge, receipt)
        except RedisUnavailable as error:
            self._fall_back(error, claims, receipt)
            return self._take_locally(claims, charge)
        except asyncio.CancelledError:
            if held := [claim for claim in claims if claim.policy.holds]:
                self._start_giving_back(held, 0, receipt, counted=[])
            raise
        return self._conclude(claims, answer, asked_at_us, receipt, on_loop=True)

    def _now_us(self) -> int:
        return microseconds(self._clock())

    def _conclude(
        self, claims: Sequence[Claim], answer: Answer, asked_at_us: int, receipt: bytes, *, on_loop: bool
    ) -> GiveBack | None:
        fill(claims, answer.rows, 0)
        self.local.update(mirror.adopt, (asked_at_us, answer), claims)
        if answer.charged:
            return partial(self._give_back, answer.at_us, receipt, on_loop)
        self._refusals.note(claims, answer.rows, asked_at_us, self._now_us())
        return None

    def _give_back(
        self, taken_at_us: int, receipt: bytes, on_loop: bool, claims: Sequence[Claim]
    ) -> Awaitable[object] | None:
        if slots := [claim for claim in claims if claim.policy.concurrent]:
            self.local.update(mirror.uncount, None, slots)
        counted = [claim for claim in claims if not claim.policy.concurrent]
        if not all(claim.policy.holds for claim in claims):
            self._refusals.clear()
        if self._away:
            self._give_back_later(claims, receipt, counted)
            return None
        if on_loop and _is_on_a_loop():
            return self._start_giving_back(claims, taken_at_us, receipt, counted)
        asked_at_us = self._now_us()
        try:
            answer = self._remote.give_back(claims, taken_at_us, receipt)
        except RedisUnavailable as error:
            self._fall_back(error)
            self._give_back_later(claims, receipt, counted)
        else:
            self.local.update(mirror.adopt, (asked_at_us, answer), claims)
        return None

    def _start_giving_back(
        self, claims: Sequence[Claim], taken_at_us: int, receipt: bytes, counted: Sequence[Claim]
    ) -> Awaitable[object]:
        """`counted` are the claims whose charges the local store has too."""

        def finish(reply: "asyncio.Future[Answer]") -> None:
            if not reply.cancelled() and (error := reply.exception()) is None:
                self.local.update(mirror.adopt, (asked_at_us, reply.result()), claims)
                return
            if not reply.cancelled():
                self._fall_back(error)
            self._give_back_later(claims, receipt, counted)

        asked_at_us, reply = self._now_us(), self._remote.start_giving_back(claims, taken_at_us, receipt)
        reply.add_done_callback(finish)
        return asyncio.gather(reply, return_exceptions=True)

    def _give_back_later(self, claims: Sequence[Claim], receipt: bytes, counted: Sequence[Claim]) -> None:
        self.local.update(mirror.uncount, None, counted)
        self._backlog.add_refunds(claims, receipt)
        self._recovery.start()

    def _take_locally(self, claims: Sequence[Claim], charge: bool) -> GiveBack | None:
        if closed := [claim for claim in claims if claim.policy.config.on_store_error == "refuse"]:
            self.local.take(closed, False)
            for claim in closed:
                claim.wait_us = claim.wait_us or SECOND_US
                claim.remaining, claim.reset_us = 0, claim.wait_us
                charge = charge and not claim.policy.enforced
            claims = [claim for claim in claims if claim not in closed]
        give_back = self.local.take(claims, charge)
        failures = [claim for claim in claims if claim.policy.refundable and not claim.wait_us]
        if give_back is not None and failures and self._backlog.add_charges(failures, receipt := _new_receipt(claims)):
            return partial(self._give_back_locally, give_back, receipt)
        return give_back

    def _give_back_locally(self, give_back: GiveBack, receipt: bytes, claims: Sequence[Claim]) -> None:
        give_back(claims)
        self._backlog.add_refunds([claim for claim in claims if claim.policy.refundable], receipt)

    def _fall_back(self, error: BaseException | None, claims: Sequence[Claim] = (), receipt: bytes = b"") -> None:
        """`claims` got no answer. Redis may have charged them all the same."""
        if not self._away:
            log.warning("Redis is unavailable (%s). Until it is back, this host applies the limits by itself.", error)
        self._away = self._was_away = True
        # Copies, since the local store is about to charge these very claims.
        self._backlog.add_refunds([Claim(claim.policy, claim.key, claim.cost) for claim in claims], receipt)
        self._recovery.start()

    def reset_remote(self, claims: Sequence[Claim], reset_id: str) -> None:
        """Raises `RedisUnavailable`."""
        if self._away:
            raise RedisUnavailable
        try:
            self._remote.reset(claims, f"reset-{reset_id}".encode())
        except RedisUnavailable as error:
            self._fall_back(error)
            raise
        self._refusals.clear()

    def _recover(self) -> None:
        try:
            if was_away := self._away:
                self._remote.reconnect()
            self._backlog.send()
        except RedisUnavailable as error:
            self._fall_back(error)
            return
        if was_away:
            self._away = False
            log.warning("Redis is back, and limits are shared again.")

    def was_degraded(self) -> bool:
        was_away, self._was_away = self._was_away, self._away
        return self.local.was_degraded() or was_away

    def after_fork(self) -> None:
        self._recovery.after_fork()
        self._remote.after_fork()
        self.local.after_fork()
        self._backlog = Backlog(self._remote)
        self._away = self._was_away = False

    def close(self) -> None:
        self._recovery.stop()
        with suppress(RedisUnavailable):
            self._backlog.send()
        self._remote.close()
        self.local.close()
        self._away = False


def _new_receipt(claims: Sequence[Claim]) -> bytes:
    for claim in claims:
        if claim.policy.holds:
            return token_hex(12).encode()
    return b""


def _is_on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:  # The handler runs in a thread.
        return False
    return True
