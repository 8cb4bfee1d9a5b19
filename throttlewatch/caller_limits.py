"""What a caller's limit is or was, and why: the limiter's own code, run on the policies that limiters reported."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import lru_cache
from typing import Any, Self

import msgspec

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.changes import Change, unreported_policies
from throttlewatch.analytics.queries.demand.reports import ReportedPolicy
from throttlewatch.analytics.writing.versions import Version, read_runs, read_versions, succession
from throttlewatch.limiter.policies.keys import fingerprint
from throttlewatch.limiter.policies.matching import Policies
from throttlewatch.limiter.policies.override_index import OverrideIndex
from throttlewatch.limiter.policies.paths import EndpointNames
from throttlewatch.limiter.policies.policy import Policy
from throttlewatch.limiter.policies.schema import DEFAULT_GROUP, KEY_PARTS, LimiterConfig
from throttlewatch.limiter.policies.values import Rate, parse_allowance
from throttlewatch.limiter.reporting.versions import REPORTED_KEYS, user_digest
from throttlewatch.limiter.request import Limits, Request
from throttlewatch.state.override_records import Override
from throttlewatch.times import to_milliseconds, to_time

_RECENT = timedelta(days=7)


@dataclass(frozen=True)
class Caller:
    """What is known of one. An empty field is not known."""

    client: str = ""
    user: str = ""
    ip: str = ""
    fingerprint: str = ""
    """Of its API key."""
    target: str = ""
    counted_by: Collection[str] = ()
    """Policies that have counted it, the latest first. Events carry no groups, so only these can tell its group."""
    plan: str = ""
    limits: Limits | None = None
    """Its contract. Only the `limit` of its rejections and of its usage tell of one."""

    @property
    def request(self) -> Request:
        names = {"client": self.client, "user": self.user, "api_key": self.fingerprint, "target": self.target}
        return msgspec.structs.replace(Request(ip=self.ip), **{name: text or None for name, text in names.items()})


@dataclass(frozen=True)
class CallerLimit:
    policy: str
    mode: str
    key_kind: str
    rate: Rate
    """What the limiter holds this caller to. Its amount may be `UNLIMITED`."""
    burst: int
    stated: Rate
    """The policy's own `limit`."""
    network: str
    override: Override | None
    applies: bool | None
    """None where that depends on something unknown."""
    why: str


@dataclass(frozen=True)
class PolicyVersion:
    """A service's policies from `since` on."""

    service: str
    since: datetime
    policies: Policies
    is_reported: bool = True
    """False if only `demand` tells of them: then idle policies, matches, networks and exclusions are missing."""

    @classmethod
    def unknown(cls, service: str) -> Self:
        """For a service of which nothing tells. It still says which overrides name a caller."""
        return cls(service, to_time(0), _from_demand(service, []), False)

    @property
    def config(self) -> LimiterConfig:
        return self.policies.config

    def overrides_of(self, caller: Caller, overrides: Iterable[Override], at: datetime) -> list[Override]:
        """Those that a limiter applies to the caller at that time, blocks too. Of several, the first wins."""
        index, by_id = OverrideIndex(), {}
        for override in sorted(overrides, key=lambda each: (each.created_at, each.change)):
            if override.service in ("", self.service) and override.created_at <= at and override.action != "reset":
                by_id[override.id], entry = override, override.entry()
                if entry.client and entry.client == caller.fingerprint:  # The limiter expects the key itself.
                    entry.client = fingerprint(entry.client)
                index.add(entry)
        address = self.policies.address(caller.request)
        found = self.policies.in_force(index.find(caller.request, address), address, at.timestamp())
        return [by_id[each] for each in dict.fromkeys(entry.id for entry in found)]

    def excludes(self, caller: Caller) -> bool:
        return self.policies.excludes(Request(user=user_digest(caller.user)), self.policies.address(caller.request))

    def limits(
        self, caller: Caller, overrides: Iterable[Override], at: datetime, only: Iterable[str] = ()
    ) -> list[CallerLimit]:
        """One for each policy, or for `only` those."""
        theirs, address = self.overrides_of(caller, overrides, at), self.policies.address(caller.request)
        entries = [override.entry() for override in theirs]
        is_excluded, requests, limits = self.excludes(caller), self._possible_requests(caller), []
        for name in only or self.policies.by_name:
            policy = self.policies.by_name[name]
            rate = policy.rate_for(address, entries, caller.plan, caller.limits)
            override = next((each for each in theirs if (each.action, each.policy) == ("limit", name)), None)
            covered = {self._covers(policy, request) for request in requests}
            covered |= {True} if name in caller.counted_by else set()
            applies = not is_excluded and policy.on and (covered.pop() if len(covered) == 1 else None)
            reasons = [f"an override for {', '.join(override.subject.values())}"] if override else []
            reasons += ["their contract"] if (caller.limits or {}).get(name) is not None else []
            reasons += [f"the plan {rate.plan}"] if rate.plan in policy.by_plan else []
            reasons += [f"the network {rate.variant}"] if rate.variant else []
            own = "the policy's own limit" + f", under the profile {self.config.profile}" * bool(self.config.profile)
            why = " on top of ".join(reasons) or own
            limits.append(
                CallerLimit(
                    name,
                    policy.config.mode or self.config.mode,
                    policy.key_kind,
                    Rate(rate.limit, rate.period),
                    rate.burst,
                    policy.config.limit,
                    rate.variant,
                    override,
                    applies,
                    "an exclusion" if is_excluded else why,
                )
            )
        return limits

    def _covers(self, policy: Policy, request: Request) -> bool:
        return self.policies.covers_caller(policy, request) and bool(request.user or "user" not in policy.config.key)

    def _possible_requests(self, caller: Caller) -> list[Request]:
        """In each group, and signed in or not: those that fit which policies have counted the caller."""
        named = {group for policy in self.config.policies.values() for group in policy.match.groups}
        groups: list[list[str]] = [*(self.config.groups.values() or ([name] for name in named - {DEFAULT_GROUP})), []]
        users = [caller.user] if caller.user else [None, "someone"]
        requests = [Request(user=user, groups=own) for own in groups for user in users]
        for policy in filter(None, map(self.policies.by_name.get, caller.counted_by)):
            requests = [request for request in requests if self._covers(policy, request)] or requests
        return requests


