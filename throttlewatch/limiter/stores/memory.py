"""Counters in this process, and the steps that every store on this host takes with them."""

import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from math import floor
from operator import countOf
from typing import Any

from throttlewatch.limiter.algorithms import State
from throttlewatch.limiter.policies.policy import UNDECIDED, Claim, PolicyRate, Step
from throttlewatch.limiter.stores.degradation import LOSS_SECONDS, Degradation, StoreFault
from throttlewatch.limiter.stores.protocol import Action, Argument, Result

REFUSED = 1
"""The bit of a state's first number which says that its key has been refused."""
FIRST_SWEEP_KEYS = 32_768

_SWEEP_BATCH = 256
_MOST_UNPACKED, _MOST_SCALES = 16_384, 64
_EVICTED = StoreFault(
    "The policy {} has more keys than `max_keys`, so counters that were in use have been evicted",
    "raise `max_keys`, or put a policy by address in front of keys that callers can invent",
    LOSS_SECONDS,
)


def answer(claims: Sequence[Claim], now_us: int, charge: bool) -> bool:
    """Fill in every claim, and charge all of them or none."""
    is_admitted = charge
    for claim in claims:
        claim.taken_at_us, state = now_us, claim.state
        if (remaining := claim.rate.algorithm.take(state if charge else state[:], now_us, claim.cost)) < 0:
            claim.wait_us, is_admitted = -remaining, is_admitted and not claim.policy.enforced
            state[0] |= REFUSED
        elif claim.wait_us:
            claim.wait_us = 0
    for claim in claims:
        if charge and not is_admitted and not claim.wait_us:
            claim.rate.algorithm.give_back(claim.state, now_us, claim.cost)
        claim.remaining, claim.reset_us = claim.rate.algorithm.peek(claim.state, now_us)
    return is_admitted


def go_on(step: Step, key: str, claims: list[Claim] | None, now_us: int, state: State, remaining: int) -> int:
    """After a step has had room: add its claim, and charge the rest. Below 0 if they have been charged nothing."""
    if claims is not None:
        rate = step.rate
        reset_us = rate.algorithm.peek(state, now_us)[1]
        claims.append(Claim(rate.policy, rate, key, step.cost, 0, remaining, reset_us, now_us))
    if (then := step.then) is None:
        return remaining
    later = then.counters.charge(then, key, claims, now_us)[0]
    return later if later < remaining and (then.rate.is_shown or later < 0) else remaining


def _undo(claims: Sequence[Claim], now_us: int, _: None) -> None:
    for claim in claims:
        if claim.cost < 0:
            claim.rate.algorithm.overdraw(claim.state, now_us, -claim.cost)
        else:
            claim.rate.algorithm.give_back(claim.state, claim.taken_at_us, claim.cost)


def _empty(claims: Sequence[Claim], now_us: int, _: None) -> None:
    claims[0].rate.algorithm.clear(claims[0].state)


