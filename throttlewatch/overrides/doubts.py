"""Why an override would probably not do what its author means, and what it would do to limits."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property

from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.name_forms import clients_alike
from throttlewatch.caller_limits import Caller, PolicyVersion, policies_at
from throttlewatch.limiter.policies.keys import ADDRESS_IF_ANONYMOUS
from throttlewatch.limiter.policies.policy import Policy
from throttlewatch.state.override_records import Override

_KEYS_OF = {"target": {"target"}, "ip": ADDRESS_IF_ANONYMOUS, "client": {"auto", "user", "client", "api_key"}}


class Doubts:
    """What cannot be known, as while ClickHouse is unavailable, raises no doubt. `fetching` are services' names."""

    def __init__(
        self, store: EventStore, fetching: Collection[str], is_alert: Callable[[str], object], now: datetime
    ) -> None:
        self._store, self._fetching, self._is_alert, self._now = store, {*fetching}, is_alert, now

    @cached_property
    def versions(self) -> list[PolicyVersion]:
        with suppress(StoreError):
            return policies_at(self._store, self._now)
        return []

    def about(self, drafts: Sequence[Override]) -> list[str]:
        found: list[str] = []
        with suppress(StoreError):
            alerts = {draft.alert for draft in drafts if draft.alert}
            found += [f"there is no alert with the id {each}" for each in alerts if not self._is_alert(each)]
            found += self._of_services({draft.service for draft in drafts} - self._fetching - {""})
            found += self._of_clients({draft.client for draft in drafts if draft.client})
        found += (doubt for draft in drafts if draft.policy for doubt in self._of_policy(draft))
        return list(dict.fromkeys(found))

    def _of_services(self, names: Collection[str]) -> Iterator[str]:
        if names:
            stored = (name for (name,) in self._store.query("SELECT service FROM snapshots GROUP BY service"))
            known = sorted({*self._fetching, *(version.service for version in self.versions), *stored})
            yield from (_unknown("no service is named", name, known) for name in names if known and name not in known)

    def _of_clients(self, names: Collection[str]) -> Iterator[str]:
        """A client id is matched as it is written, and a user in any letter case."""
        alike = clients_alike(self._store, names, self._now) if names else {}
        for name in names:
            forms = alike.get(name.lower(), {})
            if forms and name not in forms and not any(forms.values()):
                yield f"no event names the client {name}, and letter case counts: did you mean {min(forms)}?"

    def _of_policy(self, draft: Override) -> Iterator[str]:
        versions, policies = self._versions_of(draft), [policy for _, policy in self._policies_of(draft)]
        if not policies:
            silent = set() if draft.service else self._fetching - {version.service for version in versions}
            if versions and not silent:
                known = sorted({name for version in versions for name in version.policies.by_name})
                yield _unknown("no limiter has reported the policy", draft.policy, known)
        elif draft.action == "reset" and not any(_counts_by(policy, draft) for policy in policies):
            kinds = " or ".join(sorted({policy.key_kind for policy in policies}))
            yield f"the policy {draft.policy} counts by {kinds}, so this would unlock nothing"
        elif not any(policy.on for policy in policies):
            yield f"the policy {draft.policy} is off, so this would change nothing"
        elif draft.action == "limit" and not draft.target and any("target" in one.config.key for one in policies):
            yield f"the policy {draft.policy} locks accounts, so this changes how often the caller may guess at any"

    def effects(self, draft: Override, in_force: Sequence[Override]) -> Iterator[str]:
        """Which counters a reset empties, or which limits are changed."""
        for version, policy in self._policies_of(draft):
            place = f"{version.service}/{policy.name}"
            if draft.action == "reset" and _counts_by(policy, draft) and not policy.concurrent:
                yield f"It empties counters of {place}, which allows {policy.config.limit}."
            elif draft.action == "limit":
                caller = Caller(client=draft.client, ip=draft.ip.partition("/")[0], target=draft.target)
                [limit] = (one for one in version.limits(caller, in_force, self._now) if one.policy == policy.name)
                yield f"Until now, {place} allows them {limit.rate}: {limit.why}."

    def _versions_of(self, draft: Override) -> list[PolicyVersion]:
        return [version for version in self.versions if draft.service in ("", version.service)]

    def _policies_of(self, draft: Override) -> Iterator[tuple[PolicyVersion, Policy]]:
        for version in self._versions_of(draft):
            yield from ((version, one) for name, one in version.policies.by_name.items() if draft.policy in ("", name))


def _counts_by(policy: Policy, draft: Override) -> bool:
    [field] = draft.subject
    return bool(_KEYS_OF[field] & {*policy.config.key})


def _unknown(start: str, name: str, known: Sequence[str]) -> str:
    return f"{start} {name}; there are: {', '.join(known[:20]) or 'none'}"
