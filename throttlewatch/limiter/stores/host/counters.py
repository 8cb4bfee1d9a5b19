"""One counter's keys in files that processes share, and what this process counts alone when it cannot use them."""

import os
from contextlib import suppress
from hashlib import blake2s
from math import floor

from throttlewatch.limiter.algorithms import Algorithm, State
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.policies.policy import SLOT_BITS, Claim, PolicyRate
from throttlewatch.limiter.stores.degradation import StoreFault
from throttlewatch.limiter.stores.host.directory import CounterDirectory
from throttlewatch.limiter.stores.host.media import DamagedFile
from throttlewatch.limiter.stores.host.server import is_running
from throttlewatch.limiter.stores.host.shared_file import DIGEST_BYTES, SharedMap
from throttlewatch.limiter.stores.memory import REFUSED, MemoryCounters, MemoryStore, answer

SHARDS = 4
"""Keys are spread over this many files, each with its own lock, so that workers seldom wait for each other."""

_UNWRITABLE = StoreFault(
    "The counters cannot be written ({}), so each worker counts by itself what does not fit",
    "make room in /dev/shm and beside the spool, or lower `max_keys`",
)
_MOST_HASHES = 16_384

Hashed = tuple[bytes, int, int]
"""A key's digest, its shard, and the number that chooses its bucket."""


