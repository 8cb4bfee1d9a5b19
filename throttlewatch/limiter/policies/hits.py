"""What a key that is given to `hit` stands for."""

from collections.abc import Collection
from typing import final
from uuid import UUID

from msgspec import Struct

from throttlewatch import ThrottlewatchError
from throttlewatch.events import Rejection, clip
from throttlewatch.limiter.policies.addresses import NO_ADDRESS, Address, Addresses
from throttlewatch.limiter.policies.keys import LONGEST_KEY, NOBODY, key_reader
from throttlewatch.limiter.policies.override_index import OverrideIndex
from throttlewatch.limiter.policies.policy import Policy, Shortcut
from throttlewatch.limiter.request import Request

_MOST_REMEMBERED = 16_384
_KEYS_PER_REMEMBERED = 16  # So that `max_keys` bounds this memory too.


class UnknownPolicy(ThrottlewatchError, LookupError):
    def __init__(self, name: str, known: Collection[str]) -> None:
        super().__init__(f"no policy is named {name!r}; there are: {', '.join(known) or 'none'}")


@final
class HitKey(Struct, gc=False, eq=False):
    policy: Policy
    """For an address in a named network, that network's variant."""
    key: str
    request: Request
    """All that the key says of the caller, as does `address`."""
    address: Address
    shortcut: Shortcut | None
    rejection: Rejection | None = None
    """What its refusals outside a request have in common, once there has been one."""


class HitKeyReader:
    """Reads the keys of one policy, and keeps the latest in `known`. API keys are not kept."""

    def __init__(self, policy: Policy, addresses: Addresses, overrides: OverrideIndex, max_keys: int) -> None:
        self._policy, self._overrides = policy, overrides
        self._read_caller = key_reader(policy.config.key, policy.config.match.capture_names, addresses)
        self.known: dict[object, HitKey] = {}
        self._most_known = (
            0 if "api_key" in policy.config.key else min(_MOST_REMEMBERED, max_keys // _KEYS_PER_REMEMBERED)
        )
        self._shortcuts = {
            variant: Shortcut(policy.endpoint, [(variant, 1)], policy.key_of)
            for variant in policy.variants()
            if policy.immediate and policy.enforced
        }

    def read(self, given: object) -> HitKey:
        """Ids may be numbers or UUIDs."""
        if (found := self.known.get(given)) is not None:
            return found
        if given is None:
            raise TypeError("a key is text, a number or a UUID, not None") from None
        text, policy = str(given), self._policy
        request, address, captures = (caller := self._read_caller(text)) or (NOBODY, NO_ADDRESS, ())
        if caller is None or (key := policy.key_of(request, address, captures)) is None:
            key = text
        if policy.by_network:
            policy = policy.for_address(address)
        is_overridden = self._overrides.by_id and self._overrides.find(request, address)
        shortcut = None if is_overridden else self._shortcuts.get(policy)
        found = HitKey(policy, key if len(key) <= LONGEST_KEY else clip(key), request, address, shortcut)
        if self._most_known and len(text) <= LONGEST_KEY:
            if len(self.known) >= self._most_known:
                self.known.clear()
            self.known[given if type(given) in (int, UUID) else text] = found
        return found
