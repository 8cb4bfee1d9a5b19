"""Counters in this process, and the steps that every store on this host takes with them."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from math import floor
from operator import countOf
from typing import Any

from throttlewatch.limiter.algorithms import State
from throttlewatch.limiter.policies.policy import Claim, PolicyRate
from throttlewatch.limiter.stores.degradation import LOSS_SECONDS, Degradation, StoreFault
from throttlewatch.limiter.stores.protocol import Action, Argument, Result

REFUSED = 1
"""The bit of a state's first number which says that its key has been refused."""
FIRST_SWEEP_KEYS = 32_768

_SWEEP_BATCH = 256
_EVICTED = StoreFault(
    "The policy {} has more keys than `max_keys`, so counters that were in use have been evicted",
    "raise `max_keys`, or put a policy by address in front of keys that callers can invent",
    LOSS_SECONDS,
)


def answer(claims: Sequence[Claim], now_us: int, charge: bool) -> bool:
    """Fill in every claim, and charge all of them or none."""
    looks = not charge
    for claim in claims:
        algorithm, state = claim.rate.algorithm, claim.state
        remaining = algorithm.take(state[:] if looks else state, now_us, claim.cost)
        claim.wait_us, claim.taken_at_us = 0 if remaining >= 0 else -remaining, now_us
        if remaining < 0:
            charge = charge and not claim.policy.enforced
            state[0] |= REFUSED
        claim.remaining, claim.reset_us = algorithm.peek(state, now_us)
    for claim in () if charge or looks else claims:
        if not claim.wait_us:
            claim.rate.algorithm.give_back(claim.state, now_us, claim.cost)
            claim.remaining, claim.reset_us = claim.rate.algorithm.peek(claim.state, now_us)
    return charge


def _undo(claims: Sequence[Claim], now_us: int, _: None) -> None:
    for claim in claims:
        if claim.cost < 0:
            claim.rate.algorithm.overdraw(claim.state, now_us, -claim.cost)
        else:
            claim.rate.algorithm.give_back(claim.state, claim.taken_at_us, claim.cost)


def _empty(claims: Sequence[Claim], now_us: int, once: Claim | None) -> None:
    if once is None or answer([once], now_us, True):
        for claim in claims:
            if claim is not once:
                claim.rate.algorithm.clear(claim.state)


class MemoryCounters:
    """The states of one counter's keys, at most `max_keys` of them.

    New keys pay for a sweep in small batches, so there is no long pause.
    """

    def __init__(self, store: "MemoryStore") -> None:
        self.states: dict[str, State] = {}
        self._store, self._lock, self._clock = store, store.lock, store.clock
        self._sweep_at = 0
        self._batches: list[list[str]] = []
        """The keys that the sweep under way has yet to look at. Each batch has keys of every age."""

    def charge(self, rate: PolicyRate, key: str, cost: int, claim: Claim | None) -> tuple[int, int]:
        """`answer` for one key, in few steps. Returns what `Algorithm.take` does, and the time."""
        try:
            self._lock.acquire()  # Half the cost of `with`. Inside `try`, as a signal handler may raise right after.
            now_us = floor(self._clock() * 1e6 + 0.5)  # `microseconds`, without the call.
            state = self.states.get(key) or self.add(rate, key, now_us)
            if (remaining := rate.algorithm.take(state, now_us, cost)) < 0:
                state[0] |= REFUSED
            if claim is not None:
                claim.remaining, claim.reset_us = rate.algorithm.peek(state, now_us)
            return remaining, now_us
        finally:
            try:  # noqa: SIM105
                self._lock.release()
            except RuntimeError:  # The wait for it was interrupted.
                pass

    def add(self, rate: PolicyRate, key: str, now_us: int) -> State:
        states, max_keys = self.states, self._store.max_keys
        while (size := len(states)) >= self._sweep_at or (size >= max_keys and not rate.policy.concurrent):
            if not self._batches:
                keys, count = list(states), len(states) // _SWEEP_BATCH + 1
                self._batches = [keys[first::count] for first in range(count)]
            batch = {each: states[each] for each in self._batches.pop() if each in states}
            for each in self._store.to_drop(rate, batch, now_us, len(states) - max_keys + 1):
                del states[each]
            grown = len(states) + _SWEEP_BATCH // 4
            self._sweep_at = grown if self._batches else max(2 * len(states), FIRST_SWEEP_KEYS)
        state = states[key] = rate.algorithm.blank[:]
        return state

    def free(self) -> None:
        """Now, since the policies that lead here may wait long for the garbage collector."""
        self.states, self._batches = {}, []


