"""Which counters a reset empties."""

from throttlewatch.events.overrides import Directive
from throttlewatch.limiter.policies.keys import ADDRESS_IF_ANONYMOUS
from throttlewatch.limiter.policies.matching import Rules
from throttlewatch.limiter.policies.policy import Claim, Policy


def claims_to_reset(rules: Rules, reset: Directive) -> list[Claim]:
    """Those of the named policy, or of all, that belong to the subject. Requests in flight keep their slots."""
    claims: list[Claim] = []
    for name, policy in rules.policies.items():
        if reset.policy in ("", name) and not policy.concurrent:
            keys = {key for its_policy, key in reset.keys if its_policy == name} | _own_keys(rules, policy, reset)
            claims += [Claim(variant, key, 1) for variant in policy.variants() for key in sorted(keys)]
    return claims


def _own_keys(rules: Rules, policy: Policy, reset: Directive) -> set[str]:
    kind, name = policy.key_kind, reset.client or reset.ip or reset.target
    if reset.target:
        return {rules.read_hit(policy.name, name).key} if kind == "target" else set()
    if reset.ip:
        return {rules.addresses[name.partition("/")[0]].key} if kind in ADDRESS_IF_ANONYMOUS else set()
    if kind == "api_key":
        return {name}  # Events name an API key by its fingerprint, which is also its key.
    return {rules.read_hit(policy.name, name).key} if kind in ("auto", "user", "client") else set()