class FileCounters:
    """The files hold digests of keys, never their text. A key that they lack starts as `earlier` has it.

    All but `charge` is called under the store's lock.
    """

    def __init__(
        self,
        store: MemoryStore,
        rate: PolicyRate,
        directory: CounterDirectory,
        earlier: "dict[str, State] | FileCounters",
    ) -> None:
        self._store, self._lock, self._clock = store, store.lock, store.clock
        self.directory, self._earlier, self._are_slots = directory, earlier, rate.policy.concurrent
        self.names, self._algorithm = file_names(rate.counter), rate.algorithm
        self.maps: dict[int, SharedMap | None] = {}
        """By shard. None if it could not be opened."""
        self.hashes: Cache[str, Hashed] = Cache(_MOST_HASHES)
        self._alone = MemoryCounters(store)
        self.unshared: dict[str, tuple[PolicyRate, State]] = {}
        """For each key that this process has counted alone, its state before that."""
        self.is_full = False

    def get(self, key: str) -> State | None:
        """As `earlier` counters, which nobody writes any more."""
        digest, shard, number = self.hash(key)
        with suppress(DamagedFile):
            if (shared := self.maps.get(shard)) and (value := shared.read(digest, number)):
                return self._algorithm.decode(value)
        return None

    def free(self) -> None:
        self.maps, self.hashes, self.unshared = {}, Cache(_MOST_HASHES), {}
        self._alone.free()

    def hash(self, key: str) -> Hashed:
        hashed = blake2s(key.encode("utf-8", "surrogatepass")).digest()
        return self.hashes.keep(key, (hashed[:DIGEST_BYTES], hashed[-5] % SHARDS, int.from_bytes(hashed[-4:]) >> 2))

    def charge(self, rate: PolicyRate, key: str, cost: int, claim: Claim | None) -> tuple[int, int]:
        """As `MemoryCounters.charge`. The few steps serve while all is well and the lock is free."""
        (digest, shard, number), algorithm = self.hashes.get(key) or self.hash(key), rate.algorithm
        with self._lock:
            if (shared := self.maps.get(shard)) and not self._are_slots and key not in self.unshared:
                file = shared.file
                try:
                    is_locked = file.try_lock() or file.try_lock()
                    if is_locked and ((value := shared.get(digest, number)) or not (self._earlier or self.is_full)):
                        now_us, state = floor(self._clock() * 1e6 + 0.5), algorithm.decode(value or algorithm.blank)
                        if (remaining := algorithm.take(state, now_us, cost)) < 0:
                            state[0] |= REFUSED
                        if (new := algorithm.encode(state)) != value and shared.put(new):
                            self._sweep(shared, rate, now_us)
                        if claim is not None:
                            claim.remaining, claim.reset_us = algorithm.peek(state, now_us)
                        return remaining, now_us
                except (OSError, DamagedFile) as error:
                    self.fail(shard, error)
                finally:
                    file.unlock()
        claim = claim or Claim(rate.policy, rate, key, cost)
        self._store.update(answer, True, [claim])
        return -claim.wait_us or claim.remaining, claim.taken_at_us

    def open(self, shard: int) -> SharedMap | None:
        try:
            shared = self.directory.open(self.names[shard], self._store.max_keys // SHARDS)
        except OSError as error:
            self.fail(shard, error)
            shared = None
        self.maps[shard] = shared
        return shared

    def fail(self, shard: int, error: Exception) -> None:
        if isinstance(error, DamagedFile):
            if shared := self.maps.pop(shard, None):
                self.directory.discard(self.names[shard], shared.file.descriptor)
        elif isinstance(error, OSError) and error.errno is None:  # A signal handler's `TimeoutError`.
            raise error
        else:
            self.is_full = True
            self._store.degradation.report(_UNWRITABLE, error)

    def load(self, claim: Claim, hashed: Hashed, shared: SharedMap | None, now_us: int) -> bytes | None:
        """Set the claim's state, and return the file's value. A map that is stuck is not locked."""
        key, algorithm = claim.key, claim.rate.algorithm
        if (unshared := self.unshared.get(key)) and (shared is None or shared.is_stuck or self.is_full):
            claim.state = self._alone.states.get(key) or self._alone.add(claim.rate, key, now_us)
            return None
        value = shared.get(hashed[0], hashed[2], not shared.is_stuck) if shared else None
        is_plain = value and not self._are_slots
        claim.state = state = algorithm.decode(value) if is_plain else self._decode(algorithm, key, value)
        if unshared:
            counted = self._alone.states.get(key) or algorithm.blank
            if list(state[1:]) == list(unshared[1][1:]):
                claim.state = algorithm.decode(counted)
            else:
                algorithm.merge(state, unshared[1], counted, now_us)
        return value

    def save(self, claim: Claim, hashed: Hashed, shared: SharedMap | None, value: bytes | None, now_us: int) -> None:
        key, rate, state = claim.key, claim.rate, claim.state
        if self.unshared and state is self._alone.states.get(key):
            return
        new = rate.algorithm.encode(state)
        is_due = new != value if value else rate.algorithm.used(state, now_us) or self._earlier.get(key)
        if is_due and shared and not shared.is_stuck and (value or not self.is_full):
            try:
                if shared.found[0] is not hashed[0]:
                    shared.get(hashed[0], hashed[2])
                if shared.put(new):
                    self._sweep(shared, rate, now_us)
                is_due = False
            except (OSError, DamagedFile) as error:
                self.fail(hashed[1], error)
                with suppress(OSError):
                    if self.maps.get(hashed[1]) is shared:
                        self._sweep(shared, rate, now_us)
        if is_due:
            if key not in self._alone.states:
                self._alone.add(rate, key, now_us)
            self._alone.states[key], self.unshared[key] = state, (rate, self._decode(rate.algorithm, key, value))
            if len(self.unshared) > 2 * len(self._alone.states) and not self._are_slots:  # A sweep has dropped some.
                self.unshared = {each: self.unshared[each] for each in self._alone.states if each in self.unshared}
        elif key in self.unshared:
            del self.unshared[key]
            self._alone.states.pop(key, None)

    def _decode(self, algorithm: Algorithm, key: str, value: bytes | None) -> State:
        state = algorithm.decode(value or self._earlier.get(key) or algorithm.blank)
        return _without_dead_workers(state) if self._are_slots else state

    def _sweep(self, shared: SharedMap, rate: PolicyRate, now_us: int) -> None:
        def choose(values: dict[int, bytes], excess: int) -> list[int]:
            states = {place: self._decode(rate.algorithm, "", value) for place, value in values.items()}
            return self._store.to_drop(rate, states, now_us, excess)

        max_keys = self._store.max_keys // SHARDS
        if self.is_full or shared.is_sweep_due(max_keys):
            with suppress(DamagedFile):  # The next decision deals with it.
                shared.sweep(max_keys, choose)


def file_names(counter: str) -> list[str]:
    name = blake2s(counter.encode(), digest_size=8).hexdigest()
    return [f"{name}-{shard}" for shard in range(SHARDS)]


def _without_dead_workers(state: State) -> State:
    holders = {slot >> SLOT_BITS for slot in state[1:]} - {os.getpid()}
    if dead := {pid for pid in holders if not is_running(pid, as_this_user=True)}:
        for slot in [slot for slot in state[1:] if slot >> SLOT_BITS in dead]:
            state.remove(slot)
    return state
