"""A policy made ready for the request path, the rates at which it can count, and a request's claim on one."""

import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Protocol

from msgspec import Struct

from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.events import ALL_POLICIES, CONTRACT, clip
from throttlewatch.events.overrides import OverrideEntry
from throttlewatch.limiter.algorithms import ALGORITHMS, SECOND_US, State
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.headers import BYTES, TEXT, HeaderForm, MonthHeaders, PolicyHeaders
from throttlewatch.limiter.policies import keys
from throttlewatch.limiter.policies.addresses import Address, Networks
from throttlewatch.limiter.policies.recent_keys import RecentKeys
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.policies.values import MAX_LIMIT, UNLIMITED, Rate, parse_allowance, plan_name
from throttlewatch.limiter.request import Limits

PREFLIGHT = "|preflight"
SLOT_BITS = 32
"""A concurrency slot's id is its process's id, then this many bits."""

_DAY_SECONDS = 86_400
_MOST_PLANS, _LONGEST_PLAN = 256, 256
_NO_TALLY = SimpleNamespace(start_us=0, end_us=0)
_slots = itertools.count()


class Policy:
    def __init__(self, name: str, file: LimiterConfig) -> None:
        self.name, self.header_families = name, file.headers
        self.config = config = file.policies[name]
        mode = config.mode or file.mode
        self.on, self.enforced, self.status = mode != "off", mode == "enforce", config.status
        self.concurrent, self.refundable = config.algorithm == "concurrency", config.count == "failures"
        self.holds = self.concurrent or self.refundable
        self.unit = "" if config.unit.lower() in ("request", "requests") else config.unit
        self.queue = config.queue if self.enforced else 0
        self.immediate = not self.holds and not self.queue
        """Whether one charge is the whole of admitting a request."""
        self.key_kind = "+".join(config.key)
        self.key_of = keys.key_function(config.key, config.match.capture_names)
        self.endpoint = clip(config.match.path or config.match.regex or name)
        """The endpoint of a `hit` outside any request."""
        self.recent_keys = RecentKeys(name, config) if RecentKeys.are_needed(config) else None

        self.rate = self._preflight = PolicyRate(self, config.limit)
        self.by_plan = {plan: PolicyRate(self, limit, plan=plan) for plan, limit in config.plans.items()}
        self.contracts = PolicyRate(self, config.limit, plan=CONTRACT)
        """It only stands for their demand, which would mislead advice on the policy's own limits."""
        self.by_network = [
            (Networks(file.networks[network]), PolicyRate(self, limit, network))
            for network, limit in config.networks.items()
        ]
        if "OPTIONS" not in config.match.methods:
            # Anyone can dress a request as a preflight, so they are not free, only far from any browser's need.
            most = max(limit.amount for limit in (config.limit, *config.networks.values(), *config.plans.values()))
            generous = Rate(min(max(10 * most, 100), MAX_LIMIT), config.limit.period)
            self._preflight = PolicyRate(self, generous, PREFLIGHT)

    def stated_rates(self) -> set["PolicyRate"]:
        """One for each variant."""
        return {self.rate, self._preflight, *(rate for _, rate in self.by_network)}

    def rates(self) -> set["PolicyRate"]:
        """One for each of its counters."""
        stated = self.stated_rates()
        other_kind = "1/second" if self.rate.period == MONTH_SECONDS else "1/month"
        return set({each.counter: each for rate in stated for each in (rate.changed_to(other_kind), rate)}.values())

    def rate_for(
        self,
        address: Address,
        overrides: Sequence[OverrideEntry],
        plan: str | None = None,
        limits: Limits | None = None,
        preflight: bool = False,
    ) -> "PolicyRate":
        """The one place that says which limit a caller has. `overrides` are those in force that name it."""
        if preflight and self._preflight is not self.rate:
            return self._preflight
        rate = self.rate
        for networks, network_rate in self.by_network:
            if address in networks:
                rate = network_rate
                break
        if plan:
            rate = rate.on_plan(plan)
        if limits and (limit := limits.get(self.name)) is not None:
            with suppress(ValueError):  # The engine reports it.
                rate = rate.changed_to(str(limit), is_contract=True)
        for entry in overrides:
            if entry.action == "limit" and entry.policy == self.name:
                return rate.changed_to(entry.limit)
        return rate


