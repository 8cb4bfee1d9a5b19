"""The one place that decides. Every way into the limiter but a plain `hit` ends in `decide` or `adecide`."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from math import inf
from typing import Any

from msgspec.structs import replace

from throttlewatch.events import BLOCKED, MAX_COUNT, clip
from throttlewatch.events.overrides import OverrideEntry
from throttlewatch.limiter.admission import Admission, ReadHeader
from throttlewatch.limiter.algorithms import microseconds
from throttlewatch.limiter.coroutines import run_blocking
from throttlewatch.limiter.decision import Decision
from throttlewatch.limiter.holds import Hold, Pending, finalize
from throttlewatch.limiter.policies.hits import HitKey
from throttlewatch.limiter.policies.keys import LONGEST_KEY
from throttlewatch.limiter.policies.matching import MatchedRoute, Policies
from throttlewatch.limiter.policies.override_index import OverrideIndex
from throttlewatch.limiter.policies.paths import EndpointNames
from throttlewatch.limiter.policies.policy import UNOPENED, Claim, Shortcut
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.queues import Queues, Ticket
from throttlewatch.limiter.reporting.misconfigurations import Misconfigurations
from throttlewatch.limiter.reporting.recorder import Recorder
from throttlewatch.limiter.request import Cost, Limits, Request, read_cost
from throttlewatch.limiter.stores.memory import MemoryStore
from throttlewatch.limiter.stores.protocol import Store, Taken

OnQueued = Callable[[], object] | None


class Engine:
    """The store and the recorder take their own locks. Unless it `waits`, a queue's requests are refused."""

    def __init__(
        self, config: LimiterConfig, store: Store, recorder: Recorder, clock: Callable[[], float], *, waits: bool = True
    ) -> None:
        self.store, self.recorder, self.clock, self._waits = store, recorder, clock, waits
        self.serving: ContextVar[Admission | None] = ContextVar("throttlewatch_serving", default=None)
        """The outermost admission of the request whose handler is running."""
        self.misconfigurations = Misconfigurations(lambda: self.clock())
        self.overrides = OverrideIndex()
        """Whoever changes it calls `policies.follow_overrides`."""
        self.queues = Queues()
        self._endpoint_names = EndpointNames()
        self.apply(config)

    def apply(self, config: LimiterConfig) -> None:
        """Put policies in force. One whose name, algorithm and key are as before keeps its counters."""
        policies = Policies(config, self.overrides, self._endpoint_names, isinstance(self.store, MemoryStore))
        self.misconfigurations.apply(policies)
        self.store.configure([rate for policy in policies.by_name.values() for rate in policy.rates()], config.max_keys)
        self.policies = policies
        policies.follow_overrides()  # They may have changed meanwhile.

    def rewire(self, store: Store, recorder: Recorder, clock: Callable[[], float]) -> None:
        self.store, self.recorder, self.clock = store, recorder, clock
        self.apply(self.policies.config)

    def after_fork(self) -> None:
        """Forget the parent's requests in flight, the one whose handler forked among them."""
        self.queues = Queues()
        self.serving.set(None)
        self.policies.forget_shortcuts()

    def begin(
        self,
        policies: Policies,
        route: MatchedRoute,
        request: Request,
        outer: Admission | None = None,
        header: ReadHeader | None = None,
        raw: Any = None,
    ) -> Any:
        """An `Admission`, or None for a request that is excluded. If it has no `decision` yet, `decide` is next.

        With no `header` there is no response to add to, and it may give just the `Decision`.
        With `outer` it is part of that request, and leaves out the policies that the request has already been put to.
        """
        address = policies.address(request) if request.forwarded_for else policies.addresses[request.ip]
        inspector = self.misconfigurations
        if inspector.samples_due > 0 or (inspector.awaits_user and request.user):
            address = inspector.inspect(route, request, address, header, raw)
        if route.excluded or (policies.excludes_callers and policies.excludes(request, address)):
            return None
        overrides = self.overrides.find(request, address) if self.overrides.by_id else ()
        if request.limits or request.cost != 1:
            inspector.inspect_terms(request.limits, request.cost)
        elif not (overrides or outer or request.endpoint or request.preflight or request.is_unidentified):
            shortcut = route.shortcut if request.user or request.client or request.api_key else route.anonymous_shortcut
            key_of = None if shortcut is None else shortcut.key_of
            if shortcut and key_of and (key := key_of(request, address, ())) and len(key) <= LONGEST_KEY:
                # `decide` for the commonest case, with less to write down. A property test holds the two equal.
                if request.plan:
                    shortcut = shortcut.on_plan(request.plan)
                claims: list[Claim] = []
                if (step := shortcut.step) is None:
                    remaining, now_us = 0, microseconds(self.clock())
                else:
                    remaining, now_us = step.counters.charge(step, key, claims if header else None, 0)
                if remaining >= 0:
                    if (tally := shortcut.tally).start_us <= now_us < tally.end_us:
                        shortcut.tallied_keys.append(key)  # `count`, without the call.
                    else:
                        self.recorder.count(shortcut, key, now_us)
                    shown = remaining if step is not None and step.rate.is_shown else None
                    decision = Decision(True, shown, claims or shortcut, self, now_us, key)
                    if header is None:
                        return decision
                    return Admission(request, address, route.endpoint, claims, header, raw, route.observed_as, decision)
                if not now_us:
                    self.open_counters(shortcut)
                elif step.then is None and step.cost == 1:
                    claims.append(Claim(step.rate.policy, step.rate, key, 1, -remaining))
                    admission = Admission(request, address, route.endpoint, claims, header, raw, route.observed_as)
                    self._conclude(admission, not step.rate.policy.enforced)
                    return admission
        endpoint = clip(request.endpoint) if request.endpoint else route.endpoint
        admission = Admission(request, address, endpoint, [], header, raw, route.observed_as)
        if outer is not None and not outer.finished:
            admission.join(outer)
        if overrides and self._blocks(admission, overrides := policies.in_force(overrides, address, self.clock())):
            return admission
        admission.claims = policies.claims(route, request, address, overrides)
        admission.may_queue = route.queues and self._waits
        if admission.outer is not None:
            applied = {claim.policy.name: claim for claim in admission.outer.all_claims()}
            names = [claim.policy.name for claim in admission.claims]
            admission.earlier = [applied[name] for name in names if name in applied and not applied[name].policy.holds]
            admission.claims = [claim for claim in admission.claims if claim.policy.name not in applied]
        return admission

    def open_counters(self, shortcut: Shortcut) -> None:
        step = shortcut.step
        while step is not None:
            if step.counters is UNOPENED:
                step.counters = self.store.open(step.rate)  # type: ignore[attr-defined]
            step = step.then

    def begin_hit(self, hit: HitKey, cost: Cost, limits: Limits | None = None, records: bool = True) -> Admission:
        """Inside a request, the request says who the caller is, and gives its network, plan and contract."""
        rate, policy = hit.rate, hit.rate.policy
        if type(cost) is not int or not 0 < cost <= MAX_COUNT:
            cost = read_cost(cost)
        admission = Admission(hit.request, hit.address, policy.endpoint, [])
        admission.is_named = True
        if limits or not isinstance(cost, int):
            self.misconfigurations.inspect_terms(limits, cost)
            cost = cost if isinstance(cost, int) else cost.get(policy.name, 1)
        if (outer := self.serving.get()) is not None and not outer.finished:
            admission.request, admission.address, limits = outer.request, outer.address, limits or outer.request.limits
            if hit.request.target is not None:
                admission.request = replace(outer.request, target=hit.request.target)
            if hit.request.plan is not None:
                admission.request = replace(admission.request, plan=hit.request.plan)
            admission.join(outer)
        overrides: Sequence[OverrideEntry] = ()
        if self.overrides.by_id:
            overrides = self.overrides.find(hit.request, hit.address)
            if admission.outer is not None:
                overrides = [*overrides, *self.overrides.find(admission.request, admission.address)]
            overrides = self.policies.in_force(overrides, admission.address, self.clock())
        if not (overrides and self._blocks(admission, overrides, records)) and policy.on:
            if overrides or limits or outer is not None:
                address = hit.address if hit.address.number >= 0 else admission.address
                rate = policy.rate_for(address, overrides, admission.request.plan, limits)
            admission.claims, admission.may_queue = [rate.claim(hit.key, cost)], policy.queue > 0 and self._waits
        return admission

    def _blocks(self, admission: Admission, overrides: Sequence[OverrideEntry], records: bool = True) -> bool:
        """Refuse a caller who is blocked."""
        wait = max((each.expires_at for each in overrides if each.action == "block"), default=-inf) - self.clock()
        if wait > 0:
            admission.decision = Decision(False, 0, policy=BLOCKED, status=403, retry_after=wait)
            if records:
                self.recorder.record_other(admission, BLOCKED, 403, microseconds(wait))
        return wait > 0

    async def peek(self, hit: HitKey, cost: Cost, limits: Limits | None, blocking: bool) -> Decision:
        admission = self.begin_hit(hit, cost, limits, records=False)
        if admission.decision is not None or not hit.rate.policy.enforced:
            return Decision(True) if admission.decision is None else admission.decision
        if type(taken := self.store.take(admission.claims, False, blocking)) is not bool:
            await taken
        [claim] = admission.claims
        if not claim.wait_us:
            return Decision(True, claim.remaining if claim.rate.is_shown else None)
        return _refusal([claim], claim, claim.policy.status)

    def reset(self, hit: HitKey) -> None:
        if not (policy := hit.rate.policy).concurrent:
            self.store.reset(claims := [rate.claim(hit.key) for rate in policy.rates()], None)
            self.queues.wake(claims)

    def decide(self, admission: Admission) -> Decision:
        """Blocks for the store, and while the request waits in a queue."""
        if admission.decision is not None:
            return admission.decision
        try:
            taken = self._take(admission, True, None)
            return self._conclude(admission, taken if type(taken) is bool else run_blocking(taken))
        except BaseException:
            self.store.abandon(admission.claims)
            raise

    async def adecide(self, admission: Admission, on_queued: OnQueued = None) -> Decision:
        """`decide` for an event loop."""
        if admission.decision is not None:
            return admission.decision
        try:
            taken = self._take(admission, False, on_queued)
            return self._conclude(admission, taken if type(taken) is bool else await taken)
        except BaseException:
            self.store.abandon(admission.claims)
            raise

    def _take(self, admission: Admission, blocking: bool, on_queued: OnQueued) -> Taken:
        claims = admission.claims
        if admission.request.body_size:  # A body over a cap is charged nothing.
            if any(claim.oversize and claim.policy.enforced for claim in claims):
                return self.store.take(claims, False, blocking)
            claims = [claim for claim in claims if not claim.oversize]
        if admission.may_queue:
            return self._take_in_turn(admission, claims, blocking, on_queued)
        return self.store.take(claims, True, blocking)

    async def _take_in_turn(
        self, admission: Admission, claims: list[Claim], blocking: bool, on_queued: OnQueued
    ) -> bool:
        """A request that is cancelled in a queue is counted, but not as refused."""
        ticket = Ticket(self.queues, claims, self.store.poll_seconds)
        try:
            while True:
                taken = self.store.take(claims, ticket.is_next(), blocking)
                taken = taken if type(taken) is bool else await taken
                if taken or (pause := ticket.pause()) is None:
                    ticket.leave()
                    return taken
                if on_queued is not None:
                    on_queued()
                await ticket.sleep(pause, blocking)
        except BaseException:
            ticket.leave()
            self.recorder.record(admission, None, 0)
            raise

    def _conclude(self, admission: Admission, is_admitted: bool) -> Decision:
        claims = admission.claims
        if not is_admitted:
            refusing, status = _refusing(claims)
            self.recorder.record(admission, refusing, status)
            (admission.outer or admission).refused = True
            decision = _refusal(claims, refusing, status)
        else:
            asked = self.recorder.record(admission, None, 200)
            held, remaining = [], None
            for claim in claims:
                policy = claim.policy
                if claim.rate.is_shown and (remaining is None or claim.remaining < remaining):
                    remaining = claim.remaining
                if policy.holds:
                    held.append(claim)
                if policy.recent_keys is not None:
                    policy.recent_keys.note(admission.request, admission.address, claim.key, self.clock())
            hold = Hold(held, self, asked) if held else None
            if hold is not None and hold.outcomes:
                self.recorder.record_attempts(admission, hold)
            claims = [*claims, *admission.earlier] if admission.earlier else claims
            decision = Decision(True, remaining, claims, self, 0, "", None, 200, 0.0, hold, admission.is_named)
        admission.decision = decision
        return decision

    def add_inner(self, outer: Admission, admission: Admission, decision: Decision) -> Pending:
        """Make a decided admission of the route's own policy part of its request's, charged to all or to none.

        If it was refused, the earlier charges go back, and the refusal tells of those policies too. Returns what is
        under way on the event loop.
        """
        pending: Pending = []
        if not decision.allowed:
            for earlier in (outer, *outer.inner):
                if not earlier.decision or earlier.is_undone:
                    continue
                earlier.is_undone = True
                if earlier.decision.hold is not None:
                    pending += earlier.decision.hold.cancel() or ()
                pending += finalize(self, dict.fromkeys(earlier.claims, 0), {}) or ()
                for claim in earlier.claims:
                    if not claim.wait_us and not claim.oversize:
                        claim.remaining += 1 if claim.policy.concurrent else claim.cost
            decision.claims = [*outer.all_claims(), *admission.claims]
        outer.inner = [*outer.inner, admission]
        return pending


def _refusal(claims: list[Claim], refusing: Claim, status: int) -> Decision:
    return Decision(
        False, refusing.remaining, claims, None, 0, "", refusing.policy.name, status, refusing.wait_us / 1e6
    )


def _refusing(claims: list[Claim]) -> tuple[Claim, int]:
    """The enforced policy with the longest wait, or else one whose cap the body is over; and the status."""
    refusing = None
    for claim in claims:
        if claim.policy.enforced and claim.wait_us > (refusing.wait_us if refusing else 0):
            refusing = claim
    if refusing is not None:
        return refusing, refusing.policy.status
    return next(claim for claim in claims if claim.oversize and claim.policy.enforced), 413
