"""Which counters a reset empties."""

from functools import cache

from throttlewatch.events.overrides import RESET_SECONDS, OverrideEntry
from throttlewatch.limiter.policies.keys import ADDRESS_IF_ANONYMOUS
from throttlewatch.limiter.policies.matching import Policies
from throttlewatch.limiter.policies.policy import Claim, Policy, PolicyRate
from throttlewatch.limiter.policies.schema import LimiterConfig


@cache
def resets_done() -> PolicyRate:
    """A reset's id is charged to a policy that admits it once, so a store remembers resets as it does keys."""
    once = {"algorithm": "fixed_window", "limit": f"1/{2 * RESET_SECONDS}s"}
    policy = Policy("resets", LimiterConfig.model_validate({"policies": {"resets": once}}))
    return PolicyRate(policy, policy.config.limit, "|done")


def claims_to_reset(policies: Policies, reset: OverrideEntry) -> list[Claim]:
    """Those of the named policy, or of all, that belong to the subject. Requests in flight keep their slots."""
    claims: list[Claim] = []
    for name, policy in policies.by_name.items():
        if reset.policy in ("", name) and not policy.concurrent:
            keys = {key for its_policy, key in reset.keys if its_policy == name} | _own_keys(policies, policy, reset)
            claims += [rate.claim(key) for rate in policy.rates() for key in sorted(keys)]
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