class PolicyHistory:
    """The versions of one service, or of all, from `start` to `end`. Raises `StoreError`."""

    def __init__(self, store: EventStore, start: datetime, end: datetime, service: str = "") -> None:
        first, last = to_milliseconds(start), to_milliseconds(end)
        by_service, timelines, stopped = read_runs(store, [service] if service else (), first), {}, {}
        reports = read_versions(store, {run.version for runs in by_service.values() for run in runs})
        files = {number: version._replace(release="") for number, version in reports.items()}
        for name, runs in by_service.items():
            turns = [turn for turn in succession(runs, files) if turn[0] <= last]
            stopped[name] = to_time(max(run.ended for run in runs))
            if turns and stopped[name] >= start - _RECENT:
                timelines[name] = turns[max(bisect_right(turns, first, key=lambda turn: turn[0]) - 1, 0) :]
        unreported = unreported_policies(store, start if start < end else end - _RECENT, end)
        self.versions: dict[str, list[PolicyVersion]] = {}
        """By service, oldest first."""
        for name in sorted({*timelines, *(terms.service for terms in unreported if service in ("", terms.service))}):
            versions = self.versions[name] = []
            inferred = _from_demand(name, unreported)
            for at, version in timelines.get(name, ()):
                policies = _reported(version)
                versions.append(PolicyVersion(name, to_time(at), policies or inferred, policies is not None))
            if not versions or (inferred.by_name and versions[0].since > start):
                versions.insert(0, PolicyVersion(name, to_time(0), inferred, False))
            if inferred.by_name and name in timelines and stopped[name] < end:  # An older limiter may have come back.
                since = stopped[name]
                if (later := _from_demand(name, unreported_policies(store, since, end))).by_name:
                    versions.append(PolicyVersion(name, since, later, False))

    def at(self, service: str, time: datetime) -> PolicyVersion | None:
        versions = self.versions.get(service, [])
        return versions[found - 1] if (found := bisect_right(versions, time, key=lambda one: one.since)) else None


def policies_at(store: EventStore, at: datetime, service: str = "") -> list[PolicyVersion]:
    """Of each service that ran at that time or in the week before. Raises `StoreError`."""
    return [versions[-1] for versions in PolicyHistory(store, at, at, service).versions.values()]


@lru_cache(64)
def _reported(version: Version) -> Policies | None:
    """None if it has no policy file, or one that only a newer release can read."""
    try:
        keys = msgspec.json.decode(version.config or "{}")
        if keys.keys() - REPORTED_KEYS:
            return None
        return _ready(LimiterConfig.model_validate(keys).model_copy(update={"profile": version.profile or None}))
    except ValueError:
        return None


def _from_demand(service: str, reported: Sequence[ReportedPolicy]) -> Policies:
    policies: dict[str, Any] = {}
    for terms in (terms for terms in reported if terms.service == service):
        parts = terms.key_kind.split("+")
        captures = "".join(f"/{{{part.replace('captures', 'any')}}}" for part in parts if part not in KEY_PARTS[:-1])
        keys: dict[str, Any] = {"limit": str(Rate(terms.limit, terms.period)), "algorithm": terms.algorithm}
        keys |= {"key": parts, "mode": "enforce" if terms.enforced else "log_only", "match": {"path": captures or None}}
        keys["burst"] = terms.burst if terms.algorithm == "token_bucket" else None
        try:
            policies |= LimiterConfig.model_validate({"policies": {terms.policy: keys}}).policies
        except ValueError:  # Another sender's policy, which is like none of ours.
            continue
    return _ready(LimiterConfig(policies=policies))


def _ready(config: LimiterConfig) -> Policies:
    return Policies(config, OverrideIndex(), EndpointNames())


def only_gives_room(change: Change, limit: tuple[int, float]) -> bool:
    """Whether it adds networks or plans, or raises their limits, and lowers nobody's. `limit` is the policy's own."""
    if change.setting not in ("networks", "plans"):
        return False
    try:
        before, after = (msgspec.json.decode(text or "{}", type=dict) for text in (change.before, change.after))
        if not change.policy:
            return all(after.get(name) == members for name, members in before.items())
        pairs = [
            [parse_allowance(side[name]) if name in side else Rate(*limit) for side in (before, after)]
            for name in before | after
        ]
    except (ValueError, msgspec.DecodeError):  # Any sender can report policies.
        return False
    return all(new.amount >= old.amount and new.amount * old.period >= old.amount * new.period for old, new in pairs)