class MemoryCounters:
    """The states of one counter's keys, at most `max_keys` of them.

    New keys pay for a sweep in small batches, so there is no long pause. If it `packs`, a large table keeps a token
    bucket that is not in use as one number, in a third of the memory.
    """

    def __init__(self, store: "MemoryStore", packs: bool = False) -> None:
        self.states: dict[str, Any] = {}
        self._packs, self._last_key, self._number = packs, "", 0
        self._scales: list[Any] = [None]
        """Those of the packed buckets, whose numbers end in a place here."""
        self.attach(store)
        self._sweep_at = 0
        self._batches: list[list[str]] = []
        """The keys that the sweep under way has yet to look at. Each batch has keys of every age."""

    def attach(self, store: "MemoryStore") -> None:
        self._store, self._lock, self._clock = store, store.lock, store.clock

    def charge(self, step: Step, key: str, claims: list[Claim] | None, now_us: int) -> tuple[int, int]:
        lock, clock = self._lock, self._clock
        try:
            lock.acquire()  # Half the cost of `with`. Inside `try`, as a signal handler may raise right after.
            now_us = now_us or floor(clock() * 1e6 + 0.5)  # `microseconds`, without the call.
            if type(state := self.states.get(key)) is not list:
                state = self.load(step.rate, key, now_us)
            if (remaining := step.rate.algorithm.take(state, now_us, step.cost)) < 0:
                state[0] |= REFUSED
            elif (claims is not None or step.then is not None) and (
                remaining := go_on(step, key, claims, now_us, state, remaining)
            ) < 0:
                step.rate.algorithm.give_back(state, now_us, step.cost)
                return UNDECIDED
            return remaining, now_us
        finally:
            try:  # noqa: SIM105
                lock.release()
            except RuntimeError:  # The wait for it was interrupted.
                pass

    def get(self, key: str) -> State | None:
        state = self.states.get(key)
        return [0, state // _MOST_SCALES, self._scales[state % _MOST_SCALES]] if type(state) is int else state

    def load(self, rate: PolicyRate, key: str, now_us: int) -> State:
        """The key's state, to change in place until the next call."""
        states = self.states
        if self._packs and len(states) > _MOST_UNPACKED:
            last_key, self._last_key = self._last_key, key
            last = states.get(last_key)
            if type(last) is list and not last[0] and (last[2] is self._scales[self._number] or self._find(last[2])):
                states[last_key] = last[1] * _MOST_SCALES + self._number
        if key in states:
            states[key] = state = self.get(key)
            return state  # type: ignore[return-value]
        max_keys = self._store.max_keys
        while (size := len(states)) >= self._sweep_at or (size >= max_keys and not rate.policy.concurrent):
            if not self._batches:
                keys, count = list(states), len(states) // _SWEEP_BATCH + 1
                self._batches = [keys[first::count] for first in range(count)]
            batch = {each: state for each in self._batches.pop() if (state := self.get(each))}
            for each in self._store.to_drop(rate, batch, now_us, len(states) - max_keys + 1):
                del states[each]
            grown = len(states) + _SWEEP_BATCH // 4
            self._sweep_at = grown if self._batches else max(2 * len(states), FIRST_SWEEP_KEYS)
        state = states[key] = rate.algorithm.blank[:]
        return state

    def _find(self, scale: tuple[int, ...]) -> bool:
        """Whether the scale has a place, which is then `_number`. That of a debt gets none."""
        if scale not in self._scales:
            if len(self._scales) == _MOST_SCALES or scale[2] < 0:
                return False
            self._scales.append(scale)
        self._number = self._scales.index(scale)
        self._scales[self._number] = scale  # After a reload it is equal, but not the same.
        return True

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
        self.may_have_files = False

    def configure(self, rates: Collection[PolicyRate], max_keys: int) -> None:
        names = {rate.counter for rate in rates}
        with self.lock:
            for name in [name for name in self.counters if name not in names and "||done|" not in name]:
                self.counters.pop(name).free()
            self.max_keys = max_keys
            self.has_quotas = self._should_keep_quotas and any(rate.is_quota for rate in rates)

    def open(self, rate: PolicyRate) -> Any:
        with self.lock:
            return self.counters.setdefault(rate.counter, MemoryCounters(self, rate.kind == "token_bucket"))

    def update(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result:
        """Run `action` on the states of claims on different counters, while nobody else can read or change them."""
        if not self.may_have_files:
            with self.lock:
                clock = self.clock
                now_us = floor(clock() * 1e6 + 0.5)
                for claim in claims:
                    counters = self.counters.get(claim.rate.counter) or self.open(claim.rate)
                    if self.may_have_files:
                        break
                    claim.state = state = counters.states.get(claim.key)
                    if type(state) is not list:
                        claim.state = counters.load(claim.rate, claim.key, now_us)
                else:
                    return action(claims, now_us, argument)
        return self.update_shared(action, argument, claims)

    def update_shared(self, action: Action[Argument, Result], argument: Argument, claims: Sequence[Claim]) -> Result:
        raise NotImplementedError

    def take(self, claims: Sequence[Claim], charge: bool, blocking: bool = True) -> bool:
        return self.update(answer, charge, claims) if claims else charge

    def give_back(self, claims: Sequence[Claim]) -> None:
        self.update(_undo, None, claims)

    def hand_over(self, claims: Sequence[Claim]) -> None:
        pass

    def abandon(self, claims: Sequence[Claim]) -> None:
        self.give_back([claim for claim in claims if claim.policy.concurrent])

    def reset(self, claims: Sequence[Claim], once: Claim | None) -> bool:
        for claim in claims if once is None or self.take([once], True) else ():
            self.update(_empty, None, [claim])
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
                self.counters[name] = counters
                counters.attach(self)

    def close(self) -> None:
        pass
