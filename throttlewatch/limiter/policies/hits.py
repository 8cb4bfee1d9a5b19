"""What a key that is given to `hit` stands for."""

from collections.abc import Collection

from msgspec import Struct

from throttlewatch import ThrottlewatchError
from throttlewatch.events import Rejection, clip
from throttlewatch.limiter.policies.addresses import NO_ADDRESS, Address, Addresses
from throttlewatch.limiter.policies.keys import LONGEST_KEY, read_key
from throttlewatch.limiter.policies.override_index import OverrideIndex
from throttlewatch.limiter.policies.policy import Policy, Shortcut
from throttlewatch.limiter.request import Request

_MOST_REMEMBERED = 16_384
_NOBODY = Request("", ""), NO_ADDRESS, ()


class UnknownPolicy(ThrottlewatchError, LookupError):
    def __init__(self, name: str, known: Collection[str]) -> None:
        super().__init__(f"no policy is named {name!r}; there are: {', '.join(known) or 'none'}")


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

    def __init__(self, policy: Policy, addresses: Addresses, overrides: OverrideIndex) -> None:
        self._policy, self._addresses, self._overrides = policy, addresses, overrides
        self.known: dict[object, HitKey] = {}
        self._parts, self._capture_names = policy.config.key, policy.config.match.capture_names
        self._shortcuts = {
            variant: Shortcut(policy.endpoint, [(variant, 1)], policy.key_of)
            for variant in policy.variants()
            if policy.immediate and policy.enforced
        }

    def read(self, given: str) -> HitKey:
        if (found := self.known.get(given)) is not None:
            return found
        caller = read_key(given, self._parts, self._capture_names, self._addresses)
        request, address, _ = caller or _NOBODY
        key = self._policy.key_of(*caller) if caller else None
        policy = self._policy.for_address(address)
        key = given if key is None else key
        shortcut = (
            None if self._overrides.by_id and self._overrides.find(request, address) else self._shortcuts.get(policy)
        )
        found = HitKey(policy, key if len(key) <= LONGEST_KEY else clip(key), request, address, shortcut)
        if len(given) <= LONGEST_KEY and "api_key" not in self._parts:
            if len(self.known) >= _MOST_REMEMBERED:
                self.known.clear()
            self.known[given] = found
        return found
