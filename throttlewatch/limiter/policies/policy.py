"""A policy made ready for the request path, the rates at which it can count, and a request's claim on one."""

import itertools
import os
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.events import clip
from throttlewatch.events.overrides import OverrideEntry
from throttlewatch.limiter.algorithms import ALGORITHMS, SECOND_US, State
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.headers import BYTES, TEXT, HeaderForm, MonthHeaders, PolicyHeaders
from throttlewatch.limiter.policies import keys
from throttlewatch.limiter.policies.addresses import Address, Networks
from throttlewatch.limiter.policies.recent_keys import RecentKeys
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.policies.values import MAX_LIMIT, Rate, parse_rate

PREFLIGHT = "|preflight"
SLOT_BITS = 32
"""A concurrency slot's id is its process's id, then this many bits."""

_DAY_SECONDS = 86_400
_slots = itertools.count()


class Policy:
    def __init__(self, name: str, file: LimiterConfig) -> None:
        self.name, self.header_families = name, file.headers
        self.config = config = file.policies[name]
        mode = config.mode or file.mode
        self.on, self.enforced, self.status = mode != "off", mode == "enforce", config.status
        self.concurrent, self.refundable = config.algorithm == "concurrency", config.count == "failures"
        self.holds = self.concurrent or self.refundable
        self.queue = config.queue if self.enforced else 0
        self.immediate = not self.holds and not self.queue
        """Whether one charge is the whole of admitting a request."""
        self.key_kind = "+".join(config.key)
        self.key_of = keys.key_function(config.key, config.match.capture_names)
        self.endpoint = clip(config.match.path or config.match.regex or name)
        """The endpoint of a `hit` outside any request."""
        self.recent_keys = RecentKeys(name, config) if RecentKeys.are_needed(config) else None

        self.rate = self._preflight = PolicyRate(self, config.limit)
        self.by_network = [
            (Networks(file.networks[network]), PolicyRate(self, limit, network))
            for network, limit in config.networks.items()
        ]
        if "OPTIONS" not in config.match.methods:
            # Anyone can dress a request as a preflight, so they are not free, only far from any browser's need.
            most = max(limit.amount for limit in (config.limit, *config.networks.values()))
            generous = Rate(min(max(10 * most, 100), MAX_LIMIT), config.limit.period)
            self._preflight = PolicyRate(self, generous, PREFLIGHT)

    def rates(self) -> set["PolicyRate"]:
        """One for each of its counters."""
        stated = {self.rate, self._preflight, *(rate for _, rate in self.by_network)}
        other_kind = "1/second" if self.rate.period == MONTH_SECONDS else "1/month"
        return set({each.counter: each for rate in stated for each in (rate.changed_to(other_kind), rate)}.values())

    def rate_for(self, address: Address, overrides: Sequence[OverrideEntry], preflight: bool = False) -> "PolicyRate":
        """The one place that says which limit a caller has. `overrides` are those in force that name it."""
        if preflight and self._preflight is not self.rate:
            return self._preflight
        rate = self.rate
        for networks, network_rate in self.by_network:
            if address in networks:
                rate = network_rate
                break
        for entry in overrides:
            if entry.action == "limit" and entry.policy == self.name:
                return rate.changed_to(entry.limit)
        return rate


class PolicyRate:
    """A policy at one limit. Rates with the same `counter` share what each key has used.

    A named network and preflights have counters apart, as a `variant`. So have a month and any other period.
    """

    def __init__(self, policy: Policy, rate: Rate, variant: str = "", base: "PolicyRate | None" = None) -> None:
        config = policy.config
        self.policy, self.variant = policy, variant
        self.base: PolicyRate = base or self
        """As the policy file states it."""
        self.limit, self.period = rate
        self.kind = "month" if self.period == MONTH_SECONDS else config.algorithm
        burst = config.burst if self.kind == "token_bucket" else None
        self.burst = -(-(burst or config.limit.amount) * self.limit // config.limit.amount)
        self.algorithm = ALGORITHMS[self.kind](self.limit, round(self.period * SECOND_US), self.burst)
        self.counter = f"{policy.name}|{variant}|{self.kind}|{policy.key_kind}"
        self.is_quota = (base or self).period >= _DAY_SECONDS and variant != PREFLIGHT
        self.counts_attempts = policy.refundable and "target" in config.key and variant != PREFLIGHT
        self.terms: dict[str, Any] = {"algorithm": config.algorithm, "key_kind": policy.key_kind}
        self.terms |= {"limit": self.limit, "period": self.period, "burst": self.burst, "enforced": policy.enforced}
        """What a report of demand depends on."""
        headers = MonthHeaders if self.kind == "month" else PolicyHeaders
        forms: list[HeaderForm[Any]] = [TEXT, BYTES]
        self.headers = {form: headers(form, policy.name, self.algorithm, policy.header_families) for form in forms}
        self._changed: Cache[str, PolicyRate] = Cache(1024)

    def changed_to(self, limit: str) -> "PolicyRate":
        """A caller's own limit. A plain number keeps the period."""
        if (changed := self._changed.get(limit)) is None:
            amount, period = parse_rate(limit)
            rate = Rate(amount, period if period and self.period else self.period)
            changed = self._changed.keep(limit, PolicyRate(self.policy, rate, self.variant, self))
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
    oversize: bool = False
    peak: int = 0
    """The most requests of this key that it saw in flight and waiting, itself included."""

    # The stores' own.
    taken_at_us: int = 0
    state: State = ()  # type: ignore[assignment]
    idempotency_key: bytes = b""
    is_remote: bool = False
    is_on_loop: bool = False


class Shortcut(Struct, eq=False):
    """The rates and costs of an endpoint, where all are `immediate` and a request has one key under them."""

    endpoint: str
    charges: list[tuple[PolicyRate, int]]
    key_of: keys.KeyOf
    observed_as: str = ""

    # What the last request found, so that the next need not look it up.
    counters: Any = None
    tally: Any = None
    tallied_keys: Any = None
