"""Which counters a reset empties."""

from throttlewatch.events.overrides import OverrideEntry
from throttlewatch.limiter.policies.keys import ADDRESS_IF_ANONYMOUS
from throttlewatch.limiter.policies.matching import Policies
from throttlewatch.limiter.policies.policy import Claim, Policy


def claims_to_reset(policies: Policies, reset: OverrideEntry) -> list[Claim]:
    """Those of the named policy, or of all, that belong to the subject. Requests in flight keep their slots."""
    claims: list[Claim] = []
    for name, policy in policies.by_name.items():
        if reset.policy in ("", name) and not policy.concurrent:
            keys = {key for its_policy, key in reset.keys if its_policy == name} | _own_keys(policies, policy, reset)
            claims += [Claim(variant, key, 1) for variant in policy.variants() for key in sorted(keys)]
    return claims


def _own_keys(policies: Policies, policy: Policy, reset: OverrideEntry) -> set[str]:
    kind, name = policy.key_kind, reset.client or reset.ip or reset.target
    if reset.target:
        return {policies.read_hit(policy.name, name).key} if kind == "target" else set()
    if reset.ip:
        return {policies.addresses[name.partition("/")[0]].key} if kind in ADDRESS_IF_ANONYMOUS else set()
    if kind == "api_key":
        return {name}  # Events name an API key by its fingerprint, which is also its key.
    return {policies.read_hit(policy.name, name).key} if kind in ("auto", "user", "client") else set()
