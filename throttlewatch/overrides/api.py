"""What people and rules do with overrides: make, list and end them."""

import ipaddress
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from typing import Any

from msgspec import structs

from throttlewatch import NotFound
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.impact import Impact, impact
from throttlewatch.analytics.queries.refused_keys import refused_keys
from throttlewatch.events.overrides import WIDEST_PREFIX
from throttlewatch.health.source_listing import present_sources
from throttlewatch.overrides.allowlist import Allowlist
from throttlewatch.overrides.requests import MOST_AT_ONCE, OverrideRefused, OverrideRequest, read_network, to_override
from throttlewatch.overrides.settings import OverrideSettings
from throttlewatch.state.database import StateDatabase, Transaction
from throttlewatch.state.override_records import Follower, Override
from throttlewatch.state.people_records import Actor, AuditAction, AuditEntry
from throttlewatch.state.tables import audit, overrides
from throttlewatch.times import to_time

MOST_IN_FORCE = 250_000
NAMED_LIMITERS = 10
PREVIEWED = timedelta(days=30)
FOLLOWER_GONE_AFTER = timedelta(seconds=75)
"""A limiter reports every 30 seconds."""

_PROCESS = ("source", "service", "host", "pid")
_SUMMARIES = {"block": "blocked", "limit": "changed the limit of", "reset": "reset the counters of"}
_ENDINGS = {"block": "ended the block of", "limit": "ended the changed limit of", "reset": "withdrew the reset of"}


@dataclass(frozen=True)
class Preview:
    """The callers that some requests would have affected from `start` to `end`, and why any is `refused`."""

    start: datetime
    end: datetime
    refused: list[str]
    impact: Impact


class OverrideApi:
    def __init__(
        self, state: StateDatabase, store: EventStore, settings: OverrideSettings, clock: Callable[[], float]
    ) -> None:
        self.state, self._store, self._settings, self._clock = state, store, settings, clock

    def now(self) -> datetime:
        return to_time(round(self._clock() * 1000))

    def allowlist(self) -> Allowlist:
        with self.state.reading() as db:
            return Allowlist(db, self._settings.never_block, self.now())

    def followers(self) -> list[Follower]:
        """The running limiters that fetch overrides."""
        with self.state.reading() as db:
            return overrides.followers_since(db, self.now() - FOLLOWER_GONE_AFTER)

    def not_fetching(self) -> list[dict[str, Any]]:
        """The limiters that send heartbeats, but fetch no overrides. Raises `StoreError`."""
        sources = present_sources(self._store, self._clock())
        with self.state.reading() as db:
            known = overrides.followers_since(db, self.now() - 3 * FOLLOWER_GONE_AFTER)
        # One that was killed seems to run for a while, but has sent no heartbeat since its report fell due.
        exempt_until = {(each.service, each.host, each.pid): each.seen_at + FOLLOWER_GONE_AFTER for each in known}
        return [
            {name: each[name] for name in _PROCESS}
            for each in sources
            if each["is_reporting"] and each["store"]
            if each["last_seen"] >= exempt_until.get((each["service"], each["host"], each["pid"]), each["last_seen"])
        ]

    def preview(self, requests: Sequence[OverrideRequest]) -> Preview:
        """It needs no reason, duration or limit yet. Raises `StoreError`."""
        _check_count(requests)
        now, allowlist, followers = self.now(), self.allowlist(), self.followers()
        drafts, refused = [], []
        for request in requests:
            limit = request.limit or (1 if request.action == "limit" else "")
            whole = structs.replace(request, reason="preview", duration=request.duration or "1h", limit=limit)
            try:
                drafts.append(to_override(whole, "", now))
                _check(drafts[-1], allowlist, followers)
            except OverrideRefused as error:
                refused.append(str(error))
        start = now - PREVIEWED
        return Preview(start, now, list(dict.fromkeys(refused)), impact(self._store, drafts, start, now))

    def create(self, requests: Sequence[OverrideRequest], actor: Actor) -> list[Override]:
        """All of them or none. Each takes the place of any with the same action, subject, service and policy."""
        _check_count(requests)
        now, allowlist, followers = self.now(), self.allowlist(), self.followers()
        drafts = {
            _terms(draft): draft for draft in (to_override(request, actor.signature, now) for request in requests)
        }
        for draft in drafts.values():
            _check(draft, allowlist, followers)
        ready = [self._with_keys(draft, followers) if draft.action == "reset" else draft for draft in drafts.values()]
        with self.state.writing() as db:
            now = self.now()
            for terms in drafts:
                for earlier in overrides.in_force(db, now, **dict(terms)):
                    overrides.end(db, earlier, actor.signature, now)
            if overrides.count_in_force(db, now) + len(ready) > MOST_IN_FORCE:
                raise OverrideRefused(f"at most {MOST_IN_FORCE:,} overrides can be in force")
            return save(db, ready, actor, now)

    def end(self, override_id: str, actor: Actor) -> Override:
        with self.state.writing() as db:
            now, override = self.now(), overrides.with_id(db, override_id)
            if override is None or override.expires_at <= now:
                raise NotFound(f"no override in force has the id {override_id}")
            audit.add(db, replace(_entry(override, actor, now, "end-override", _ENDINGS, ""), until=None))
            return overrides.end(db, override, actor.signature, now)

    def describe(self, found: Sequence[Override], named: int | None = NAMED_LIMITERS) -> list[dict[str, Any]]:
        """As the API gives them: with how many running limiters have applied each, and how many have yet to.

        Up to `named` of either are listed, or all with None.
        """
        now, followers = self.now(), self.followers()
        changes = sorted({follower.change for follower in followers})

        @cache
        def progress(service: str | None, changes_behind: int) -> dict[str, Any]:
            behind = set(changes[:changes_behind])
            concerned = [follower for follower in followers if service in ("", follower.service)]
            done, waiting = (
                [_name(one) for one in concerned if (one.change in behind) == late] for late in (False, True)
            )
            counts = {"applied": len(done), "not_yet_applied": len(waiting)}
            return counts | {"applied_by": done[:named], "not_yet_applied_by": waiting[:named]}

        return [
            {name: value for name, value in vars(one).items() if name not in ("keys", "change")}
            | {"state": "active" if one.expires_at > now else "ended" if one.ended_by else "expired"}
            | progress(one.service if one.expires_at > now else None, bisect_left(changes, one.change))
            for one in found
        ]

    def listed(
        self, *, past: bool | None, limit: int, offset: int = 0, text: str = "", caller: str = "", **fields: str
    ) -> tuple[list[Override], int]:
        """The newest that have these fields, and how many such there are. With `past` None, those in force or not.

        They mention `text`, and they hold for `caller` or its account. An address also finds its networks.
        """
        search = overrides.Search(
            past, fields, text.strip(), _networks_around(text.strip()), caller, _networks_around(caller)
        )
        with self.state.reading() as db:
            return overrides.search(db, self.now(), search, limit, offset)

    def _with_keys(self, reset: Override, followers: Sequence[Follower]) -> Override:
        """A limiter can build a key of one part. Other keys, and those of a network, are found in stored refusals."""
        kinds = [policy.key_kind for follower in followers for policy in follower.policies.values()]
        if kinds and "/" not in reset.ip and not any("+" in kind for kind in kinds):
            return reset
        return replace(reset, keys=refused_keys(self._store, reset.subject, reset.service, reset.created_at))


