"""One counter's keys in files that processes share, and what this process counts alone when it cannot use them."""

import os
from contextlib import suppress
from functools import partial
from hashlib import blake2s
from math import floor
from struct import Struct

from throttlewatch.limiter.algorithms import Algorithm, State, microseconds
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.policies.policy import SLOT_BITS, UNDECIDED, Claim, PolicyRate, Step
from throttlewatch.limiter.stores.degradation import StoreFault
from throttlewatch.limiter.stores.host.directory import CounterDirectory
from throttlewatch.limiter.stores.host.media import DamagedFile
from throttlewatch.limiter.stores.host.server import is_running
from throttlewatch.limiter.stores.host.shared_file import DIGEST_BYTES, SharedMap
from throttlewatch.limiter.stores.memory import REFUSED, MemoryCounters, MemoryStore, go_on

SHARDS = 4
"""Keys are spread over this many files, each with its own lock, so that workers seldom wait for each other."""

_UNWRITABLE = StoreFault(
    "The counters cannot be written ({}), so each worker counts by itself what does not fit",
    "make room in /dev/shm and beside the spool, or lower `max_keys`",
)
_HASH = Struct(f">{DIGEST_BYTES}s11xBI")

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
        earlier: "dict[str, State] | MemoryCounters | FileCounters",
        hashes: Cache[str, Hashed],
    ) -> None:
        self._store, self._lock, self._clock = store, store.lock, store.clock
        self.directory, self._earlier, self.are_slots = directory, earlier, rate.policy.concurrent
        self.names, self._algorithm = file_names(rate.counter), rate.algorithm
        self.maps: dict[int, SharedMap | None] = {}
        """By shard. None if it could not be opened."""
        self.hashes = hashes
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
        self.maps, self.unshared = {}, {}
        self._alone.free()

    def hash(self, key: str) -> Hashed:
        digest, shard, number = _HASH.unpack(blake2s(key.encode("utf-8", "surrogatepass")).digest())
        return self.hashes.keep(key, (digest, shard % SHARDS, number >> 2))

    def charge(self, step: Step, key: str, claims: list[Claim] | None, now_us: int) -> tuple[int, int]:
        """It serves while all is well and the lock is free."""
        digest, shard, number = self.hashes.get(key) or self.hash(key)
        lock, file, remaining = self._lock, None, None
        try:
            lock.acquire()
            if (shared := self.maps.get(shard)) is None or key in self.unshared:
                return UNDECIDED
            file, algorithm = shared.file, step.rate.algorithm
            clock, decode, encode = self._clock, algorithm.decode, algorithm.encode  # Locals are called faster.
            if not (file.try_lock() or file.try_lock() or file.try_lock()):
                return UNDECIDED
            if not (value := shared.get(digest, number)) and (self._earlier or self.is_full):
                return UNDECIDED
            now_us, state = now_us or floor(clock() * 1e6 + 0.5), decode(value or algorithm.blank)
            if (remaining := algorithm.take(state, now_us, step.cost)) < 0:
                state[0] |= REFUSED
            elif (claims is not None or step.then is not None) and (
                remaining := go_on(step, key, claims, now_us, state, remaining)
            ) < 0:
                return UNDECIDED
            if (new := encode(state)) != value and shared.put(new):
                self._sweep(shared, step.rate, now_us)
        except (OSError, DamagedFile) as error:
            self.fail(shard, error)
            if remaining is None:
                return UNDECIDED
            self._count_alone(step.rate, key, state, value, now_us)
        finally:
            try:
                if file is not None:
                    unlock = file.unlock
                    unlock()
            finally:
                try:  # noqa: SIM105
                    lock.release()
                except RuntimeError:  # The wait for it was interrupted.
                    pass
        return remaining, now_us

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

    def load(self, claim: Claim, shared: SharedMap | None, value: bytes | None) -> None:
        """Set the claim's state from the file's value, and from what this process knows besides."""
        key, algorithm = claim.key, claim.rate.algorithm
        if (unshared := self.unshared.get(key)) and (shared is None or shared.is_stuck or self.is_full):
            claim.state = self._alone.load(claim.rate, key, microseconds(self._clock()))
            return
        claim.state = state = self._decode(algorithm, key, value)
        if unshared:
            counted = self._alone.states.get(key) or algorithm.blank
            if list(state[1:]) == list(unshared[1][1:]):
                claim.state = algorithm.decode(counted)
            else:
                algorithm.merge(state, unshared[1], counted, microseconds(self._clock()))

    def save(self, claim: Claim, hashed: Hashed, shared: SharedMap | None, value: bytes | None, now_us: int) -> None:
        key, rate, state = claim.key, claim.rate, claim.state
        if self.unshared and state is self._alone.states.get(key):
            return
        encode = rate.algorithm.encode
        new = encode(state)
        is_due = new != value if value else rate.algorithm.used(state, now_us) or self._earlier.get(key)
        if is_due and shared is not None and not shared.is_stuck and (value or not self.is_full):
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
            self._count_alone(rate, key, state, value, now_us)
        elif key in self.unshared:
            del self.unshared[key]
            self._alone.states.pop(key, None)

    def _count_alone(self, rate: PolicyRate, key: str, state: State, value: bytes | None, now_us: int) -> None:
        self._alone.load(rate, key, now_us)
        self._alone.states[key], self.unshared[key] = state, (rate, self._decode(rate.algorithm, key, value))
        if len(self.unshared) > 2 * len(self._alone.states) and not self.are_slots:  # A sweep has dropped some.
            self.unshared = {each: self.unshared[each] for each in self._alone.states if each in self.unshared}

    def _decode(self, algorithm: Algorithm, key: str, value: bytes | None) -> State:
        state = algorithm.decode(value or self._earlier.get(key) or algorithm.blank)
        return _without_dead_workers(state) if self.are_slots else state

    def _sweep(self, shared: SharedMap, rate: PolicyRate, now_us: int) -> None:
        max_keys = self._store.max_keys // SHARDS
        if self.is_full or shared.is_sweep_due(max_keys):
            with suppress(DamagedFile):  # The next decision deals with it.
                shared.sweep(max_keys, partial(self._choose, rate, now_us))

    def _choose(self, rate: PolicyRate, now_us: int, values: dict[int, bytes], excess: int) -> list[int]:
        decode = partial(self._decode, rate.algorithm, "") if self.are_slots else rate.algorithm.decode
        return self._store.to_drop(rate, dict(zip(values, map(decode, values.values()), strict=True)), now_us, excess)


def file_names(counter: str) -> list[str]:
    name = blake2s(counter.encode(), digest_size=8).hexdigest()
    return [f"{name}-{shard}" for shard in range(SHARDS)]


def _without_dead_workers(state: State) -> State:
    if len(state) == 1:
        return state
    holders = {slot >> SLOT_BITS for slot in state[1:]} - {os.getpid()}
    if dead := {pid for pid in holders if not is_running(pid, as_this_user=True)}:
        for slot in [slot for slot in state[1:] if slot >> SLOT_BITS in dead]:
            state.remove(slot)
    return state
