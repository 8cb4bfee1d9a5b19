"""What a key that is given to `hit` stands for."""

from collections.abc import Collection
from typing import final
from uuid import UUID

from msgspec import Struct
from msgspec.structs import replace

from throttlewatch import ThrottlewatchError
from throttlewatch.events import Rejection, clip
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.policies.addresses import NO_ADDRESS, Address, Addresses
from throttlewatch.limiter.policies.keys import LONGEST_KEY, NOBODY, key_reader
from throttlewatch.limiter.policies.override_index import OverrideIndex
from throttlewatch.limiter.policies.policy import Policy, PolicyRate, Shortcut
from throttlewatch.limiter.policies.values import plan_name
from throttlewatch.limiter.request import Request

ON_PLAN = object()
"""`(ON_PLAN, key, plan)` stands for a key whose caller has that plan."""

_MOST_REMEMBERED = 16_384
_KEYS_PER_REMEMBERED = 16  # So that `max_keys` bounds this memory too.


class UnknownPolicy(ThrottlewatchError, LookupError):
    def __init__(self, name: str, known: Collection[str]) -> None:
        super().__init__(f"no policy is named {name!r}; there are: {', '.join(known) or 'none'}")


@final
class HitKey(Struct, gc=False, eq=False):
    rate: PolicyRate
    """But for overrides."""
    key: str
    request: Request
    """All that the key says of the caller, as does `address`."""
    address: Address
    shortcut: Shortcut | None
    rejection: Rejection | None = None
    """What its refusals outside a request have in common, once there has been one."""


class HitKeys(Cache[object, HitKey]):
    """`keys[given]` reads a key of one policy. Ids may be numbers or UUIDs. API keys are not kept."""

    __slots__ = ("_overrides", "_policy", "_read_caller", "_shortcuts")

    def __init__(
        self, policy: Policy, addresses: Addresses, overrides: OverrideIndex, max_keys: int, shortcuts: bool
    ) -> None:
        most = min(_MOST_REMEMBERED, max_keys // _KEYS_PER_REMEMBERED)
        super().__init__(0 if "api_key" in policy.config.key else most)
        self._policy, self._overrides = policy, overrides
        self._read_caller = key_reader(policy.config.key, policy.config.match.capture_names, addresses)
        self._shortcuts = {
            rate: Shortcut(policy.endpoint, [(rate, 1)], policy.key_of, "", True)
            for rate in (policy.rate, *(rate for _, rate in policy.by_network))
            if shortcuts and policy.immediate and policy.enforced
        }

    def __missing__(self, given: object) -> HitKey:
        if given is None:
            raise TypeError("a key is text, a number or a UUID, not None")
        if type(given) is tuple and given[0] is ON_PLAN:
            return self._on_plan(given, self[given[1]], plan_name(given[2]))
        text, policy = str(given), self._policy
        read_caller, key_of = self._read_caller, policy.key_of
        request, address, captures = (caller := read_caller(text)) or (NOBODY, NO_ADDRESS, ())
        if caller is None or (key := key_of(request, address, captures)) is None:
            key = text
        rate = policy.rate_for(address, ()) if policy.by_network else policy.rate
        is_overridden = self._overrides.by_id and self._overrides.find(request, address)
        shortcut = None if is_overridden else self._shortcuts.get(rate)
        found = HitKey(rate, key if len(key) <= LONGEST_KEY else clip(key), request, address, shortcut)
        return self.keep(given if type(given) in (int, UUID) else text, found) if len(text) <= LONGEST_KEY else found

    def _on_plan(self, given: tuple[object, ...], plain: HitKey, plan: str) -> HitKey:
        rate = plain.rate.on_plan(plan)
        shortcut = plain.shortcut.on_plan(plan) if plain.shortcut and rate.is_shown else None
        found = HitKey(rate, plain.key, replace(plain.request, plan=plan), plain.address, shortcut)
        return self.keep(given, found) if given[1] in self and len(str(given[2])) <= LONGEST_KEY else found
