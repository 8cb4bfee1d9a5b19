"""What people and rules do with overrides: make, list and end them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

from throttlewatch import NotFound
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.refused_keys import refused_keys
from throttlewatch.overrides.guards import Guards
from throttlewatch.overrides.orders import Order, OverrideRefused, to_override
from throttlewatch.overrides.settings import OverrideSettings
from throttlewatch.state.database import StateDatabase, Transaction
from throttlewatch.state.override_records import Follower, Override
from throttlewatch.state.people_records import Actor, AuditAction, AuditEntry
from throttlewatch.state.tables import audit, overrides
from throttlewatch.times import to_time

MOST_IN_FORCE = 250_000
FOLLOWER_GONE_AFTER = timedelta(seconds=75)
"""A limiter reports every 30 seconds."""

_FOLLOWER_KNOWN_FOR = timedelta(days=7)
_SUMMARIES = {"block": "blocked", "limit": "changed the limit of", "reset": "reset the counters of"}
_ENDINGS = {"block": "ended the block of", "limit": "ended the changed limit of", "reset": "withdrew the reset of"}


class OverrideApi:
    def __init__(
        self, state: StateDatabase, store: EventStore, settings: OverrideSettings, clock: Callable[[], float]
    ) -> None:
        self.state, self._store, self._settings, self._clock = state, store, settings, clock

    def now(self) -> datetime:
        return to_time(round(self._clock() * 1000))

    def guards(self, db: Transaction) -> Guards:
        return Guards(self._settings.never_block, overrides.followers_since(db, self.now() - _FOLLOWER_KNOWN_FOR))

    def check(self, orders: Sequence[Order], actor: Actor, rule: str = "") -> list[Override]:
        """The overrides that `create` would store. Raises `OverrideRefused`."""
        now = self.now()
        drafts = [to_override(order, actor.signature, now, rule) for order in orders]
        with self.state.reading() as db:
            guards, followers = self.guards(db), overrides.followers_since(db, now - FOLLOWER_GONE_AFTER)
        for draft in drafts:
            if draft.action == "block" and draft.ip and (objection := guards.objection(draft.ip)):
                raise OverrideRefused(objection)
            _check_policy(draft, followers)
        return [self._with_keys(draft, followers) if draft.action == "reset" else draft for draft in drafts]

    def create(self, orders: Sequence[Order], actor: Actor, rule: str = "") -> list[Override]:
        """All of them or none. Each takes the place of any with the same action, subject, service and policy."""
        drafts = list({_terms(draft): draft for draft in self.check(orders, actor, rule)}.values())
        with self.state.writing() as db:
            now = self.now()
            for draft in drafts:
                for earlier in overrides.in_force(db, now, None, **dict(_terms(draft))):
                    overrides.end(db, earlier, actor.signature, now)
                audit.add(db, _entry(draft, actor, now, draft.action, _SUMMARIES, draft.reason))
            if overrides.count_in_force(db, now) + len(drafts) > MOST_IN_FORCE:
                raise OverrideRefused(f"at most {MOST_IN_FORCE:,} overrides can be in force")
            return overrides.add(db, drafts, now)

    def end(self, override_id: str, actor: Actor) -> Override:
        with self.state.writing() as db:
            now, override = self.now(), overrides.with_id(db, override_id)
            if override is None or override.expires_at <= now:
                raise NotFound(f"no override in force has the id {override_id}")
            audit.add(db, replace(_entry(override, actor, now, "end-override", _ENDINGS, ""), until=None))
            return overrides.end(db, override, actor.signature, now)

    def describe(self, found: Sequence[Override]) -> list[dict[str, Any]]:
        """As the API gives them: with the running limiters that have applied each, and those that have yet to."""
        now = self.now()
        with self.state.reading() as db:
            followers = overrides.followers_since(db, now - FOLLOWER_GONE_AFTER)
        names = [
            (each, {name: getattr(each, name) for name in ("source", "service", "host", "pid")}) for each in followers
        ]
        described = []
        for override in found:
            concerned = [
                pair for pair in names if override.service in ("", pair[0].service) and override.expires_at > now
            ]
            described.append(
                {name: value for name, value in vars(override).items() if name not in ("keys", "change")}
                | {
                    "state": "active" if override.expires_at > now else "ended" if override.ended_by else "expired",
                    "applied_by": [name for follower, name in concerned if follower.change >= override.change],
                    "not_yet_applied_by": [name for follower, name in concerned if follower.change < override.change],
                }
            )
        return described

    def listed(self, *, past: bool, limit: int, **fields: str) -> tuple[list[Override], int]:
        """The newest that have these fields, and how many such are in force."""
        with self.state.reading() as db:
            found = (overrides.past if past else overrides.in_force)(db, self.now(), limit, **fields)
            return found, overrides.count_in_force(db, self.now(), **fields)

    def _with_keys(self, reset: Override, followers: Sequence[Follower]) -> Override:
        """A limiter can spell a key of one part. Other keys, and those of a network, are found in stored refusals."""
        kinds = [policy.key_kind for follower in followers for policy in follower.policies.values()]
        if kinds and "/" not in reset.ip and not any("+" in kind for kind in kinds):
            return reset
        return replace(reset, keys=refused_keys(self._store, reset.subject, reset.service, reset.created_at))


def _terms(override: Override) -> tuple[tuple[str, str], ...]:
    return tuple((name, getattr(override, name)) for name in ("action", "client", "ip", "target", "service", "policy"))


def _check_policy(override: Override, followers: Sequence[Follower]) -> None:
    """A mistyped name would change nothing, in silence. It is known only while some limiter is running."""
    concerned = [follower for follower in followers if override.service in ("", follower.service)]
    names = sorted({name for follower in concerned for name in follower.policies})
    if override.policy and concerned and override.policy not in names:
        raise OverrideRefused(
            f"no running limiter has the policy {override.policy}; there are: {', '.join(names) or 'none'}"
        )


def _entry(
    override: Override, actor: Actor, now: datetime, action: AuditAction, summaries: dict[str, str], detail: str
) -> AuditEntry:
    scope = {name: value for name in ("service", "policy", "limit") if (value := getattr(override, name))}
    until = None if override.action == "reset" else override.expires_at
    summary = summaries[override.action]
    return AuditEntry(now, actor, action, summary, override.id, override.alert, override.subject | scope, until, detail)