def _name(follower: Follower) -> dict[str, Any]:
    return {name: getattr(follower, name) for name in _PROCESS}


def _terms(override: Override) -> tuple[tuple[str, str], ...]:
    return tuple((name, getattr(override, name)) for name in ("action", "client", "ip", "target", "service", "policy"))


def save(db: Transaction, drafts: Sequence[Override], actor: Actor, now: datetime) -> list[Override]:
    """Store overrides that have been checked, and put them on record."""
    for draft in drafts:
        audit.add(db, _entry(draft, actor, now, draft.action, _SUMMARIES, draft.reason))
    return overrides.add(db, drafts, now)


def _networks_around(text: str) -> list[str]:
    """Every `ip` that an override can have, and so cover this address or network."""
    if not (network := read_network(text)):
        return []
    lengths = range(WIDEST_PREFIX[network.version], network.prefixlen + 1)
    wider = (network.supernet(new_prefix=length) for length in lengths)
    return [str(each.network_address if each.num_addresses == 1 else each) for each in wider]


def _check_count(requests: Sequence[OverrideRequest]) -> None:
    if not 1 <= len(requests) <= MOST_AT_ONCE:
        raise OverrideRefused(f"name from 1 to {MOST_AT_ONCE:,} callers or accounts at once")


def _check(override: Override, allowlist: Allowlist, followers: Sequence[Follower]) -> None:
    """A mistyped policy would change nothing, in silence. It is known only while some limiter is running."""
    if override.action == "block" and override.ip and (why := allowlist.reason(ipaddress.ip_network(override.ip))):
        raise OverrideRefused(f"{override.ip} cannot be blocked: {why}")
    concerned = [follower for follower in followers if override.service in ("", follower.service)]
    names = sorted({name for follower in concerned for name in follower.policies})
    if override.policy and concerned and override.policy not in names:
        raise OverrideRefused(
            f"no running limiter has the policy {override.policy}; there are: {', '.join(names) or 'none'}"
        )
    kinds = {
        follower.policies[override.policy].key_kind for follower in concerned if override.policy in follower.policies
    }
    if override.action != "reset" or not kinds:
        return
    if override.target and not any("target" in kind.split("+") for kind in kinds):
        raise OverrideRefused(f"the policy {override.policy} does not count by account, so this would unlock nothing")
    if not override.target and kinds == {"target"}:
        raise OverrideRefused(f"the policy {override.policy} counts by account: name the account, as `target`")


def _entry(
    override: Override, actor: Actor, now: datetime, action: AuditAction, summaries: dict[str, str], detail: str
) -> AuditEntry:
    scope = {name: value for name in ("service", "policy", "limit") if (value := getattr(override, name))}
    until = None if override.action == "reset" else override.expires_at
    summary = summaries[override.action]
    return AuditEntry(now, actor, action, summary, override.id, override.alert, override.subject | scope, until, detail)
