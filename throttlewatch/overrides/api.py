"""What people and rules do with overrides: make, list and end them."""

import ipaddress
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import cache
from typing import Any, NamedTuple

from msgspec import structs

from throttlewatch import NotFound
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.queries.impact import Impact, impact
from throttlewatch.analytics.queries.refused_keys import with_refused_keys
from throttlewatch.events.overrides import WIDEST_PREFIX
from throttlewatch.health.source_listing import present_sources
from throttlewatch.overrides.allowlist import FOLLOWER_GONE_AFTER, PROXY_KNOWN_FOR, Allowlist
from throttlewatch.overrides.assessment import Subject, assess
from throttlewatch.overrides.doubts import Doubts
from throttlewatch.overrides.requests import (
    MOST_AT_ONCE,
    OverrideRefused,
    OverrideRequest,
    overlaps,
    read_network,
    to_override,
)
from throttlewatch.overrides.settings import OverrideSettings
from throttlewatch.state.database import StateDatabase, Transaction
from throttlewatch.state.override_records import Follower, Override
from throttlewatch.state.people_records import Actor, AuditAction, AuditEntry
from throttlewatch.state.tables import audit, overrides
from throttlewatch.times import iso, to_milliseconds, to_time

MOST_IN_FORCE = 250_000
NAMED_LIMITERS = 10
PREVIEWED = timedelta(days=30)

_PROCESS = ("source", "service", "host", "pid")
_SUMMARIES = {"block": "blocked", "limit": "changed the limit of", "reset": "reset the counters of"}
_ENDINGS = {"block": "ended the block of", "limit": "ended the changed limit of", "reset": "withdrew the reset of"}
_REPLACINGS = {"block": "replaced the block of", "limit": "replaced the changed limit of"}
_MOST_EXPLAINED = 10
_NEVER_BLOCK = Actor("the setting never_block", None, "rule")
_TERMS = ("action", "client", "ip", "target", "service", "policy")


class Saved(NamedTuple):
    """Of those in force with the same terms, the `replaced` are ended, and the `kept` would outlast it, and stay."""

    override: Override
    replaced: list[Override]
    kept: list[Override]

    def notes(self, *, is_done: bool = True) -> Iterator[str]:
        for old in self.replaced:
            yield f"It {'replaced' if is_done else 'replaces'} {_in_words(old)}."
        for old in self.kept:
            then = "holds again afterwards" if old.action == "limit" else "stays in force"
            yield f"It is shorter than {_in_words(old)}, which {then}."


@dataclass(frozen=True)
class Preview:
    """The callers that some requests would have affected from `start` to `end`, and why any is `refused`."""

    start: datetime
    end: datetime
    refused: list[str]
    doubts: list[str]
    """Why saving needs `force`."""
    warnings: list[str]
    """About callers who seem innocent, and services that would not enforce a block."""
    notes: list[str]
    """What they would change."""
    longer: list[str]
    """The ids of the overrides that would outlast them, and that `replace` can end."""
    impact: Impact | None
    """None while ClickHouse is unavailable."""


