"""The one place that decides. Every way into the limiter ends in `shortcut`, or in `decide` or `adecide`."""

import threading
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from math import floor, inf
from typing import Any, cast

from msgspec.structs import replace

from throttlewatch.events import BLOCKED, clip
from throttlewatch.events.overrides import OverrideEntry
from throttlewatch.limiter.admission import Admission, ReadHeader
from throttlewatch.limiter.algorithms import microseconds
from throttlewatch.limiter.decision import Decision
from throttlewatch.limiter.holds import Hold
from throttlewatch.limiter.policies.addresses import Address
from throttlewatch.limiter.policies.hits import HitKey
from throttlewatch.limiter.policies.keys import LONGEST_KEY
from throttlewatch.limiter.policies.matching import MatchedRoute, Policies
from throttlewatch.limiter.policies.override_index import OverrideIndex
from throttlewatch.limiter.policies.paths import EndpointNames
from throttlewatch.limiter.policies.policy import PREFLIGHT, Claim, Shortcut, Tables
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.queues import Queues, Ticket
from throttlewatch.limiter.reporting.misconfigurations import Misconfigurations
from throttlewatch.limiter.reporting.recorder import Recorder
from throttlewatch.limiter.request import Request, read_cost
from throttlewatch.limiter.stores.memory import undo
from throttlewatch.limiter.stores.protocol import GiveBack, LocalStore, Store