class MemoryStore:
    """`clock` returns epoch seconds. It is read under the lock, so that the times for a key come in order."""

    def __init__(self, clock: Callable[[], float], *, should_keep_quotas: bool = False) -> None:
        self._should_keep_quotas, self.has_quotas = should_keep_quotas, False
        self._made_at_ms = round(time.time() * 1000)
        self.clock, self.lock = clock, threading.RLock()
        self.counters: dict[str, Any] = {}
        """By the name of the counter. `open` adds one."""
        self.max_keys = FIRST_SWEEP_KEYS
        self.degradation = Degradation()
        self.reports_evictions = True
        self.name, self.poll_seconds = "memory", float("inf")

    def configure(self, rates: Collection[PolicyRate], max_keys: int) -> None:
        names = {rate.counter for rate in rates}
        with self.lock:
            for name in [name for name in self.counters if name not in names and "||done|" not in name]:
                self.counters.pop(name).free()
            self.max_keys = max_keys
            self.has_quotas = self._should_keep_quotas and any(rate.is_quota for rate in rates)

    def open(self, rate: PolicyRate) -> Any:
        with self.lock:
            return self.counters.setdefault(rate.counter, MemoryCounters(self))

    def update(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result:
        """Run `action` on the claims' states, while nobody else can read or change them."""
        with self.lock:
            now_us = floor(self.clock() * 1e6 + 0.5)
            for claim in claims:
                counters = self.counters.get(claim.rate.counter) or self.open(claim.rate)
                if type(counters) is not MemoryCounters:
                    break
                claim.state = counters.states.get(claim.key) or counters.add(claim.rate, claim.key, now_us)
            else:
                return action(claims, now_us, argument)
        return self.update(action, argument, claims)  # A subclass has opened a file, and put its own in place.

    def take(self, claims: Sequence[Claim], charge: bool, blocking: bool = True) -> bool:
        if len(claims) != 1 or not charge:
            return self.update(answer, charge, claims) if claims else charge
        claim = claims[0]
        counters = self.counters.get(claim.rate.counter) or self.open(claim.rate)
        remaining, claim.taken_at_us = counters.charge(claim.rate, claim.key, claim.cost, claim)
        if remaining >= 0 and not claim.wait_us:
            return True
        claim.wait_us = max(0, -remaining)
        return remaining >= 0 or not claim.policy.enforced

    def give_back(self, claims: Sequence[Claim]) -> None:
        self.update(_undo, None, claims)

    def hand_over(self, claims: Sequence[Claim]) -> None:
        pass

    def abandon(self, claims: Sequence[Claim]) -> None:
        self.give_back([claim for claim in claims if claim.policy.concurrent])

    def reset(self, claims: Sequence[Claim], once: Claim | None) -> bool:
        self.update(_empty, once, [once, *claims] if once else claims)
        return True

    def to_drop(self, rate: PolicyRate, states: Mapping[Any, State], now_us: int, excess: int) -> list[Any]:
        """The spent keys and, if they are fewer than `excess`, the third of the others that have used the least.

        Keys that have been refused go last, so a flood of new ones frees nobody. Requests in flight never go.
        """
        used = rate.algorithm.used
        rank = {
            key: (amount := used(state, now_us)) and amount | (state[0] & REFUSED) << 60
            for key, state in states.items()
        }
        ranked, spent = sorted(rank, key=rank.__getitem__), countOf(rank.values(), 0)
        if spent >= excess or spent == len(rank) or rate.policy.concurrent:
            return ranked[:spent]
        if self.reports_evictions:
            self.degradation.report(_EVICTED, rate.policy.name)
        return ranked[: spent + (len(rank) - spent) // 3 + 1]

    def faults(self) -> list[str]:
        return self.degradation.take()

    def quotas_since_ms(self) -> int:
        return self._made_at_ms if self.has_quotas else 0

    def start(self) -> None:
        pass

    def after_fork(self) -> None:
        """The parent's counts stay, but not its requests in flight."""
        self.lock, self.degradation = threading.RLock(), Degradation()
        inherited, self.counters = self.counters, {}
        for name, counters in inherited.items():
            if "|concurrency|" not in name and type(counters) is MemoryCounters:
                self.counters[name] = MemoryCounters(self)
                self.counters[name].states = counters.states

    def close(self) -> None:
        pass