class OverrideApi:
    def __init__(
        self,
        state: StateDatabase,
        store: EventStore,
        settings: OverrideSettings,
        clock: Callable[[], float],
        is_alert: Callable[[str], object] = bool,
    ) -> None:
        self.state, self._store, self._settings, self._clock = state, store, settings, clock
        self._is_alert = is_alert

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

    def doubts(self) -> Doubts:
        with self.state.reading() as db:
            fetching = overrides.followers_since(db, self.now() - PROXY_KNOWN_FOR)
        return Doubts(self._store, {follower.service for follower in fetching}, self._is_alert, self.now())

    def preview(self, requests: Sequence[OverrideRequest]) -> Preview:
        """It needs no reason, duration or limit yet."""
        _check_count(requests)
        now, allowlist, doubts = self.now(), self.allowlist(), self.doubts()
        asked, refused = [], []
        for request in requests:
            limit = request.limit or (1 if request.action == "limit" else "")
            whole = structs.replace(request, reason="preview", duration=request.duration or "1h", limit=limit)
            try:
                asked.append((to_override(whole, "", now), request))
                _guard(asked[-1][0], allowlist)
            except OverrideRefused as error:
                refused.append(str(error))
        drafts, start = [draft for draft, _ in asked], now - PREVIEWED
        with self.state.reading() as db:
            plans, limits = _plan(db, asked, now), overrides.in_force(db, now, action="limit")
        notes = [note for plan in plans for note in plan.notes(is_done=False)]
        resets = {(*one.subject, one.service, one.policy): one for one in drafts if one.action == "reset"}
        for draft in [*resets.values(), *[one for one in drafts if one.action == "limit"][:_MOST_EXPLAINED]]:
            notes += doubts.effects(draft, limits)
        blocks, found = [draft for draft in drafts if draft.action == "block"], None
        warnings = [
            f"{service} trusts every such address as a proxy, so it will not enforce the block of {block.ip}."
            for block in blocks
            if block.ip and not block.service
            for service in allowlist.unenforced_in(ipaddress.ip_network(block.ip))
        ]
        with suppress(StoreError):
            found = impact(self._store, drafts, start, now)
            period = to_milliseconds(start) // 1000 * 1000, to_milliseconds(now) // 1000 * 1000 + 1000
            subjects = (Subject("client", name, *period) for one in blocks if (name := one.ip or one.client))
            innocent = (
                one for one in assess(self._store, subjects).values() if one.verdict not in ("attacker", "unknown")
            )
            warnings += (f"{one.title}: {one.name} {one.reason}." for one in innocent)
        longer = [old.id for plan in plans for old in (*plan.kept, *plan.replaced) if _outlasts(old, plan.override)]
        refused, notes = list(dict.fromkeys(refused)), list(dict.fromkeys(notes))
        return Preview(start, now, refused, doubts.about(drafts), warnings, notes, longer, found)

    def create(self, requests: Sequence[OverrideRequest], actor: Actor) -> list[Saved]:
        """All of them or none."""
        _check_count(requests)
        now, allowlist = self.now(), self.allowlist()
        drafts = [to_override(request, actor.signature, now) for request in requests]
        for draft in drafts:
            _guard(draft, allowlist)
        if doubts := self.doubts().about([one for one, its in zip(drafts, requests, strict=True) if not its.force]):
            raise OverrideRefused(f"{doubts[0]} (`force` saves it anyway)")
        if resets := [draft for draft in drafts if draft.action == "reset"]:
            try:
                with_keys = {one.id: one for one in with_refused_keys(self._store, resets, to_milliseconds(now))}
                drafts = [with_keys.get(draft.id, draft) for draft in drafts]
            except StoreError:
                if any("/" in reset.ip for reset in resets):  # A limiter knows none of a network's keys by itself.
                    raise
        with self.state.writing() as db:
            now = self.now()
            plans = _plan(db, list(zip(drafts, requests, strict=True)), now)
            for plan in plans:
                for old in plan.replaced:
                    _end(db, old, actor, now, _REPLACINGS)
            if overrides.count_in_force(db, now) + len(plans) > MOST_IN_FORCE:
                raise OverrideRefused(f"at most {MOST_IN_FORCE:,} overrides can be in force")
            made = save(db, [plan.override for plan in plans], actor, now)
            return [plan._replace(override=override) for plan, override in zip(plans, made, strict=True)]

    def end(self, override_id: str, actor: Actor) -> Override:
        with self.state.writing() as db:
            now, override = self.now(), overrides.with_id(db, override_id)
            if override is None or override.expires_at <= now:
                raise NotFound(f"no override in force has the id {override_id}")
            return _end(db, override, actor, now, _ENDINGS)

    def lift_allowlisted(self) -> None:
        """End the blocks that `never_block` has come to overlap."""
        with self.state.reading() as db:
            blocks = [one for one in overrides.in_force(db, self.now(), action="block") if one.ip]
        for block in blocks:
            network = ipaddress.ip_network(block.ip)
            if any(overlaps(listed, network) for listed in self._settings.never_block):
                with suppress(NotFound):  # Another process came first.
                    self.end(block.id, _NEVER_BLOCK)

    def clear_proxies(self, service: str, actor: Actor) -> None:
        """Take a service's trusted proxies off the allowlist. Its running limiters report theirs again."""
        with self.state.writing() as db:
            now = self.now()
            if not (proxies := Allowlist(db, [], now).proxies.get(service)):
                raise NotFound(f"the allowlist has no proxy of a service named {service}")
            overrides.clear_proxies(db, service)
            labels, listed = {"service": service}, ", ".join(map(str, proxies[:100]))
            audit.add(
                db, AuditEntry(now, actor, "clear-proxies", "cleared the proxies of", labels=labels, detail=listed)
            )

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


def _name(follower: Follower) -> dict[str, Any]:
    return {name: getattr(follower, name) for name in _PROCESS}


def _plan(db: Transaction, asked: Sequence[tuple[Override, OverrideRequest]], now: datetime) -> list[Saved]:
    """Of drafts with the same terms, the last counts. A reset has done its work at once, so nothing replaces it."""

    def terms(override: Override) -> tuple[str, ...]:
        return tuple(getattr(override, name) for name in _TERMS)

    rivals: dict[tuple[str, ...], list[Override]] = defaultdict(list)
    for old in overrides.in_force(db, now, **{name: [*{getattr(one, name) for one, _ in asked}] for name in _TERMS}):
        rivals[terms(old)] += [old] * (old.action != "reset")
    plans = {}
    for draft, request in asked:
        plan = plans[terms(draft)] = Saved(draft, [], [])
        for old in rivals[terms(draft)]:
            is_chosen = request.replace is True or old.id in (request.replace or ())
            (plan.kept if _outlasts(old, draft) and not is_chosen else plan.replaced).append(old)
    return list(plans.values())


def _outlasts(old: Override, new: Override) -> bool:
    return old.expires_at > new.expires_at


def _in_words(override: Override) -> str:
    what = "the block" if override.action == "block" else f"the limit of {override.limit}"
    until = iso(override.expires_at.replace(microsecond=0))
    return f"{what} that {override.created_by} put on {' '.join(override.subject.values())} until {until}"


def _end(db: Transaction, override: Override, actor: Actor, now: datetime, summaries: dict[str, str]) -> Override:
    detail = f"it was to last until {iso(override.expires_at)}" if summaries is _REPLACINGS else ""
    audit.add(db, replace(_entry(override, actor, now, "end-override", summaries, detail), until=None))
    return overrides.end(db, override, actor.signature, now)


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


def _guard(draft: Override, allowlist: Allowlist) -> None:
    network = ipaddress.ip_network(draft.ip) if draft.action == "block" and draft.ip else None
    if network and (why := allowlist.reason(network, draft.service)):
        raise OverrideRefused(f"{draft.ip} cannot be blocked: {why}")


def _entry(
    override: Override, actor: Actor, now: datetime, action: AuditAction, summaries: dict[str, str], detail: str
) -> AuditEntry:
    scope = {name: value for name in ("service", "policy", "limit") if (value := getattr(override, name))}
    until = None if override.action == "reset" else override.expires_at
    summary = summaries[override.action]
    return AuditEntry(now, actor, action, summary, override.id, override.alert, override.subject | scope, until, detail)