class PolicyRate:
    """A policy at one limit. Rates with the same `counter` share what each key has used.

    A named network and preflights have counters apart, as a `variant`. So have a month and any other period.
    """

    def __init__(
        self, policy: Policy, rate: Rate, variant: str = "", parent: "PolicyRate | None" = None, plan: str = ""
    ) -> None:
        config, stated = policy.config, parent or policy.config.limit
        self.policy, self.variant, self.plan = policy, variant, plan
        self.base: PolicyRate = parent.base if parent else self
        """The rate of the policy file under which its demand is reported."""
        self.limit = rate.amount
        self.period: float = rate.period if rate.period and stated.period else stated.period
        self.is_unlimited = self.limit == UNLIMITED
        self.is_shown = policy.enforced and not self.is_unlimited
        """Whether callers are told what remains."""
        self.kind = "month" if self.period == MONTH_SECONDS else config.algorithm
        burst = config.burst if self.kind == "token_bucket" else None
        self.burst = -(-burst * self.limit // config.limit.amount) if burst and not self.is_unlimited else self.limit
        self.algorithm = ALGORITHMS[self.kind](self.limit, round(self.period * SECOND_US), self.burst)
        self.counter = f"{policy.name}|{variant}|{self.kind}|{policy.key_kind}"
        longest = max(limit.period for limit in (rate if variant else config.limit, *config.plans.values()))
        self.is_quota: bool = parent.is_quota if parent else longest >= _DAY_SECONDS and variant != PREFLIGHT
        self.counts_attempts = policy.refundable and "target" in config.key and variant != PREFLIGHT
        self.terms: dict[str, Any] = {"algorithm": config.algorithm, "key_kind": policy.key_kind, "plan": plan}
        self.terms |= {"limit": self.limit % UNLIMITED, "burst": self.burst % UNLIMITED}
        self.terms |= {"period": self.period, "enforced": policy.enforced}
        """What a report of demand depends on."""
        headers = MonthHeaders if self.kind == "month" else PolicyHeaders
        forms: list[HeaderForm[Any]] = [TEXT, BYTES]
        self.headers = {form: headers(form, policy.name, self.algorithm, policy.header_families) for form in forms}
        self._changed: Cache[tuple[str, bool], PolicyRate] = Cache(1024)
        self._on_plan: Cache[str, PolicyRate] = Cache(_MOST_PLANS)

    def on_plan(self, given: str) -> "PolicyRate":
        """A plan that the policy does not list has this limit, and a quota's usage still names it."""
        if (rate := self._on_plan.get(given)) is None:
            rate = (listed := self.policy.by_plan.get(plan := plan_name(given))) or self
            if self.variant if listed else self.is_quota:
                rate = PolicyRate(self.policy, Rate(rate.limit, rate.period), self.variant, self, plan)
            if len(given) <= _LONGEST_PLAN:
                self._on_plan.keep(given, rate)
        return rate

    def changed_to(self, limit: str, is_contract: bool = False) -> "PolicyRate":
        """A caller's own limit. A plain number keeps the period. Raises `ValueError`."""
        if (changed := self._changed.get((limit, is_contract))) is None:
            changed = PolicyRate(self.policy, parse_allowance(limit), self.variant, self, self.plan)
            if is_contract and not self.variant:
                changed.base = self.policy.contracts
            self._changed.keep((limit, is_contract), changed)
        return changed

    def claim(self, key: str, cost: int = 1) -> "Claim":
        if self.policy.concurrent:
            cost = os.getpid() << SLOT_BITS | next(_slots) % 2**SLOT_BITS
        return Claim(self.policy, self, key, cost)


class Claim(Struct, gc=False, eq=False):
    """What a request asks of one policy, at the caller's rate. A store fills in the answer."""

    policy: Policy
    rate: PolicyRate
    key: str
    cost: int
    """Under a concurrency policy, the id of the slot."""
    wait_us: int = 0
    """Above 0 if the policy refuses."""
    remaining: int = 0
    reset_us: int = 0
    taken_at_us: int = 0
    oversize: bool = False
    peak: int = 0
    """The most requests of this key that it saw in flight and waiting, itself included."""
    recorded_at_us: int = 0
    """When it was counted for events, if not at `taken_at_us`."""
    is_final: bool = False
    """It has been settled, refunded or released."""

    # The stores' own.
    state: State = ()  # type: ignore[assignment]
    idempotency_key: bytes = b""
    is_remote: bool = False
    is_on_loop: bool = False


UNDECIDED = -1, 0
"""What `charge` returns when it has charged nothing, and leaves the request to `Store.take`."""


class Counters(Protocol):
    def charge(self, step: "Step", key: str, claims: list[Claim] | None, now_us: int) -> tuple[int, int]:
        """Charge this step and those after it, or none, at `now_us` or else now. Each adds its claim to `claims`.

        Returns the least that remains, or minus the wait if the first step refuses; and the time.
        """


class _Unopened:
    def charge(self, step: "Step", key: str, claims: list[Claim] | None, now_us: int) -> tuple[int, int]:
        return UNDECIDED


UNOPENED = _Unopened()


class Step(Struct):
    """One charge of a shortcut."""

    rate: PolicyRate
    cost: int
    then: "Step | None"
    counters: Counters = UNOPENED


class Shortcut:
    """The rates and costs of an endpoint, where all are `immediate` and a request has one key under them."""

    __slots__ = (
        "_by_plan",
        "charges",
        "endpoint",
        "is_named",
        "key_of",
        "observed_as",
        "rows",
        "step",
        "tallied_keys",
        "tally",
    )

    def __init__(
        self,
        endpoint: str,
        charges: list[tuple[PolicyRate, int]],
        key_of: keys.KeyOf,
        observed_as: str = "",
        is_named: bool = False,
    ) -> None:
        self.endpoint, self.charges, self.key_of, self.observed_as = endpoint, charges, key_of, observed_as
        self.is_named = is_named
        """Whether it is that of a `hit`."""
        names = ALL_POLICIES, observed_as, *[rate.policy.name for rate, _ in charges]
        self.rows = [(name, endpoint) for name in names if name]
        """Those of a snapshot in which its requests count."""
        self._by_plan: Cache[str, Shortcut] = Cache(_MOST_PLANS)
        self.step: Any = None
        """The first, if there is a charge. Those that callers are told of come first."""
        for rate, cost in sorted(charges, key=lambda charge: not charge[0].is_shown)[::-1]:
            self.step = Step(rate, cost, self.step)
        # What the last request found, so that the next need not look it up.
        self.tally: Any = _NO_TALLY
        self.tallied_keys: list[str] = []

    def on_plan(self, plan: str) -> "Shortcut":
        if (found := self._by_plan.get(plan)) is None:
            charges = [(rate.on_plan(plan), cost) for rate, cost in self.charges]
            found = Shortcut(self.endpoint, charges, self.key_of, self.observed_as, self.is_named)
            if len(plan) <= _LONGEST_PLAN:
                self._by_plan.keep(plan, found)
        return found
