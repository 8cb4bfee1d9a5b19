"""A policy made ready for the request path."""

import logging
from collections import OrderedDict
from collections.abc import Container, Sequence
from typing import Any

from msgspec import Struct

from throttlewatch.config.durations import MONTH_SECONDS
from throttlewatch.events import clip
from throttlewatch.limiter.algorithms import SECOND_US, TABLES, CalendarMonth, Table
from throttlewatch.limiter.headers import BYTES, TEXT, MonthHeaders, PolicyHeaders, Spelling
from throttlewatch.limiter.policies import keys
from throttlewatch.limiter.policies.addresses import Address, Networks
from throttlewatch.limiter.policies.schema import LimiterConfig
from throttlewatch.limiter.policies.values import MAX_LIMIT, Rate, parse_rate
from throttlewatch.limiter.request import Request

log = logging.getLogger("throttlewatch.limiter")

PREFLIGHT = "|preflight"
MANY_COUNTERS = 1000
_MOST_WATCHED_COUNTERS = 50_000

Tables = dict[str, Table[Any]]


class Policy:
    """One budget for each key. Named networks and preflights have budgets apart, as variants under the same name."""

    def __init__(
        self,
        name: str,
        file: LimiterConfig,
        tables: Tables,
        in_memory: bool,
        variant: str = "",
        rate: Rate | None = None,
    ) -> None:
        """`tables` holds the counters of earlier policies, by `counter_name`, to carry on with."""
        self.name, self.variant, self.base = name, variant, self
        self._file, self._in_memory = file, in_memory
        self._changed: dict[str, Policy] = {}
        self.config = config = file.policies[name]
        self.limit, self.period = rate or config.limit
        self.period_us = round(self.period * SECOND_US)
        self.burst = -(-(config.burst or config.limit.amount) * self.limit // config.limit.amount)
        self.algorithm, self.status = config.algorithm, config.status
        mode = config.mode or file.mode
        self.on, self.enforced = mode != "off", mode == "enforce"
        self.concurrent, self.refundable = config.algorithm == "concurrency", config.count == "failures"
        self.holds = self.concurrent or self.refundable
        self.counts_attempts = self.refundable and "target" in config.key and variant != PREFLIGHT
        self.queue = config.queue if self.enforced else 0
        self.immediate = in_memory and not self.holds and not self.queue
        """Whether one call to its table is the whole of admitting a request."""

        self.key_kind = "+".join(config.key)
        self.key_of = keys.key_function(config.key, config.match.capture_names)
        self.endpoint = clip(config.match.path or config.match.regex or name)
        """The endpoint of a `hit` outside any request."""
        monthly = self.period == MONTH_SECONDS
        self.counter_name = f"{name}|{variant}|{'month' if monthly else config.algorithm}|{self.key_kind}"
        self.table = tables.get(self.counter_name) or (CalendarMonth if monthly else TABLES[config.algorithm])()
        self.terms: tuple[object, ...] = (self.counter_name, self.limit, self.period, self.burst, self.enforced)
        """What a report of demand depends on."""
        kind = MonthHeaders if monthly else PolicyHeaders
        seconds = (lambda: self.table.period_us / SECOND_US) if monthly else lambda: self.period
        spellings: list[Spelling[Any]] = [TEXT, BYTES]
        self.headers = {each: kind(each, name, self.limit, self.burst, seconds, file.headers) for each in spellings}

        self.counters = Counters(self) if Counters.needed(config.key) and self.period else None
        self.by_network: list[tuple[Networks, Policy]] = []
        self.preflight = self
        if not variant:
            self.by_network = [
                (Networks(file.networks[network]), Policy(name, file, tables, in_memory, network, limit))
                for network, limit in config.networks.items()
            ]
            if "OPTIONS" not in config.match.methods:
                # Anyone can dress a request as a preflight, so they are not free, only far from any browser's need.
                most = max(limit.amount for limit in (config.limit, *config.networks.values()))
                generous = Rate(min(max(10 * most, 100), MAX_LIMIT), self.period)
                self.preflight = Policy(name, file, tables, in_memory, PREFLIGHT, generous)

    def variants(self) -> set["Policy"]:
        return {self, self.preflight, *(policy for _, policy in self.by_network)}

    def with_limit(self, override_id: str, limit: str) -> "Policy":
        """This policy for the callers of one override, on the same counters. Call it with the engine's lock held.

        A plain number keeps the policy's period. A month's counters are apart from any other period's.
        """
        if (changed := self._changed.get(override_id)) is None:
            amount, period = parse_rate(limit)
            rate = Rate(amount, period if period and self.period else self.period)
            changed = Policy(self.name, self._file, {}, self._in_memory, self.variant, rate)
            terms = changed.limit, changed.period_us, changed.burst
            if changed.counter_name == self.counter_name:
                changed.table = self.table.views.get(override_id) or self.table.add_view(override_id, *terms)
            else:
                changed.table.configure(*terms, self.table.max_keys, 0)
            changed.base, changed.counters, self._changed[override_id] = self, self.counters, changed
        return changed

    def end_limits(self, in_force: Container[str], now_us: int) -> None:
        """Forget the limits of every other override. Call it with the engine's lock held."""
        for override_id in [each for each in self.table.views if each not in in_force]:
            self.table.end_view(override_id, now_us)
        self._changed = {name: policy for name, policy in self._changed.items() if name in in_force}

    def for_address(self, address: Address) -> "Policy":
        for networks, policy in self.by_network:
            if address in networks:
                return policy
        return self


class Claim(Struct, gc=False, eq=False):
    """What a request asks of one policy. A store fills in the answer."""

    policy: Policy
    key: str
    cost: int
    wait_us: int = 0
    """Above 0 if the policy refuses."""
    remaining: int = 0
    reset_us: int = 0
    oversize: bool = False
    peak: int = 0
    """The most requests of this key that it saw in flight and waiting, itself included."""


class Shortcut(Struct, eq=False):
    """The policies of an endpoint, with their costs, where all are `immediate` and a request has one key under them."""

    endpoint: str
    charges: list[tuple[Policy, int]]
    key_of: keys.KeyOf
    observed_as: str = ""


class Counters:
    """The keys that each caller has lately used in this process, under a policy that counts captures apart."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._owner_of = keys.key_function(self._owner_parts(policy.config.key), ())
        self._last_used: dict[str, OrderedDict[str, float]] = {}
        self._size = 0
        self._warned_at = float("-inf")

    @staticmethod
    def _owner_parts(key: Sequence[str]) -> list[str]:
        return [part for part in key if part in ("ip", "user", "client", "api_key", "auto")]

    @classmethod
    def needed(cls, key: Sequence[str]) -> bool:
        return 0 < len(cls._owner_parts(key)) < len([part for part in key if part != "target"])

    def note(self, request: Request, address: Address, key: str, now: float) -> None:
        if self._size >= _MOST_WATCHED_COUNTERS:
            self._last_used, self._size = {}, 0
        owner = clip(self._owner_of(request, address, ()) or "")
        used = self._last_used.setdefault(owner, OrderedDict())
        self._size += used.pop(key, None) is None
        used[key] = now
        if len(used) > MANY_COUNTERS:
            oldest = used.popitem(last=False)[1]
            if now - oldest < self._policy.period and now - self._warned_at >= 60:
                self._warned_at = now
                log.warning(
                    "%r holds over %d counters of policy %s; add a policy without captures to bound the total",
                    owner,
                    MANY_COUNTERS,
                    self._policy.name,
                )

    def recent(self, request: Request, address: Address, most: int) -> list[str]:
        return list(self._last_used.get(clip(self._owner_of(request, address, ()) or ""), ()))[-most:]