class Engine:
    """`lock` guards the counters in memory and the recorder. Unless it `waits`, a queue's requests are refused."""

    def __init__(
        self,
        config: LimiterConfig,
        store: Store,
        recorder: Recorder,
        lock: threading.Lock,
        clock: Callable[[], float],
        *,
        waits: bool = True,
    ) -> None:
        self.store, self.recorder, self.lock, self.clock, self._waits = store, recorder, lock, clock, waits
        self.serving: ContextVar[Admission | None] = ContextVar("throttlewatch_serving", default=None)
        """The outermost admission of the request whose handler is running."""
        self.misconfigurations = Misconfigurations()
        self.overrides = OverrideIndex()
        """Whoever changes it calls `overrides_changed`."""
        self._queues = Queues()
        self._endpoint_names = EndpointNames()
        self._tables: Tables = {}
        self.apply(config)

    def apply(self, config: LimiterConfig) -> None:
        """Put policies in force. One whose name, algorithm and key are as before keeps its counters."""
        policies = Policies(config, self._tables, self.store.is_local, self._endpoint_names, self.overrides)
        with self.lock:
            now_us = microseconds(self.clock()) if self._tables else 0
            for policy in policies.variants():
                policy.table.configure(policy.limit, policy.period_us, policy.burst, config.max_keys, now_us)
            self._tables = {policy.counter_name: policy.table for policy in policies.variants()}
            self.misconfigurations.apply(policies)
            policies.follow_overrides()
            self.policies = policies

    def overrides_changed(self) -> None:
        longest = self.overrides.longest_limits()
        with self.lock:
            self.policies.follow_overrides()
            for policy in self.policies.variants():
                policy.end_limits(self.overrides.by_id, microseconds(self.clock()))
                # A worker that has yet to meet the caller sweeps the shared counters too, and must know the period.
                if (each := longest.get(policy.name)) is not None and policy.variant != PREFLIGHT:
                    policy.with_limit(each.id, each.limit)

    def after_fork(self) -> None:
        """Forget the parent's requests in flight, the one whose handler forked among them."""
        self._queues = Queues()
        self.serving.set(None)
        for policy in self.policies.variants():
            if policy.concurrent:
                policy.table.states.clear()

    def begin(
        self,
        policies: Policies,
        route: MatchedRoute,
        request: Request,
        outer: Admission | None = None,
        header: ReadHeader | None = None,
        raw: Any = None,
    ) -> Admission | None:
        """None for a request that is excluded. If the admission has no `decision` yet, `decide` is next.

        With `outer` it is part of that request, and leaves out the policies that the request has already been put to.
        """
        address = policies.address(request) if request.forwarded_for else policies.addresses[request.ip]
        inspector = self.misconfigurations
        if inspector.samples_due > 0 or (inspector.awaits_user and request.user):
            address = inspector.inspect(policies, route, request, address, header, raw)
        if route.excluded or (policies.excludes_callers and policies.excludes(request, address)):
            return None
        admission = Admission(request, address, route.endpoint, [], header, raw, route.observed_as)
        overrides = self.overrides.find(request, address) if self.overrides.by_id else ()
        if request.endpoint:
            admission.endpoint = clip(request.endpoint)
        elif not overrides and outer is None and request.cost == 1 and not request.preflight:
            shortcut = route.shortcut if request.user or request.client or request.api_key else route.anonymous_shortcut
            key = None if shortcut is None else shortcut.key_of(request, address, ())
            if shortcut is not None and key is not None and len(key) <= LONGEST_KEY:
                admission.decision = self.shortcut(shortcut, key, admission)
                if admission.decision is not None:
                    return admission
        admission.claims, admission.may_queue = policies.claims(route, request, address), route.queues and self._waits
        if outer is not None and not outer.finished:
            admission.join(outer)
            applied = {claim.policy.name for claim in outer.all_claims()}
            admission.claims = [claim for claim in admission.claims if claim.policy.name not in applied]
        if overrides:
            self._override(admission, overrides)
        return admission

    def begin_hit(self, hit: HitKey, cost: int) -> Admission:
        """Inside a request, the request says who the caller is, and which network's limit applies."""
        policy, cost = hit.policy, read_cost(cost)
        admission = Admission(hit.request, hit.address, policy.endpoint, [])
        if (outer := self.serving.get()) is not None and not outer.finished:
            admission.request, admission.address = outer.request, outer.address
            if hit.request.target is not None:
                admission.request = replace(outer.request, target=hit.request.target)
            admission.join(outer)
            if hit.address.number < 0:
                policy = policy.for_address(outer.address)
        if policy.on:
            admission.claims, admission.may_queue = [Claim(policy, hit.key, cost)], policy.queue > 0 and self._waits
        if self.overrides.by_id:
            found = self.overrides.find(hit.request, hit.address)
            if admission.outer is not None:
                found = [*found, *self.overrides.find(admission.request, admission.address)]
            self._override(admission, found)
        return admission

    def is_blocked(self, request: Request) -> bool:
        address = self.policies.address(request)
        blocked_until = _blocked_until(self._own_overrides(address, self.overrides.find(request, address)))
        return blocked_until > self.clock() and not self.policies.excludes(request, address)

    def _own_overrides(self, address: Address, found: Sequence[OverrideEntry]) -> Sequence[OverrideEntry]:
        """A proxy's address names no caller."""
        if address.number >= 0 and (not address.text or self.policies.proxies.trusts(address)):
            return [each for each in found if not each.ip]
        return found

    def _override(self, admission: Admission, found: Sequence[OverrideEntry]) -> None:
        """Refuse a caller who is blocked, and else give it its own limits."""
        now, found = self.clock(), self._own_overrides(admission.address, found)
        if (blocked_until := _blocked_until(found)) > now:
            admission.claims, admission.may_queue = [], False
            self.recorder.record_blocked(admission, microseconds(blocked_until - now))
            admission.decision = Decision(False, 0, BLOCKED, 403, blocked_until - now)
        else:
            self.change_limits(admission.claims, found)

    def change_limits(self, claims: Sequence[Claim], found: Sequence[OverrideEntry]) -> None:
        """Put each claim under the first of these overrides that changes its policy's limit."""
        now = self.clock()
        with self.lock:
            for claim in claims:
                policy = claim.policy
                for each in found:
                    if each.action == "limit" and each.policy == policy.name and policy.variant != PREFLIGHT:
                        if each.expires_at > now and claim.policy is policy:
                            claim.policy = policy.with_limit(each.id, each.limit)
                        elif each.expires_at <= now:
                            policy.end_limits(policy.table.views.keys() - {each.id}, microseconds(now))

    def shortcut(self, shortcut: Shortcut, key: str, asker: Admission | HitKey) -> Decision | None:
        """`decide` for the commonest cases, in one pass. A property test holds the two equal.

        It admits either kind of `asker`, and refuses a `hit`. A request that some policy has no room for is charged
        nothing and gets None, and `decide` is next.
        """
        lender = self.store.lender
        if lender is None:
            self.lock.acquire()
        else:
            lender.borrow(shortcut.charges, key)
        try:
            now_us = floor(self.clock() * 1e6 + 0.5)  # `microseconds`, without the call.
            tally = self.recorder.tally
            if now_us >= tally.end_us or now_us < tally.start_us:
                tally = self.recorder.open(now_us)
            if type(asker) is HitKey:
                policy = asker.policy
                remaining = policy.table.take(key, now_us, 1)
                tally.keys[shortcut].append(key)
                if remaining >= 0:
                    return Decision(True, remaining)
                tally.refused[shortcut] += 1
                self.recorder.add_rejection(asker, -remaining, now_us)
                return Decision(False, 0, policy.name, policy.status, remaining / -1_000_000, policy)
            claims, least = asker.claims, None
            for policy, cost in shortcut.charges:
                remaining = policy.table.take(key, now_us, cost)
                if remaining < 0:
                    for claim in claims:
                        claim.policy.table.give_back(key, now_us, claim.cost)
                    return None
                claims.append(Claim(policy, key, cost, 0, remaining, policy.table.peek(key, now_us)[1]))
                if policy.enforced and (least is None or remaining < least):
                    least = remaining
            asker.shortcut_at_us = now_us
            tally.keys[shortcut].append(key)
            return Decision(True, least)
        finally:
            if lender is None:
                self.lock.release()
            else:
                lender.hand_back()

    def _undo(self, taken_at_us: int, claims: Sequence[Claim]) -> None:
        cast(LocalStore, self.store).update(undo, taken_at_us, claims)

    def decide(self, admission: Admission) -> Decision:
        """Blocks for the store, and while the request waits in a queue."""
        if admission.decision is not None:
            return admission.decision
        claims, charge = _claims_to_take(admission) if admission.request.body_size else (admission.claims, True)
        if not (admission.may_queue and charge):
            return self._conclude(admission, self.store.take(claims, charge))
        ticket = Ticket(self._queues, claims, self.store.poll_seconds)
        try:
            while (
                not (give_back := self.store.take(claims, ticket.is_next())) and (pause := ticket.pause()) is not None
            ):
                ticket.sleep(pause)
        finally:
            ticket.leave()
        return self._conclude(admission, give_back)

    async def adecide(self, admission: Admission, on_queued: Callable[[], object] | None = None) -> Decision:
        """`decide` for an event loop. A request that is cancelled in a queue is counted, but not as refused."""
        if admission.decision is not None:
            return admission.decision
        claims, charge = _claims_to_take(admission) if admission.request.body_size else (admission.claims, True)
        if not (admission.may_queue and charge):
            return self._conclude(admission, await self.store.atake(claims, charge))
        ticket = Ticket(self._queues, claims, self.store.poll_seconds)
        try:
            while not (give_back := await self.store.atake(claims, ticket.is_next())):
                if (pause := ticket.pause()) is None:
                    break
                if on_queued is not None:
                    on_queued()
                await ticket.asleep(pause)
        except BaseException:
            self.recorder.record(admission, None, 0)
            raise
        finally:
            ticket.leave()
        return self._conclude(admission, give_back)

    def _conclude(self, admission: Admission, give_back: GiveBack | None) -> Decision:
        claims = admission.claims
        if give_back is None:
            refusing, status = _refusing(claims)
            self.recorder.record(admission, refusing, status)
            (admission.outer or admission).refused = True
            decision = Decision(False, refusing.remaining, refusing.policy.name, status, refusing.wait_us / 1e6, claims)
        else:
            asked = self.recorder.record(admission, None, 200)
            held, remaining = [], None
            for claim in claims:
                policy = claim.policy
                if policy.enforced and (remaining is None or claim.remaining < remaining):
                    remaining = claim.remaining
                if policy.holds:
                    held.append(claim)
                if policy.counters is not None:
                    with self.lock:
                        policy.counters.note(admission.request, admission.address, claim.key, self.clock())
            hold = Hold(held, give_back, asked, self._queues, self.lock) if held else None
            if hold is not None and hold.outcomes:
                self.recorder.record_attempts(admission, hold)
            admission.give_back, decision = give_back, Decision(True, remaining, None, 200, 0.0, (), hold)
        admission.decision = decision
        return decision

    def add_route(self, admission: Admission) -> list[Awaitable[object]]:
        """Make a decided admission of the route's own policy part of its request's, charged to all or to none.

        If it was refused, the earlier charges go back, and the refusal tells of those policies too. Returns what is
        under way on the event loop.
        """
        outer, decision, pending = admission.outer, admission.decision, []
        if outer is None or decision is None:
            return []
        if not decision.allowed:
            for earlier in (outer, *outer.routes):
                charged = [claim for claim in earlier.claims if not claim.wait_us and not claim.oversize]
                if earlier.decision is not None and earlier.decision.hold is not None:
                    pending.append(earlier.decision.hold.cancel())
                if earlier.shortcut_at_us is not None:
                    earlier.give_back, earlier.shortcut_at_us = partial(self._undo, earlier.shortcut_at_us), None
                if earlier.give_back is not None and (spent := [claim for claim in charged if not claim.policy.holds]):
                    pending.append(earlier.give_back(spent))
                    self._queues.wake(spent)
                earlier.give_back = None
                for claim in charged:
                    claim.remaining += 1 if claim.policy.concurrent else claim.cost
            decision.claims = [*outer.all_claims(), *admission.claims]
        outer.routes = [*outer.routes, admission]
        return [each for each in pending if each is not None]


def _blocked_until(found: Sequence[OverrideEntry]) -> float:
    return max((each.expires_at for each in found if each.action == "block"), default=-inf)


def _refusing(claims: list[Claim]) -> tuple[Claim, int]:
    """The enforced policy with the longest wait, or else one whose cap the body is over; and the status."""
    refusing = None
    for claim in claims:
        if claim.policy.enforced and claim.wait_us > (refusing.wait_us if refusing else 0):
            refusing = claim
    if refusing is not None:
        return refusing, refusing.policy.status
    return next(claim for claim in claims if claim.oversize and claim.policy.enforced), 413


def _claims_to_take(admission: Admission) -> tuple[list[Claim], bool]:
    """The claims to put to the store, and whether it may charge them. A body over a cap is charged nothing."""
    if any(claim.oversize and claim.policy.enforced for claim in admission.claims):
        return admission.claims, False
    return [claim for claim in admission.claims if not claim.oversize], True
