"""Where one caller stands: their limits, their use of each, and why they were refused."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, tzinfo
from functools import cached_property
from typing import Any

from throttlewatch.advice.explaining import explain
from throttlewatch.advice.plans import PlanHistory, Subscription, Trace
from throttlewatch.advice.quotas import daily_levels, held_to
from throttlewatch.advice.recommend import unit_of
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.customers import CustomerQueries, Listing, RefusalGroup
from throttlewatch.analytics.queries.demand.reports import PolicyReports
from throttlewatch.analytics.queries.pages.scope import MINUTE_SECONDS, Scope, utc_datetime
from throttlewatch.analytics.queries.usage import Quota, UsageDay
from throttlewatch.caller_limits import Caller, CallerLimit, PolicyHistory, PolicyVersion
from throttlewatch.events import BLOCKED, CONTRACT
from throttlewatch.limiter.policies.schema import PolicyConfig
from throttlewatch.limiter.policies.values import UNLIMITED, Rate
from throttlewatch.overrides.api import OverrideApi
from throttlewatch.overrides.requests import read_network
from throttlewatch.state.override_records import Override

_MOST_BUCKETS = 180
_MOST_OVERRIDES = 1000
_MOST_ADDRESSES = 20

Names = tuple[str, str]
"""A service and a policy."""


class Customer:
    """The scope's `name`, `ip` or `network`, with each address and API key that events tie to it."""

    def __init__(self, store: EventStore, api: OverrideApi, scope: Scope) -> None:
        self._store, self._api, self._scope = store, api, scope
        self._queries = CustomerQueries(store, scope)
        self._name = self._queries.name
        self._range = utc_datetime(scope.start), utc_datetime(scope.end)
        self._last_moment = min(api.now(), utc_datetime(scope.end - 0.001))
        self._refusals = self._queries.refusals()
        self.api_keys = self._queries.api_keys()
        self._fingerprints = [key["fingerprint"] for key in self.api_keys]
        own = [group for group in self._refusals if not group.of_account]
        self._addresses = list(dict.fromkeys(ip for group in own for ip in group.addresses if ip))[:_MOST_ADDRESSES]
        self._kinds = {kind for group in own for kind in ["client"] * group.as_client + ["user"] * group.as_user}
        self._keys = [*self._queries.keys(), *self._fingerprints]
        self._step = max(scope.step(_MOST_BUCKETS), MINUTE_SECONDS)

    @cached_property
    def overrides(self) -> list[Override]:
        """All that name them, one of their keys or one of their addresses, past ones too. The newest first."""
        names = dict.fromkeys([self._name, *self._fingerprints, *self._addresses])
        found = {one for name in names for one in self._api.listed(past=None, limit=_MOST_OVERRIDES, caller=name)[0]}
        return sorted(found, key=lambda override: (override.created_at, override.change), reverse=True)

    @cached_property
    def _usage(self) -> tuple[list[Quota], list[UsageDay]]:
        is_now = self._last_moment < utc_datetime(self._scope.end - 0.001)
        return self._queries.usage(self._keys, int(self._last_moment.timestamp()), is_now)

    @cached_property
    def _history(self) -> PolicyHistory:
        start = min([self._range[0], *(quota.last_seen for quota in self._usage[0])])
        return PolicyHistory(self._store, start, self._range[1], self._scope.filters.get("service", ""))

    @cached_property
    def _listings(self) -> dict[Names, list[Listing]]:
        """Oldest first. A quota needs none, since its usage is exact."""
        found = defaultdict(list)
        if self._history.versions:
            quotas = {(quota.service, quota.policy) for quota in self._usage[0]}
            for listing in self._queries.listings(self._keys, self._step, but=quotas):
                found[listing.service, listing.policy].append(listing)
        return found

    @cached_property
    def _plans(self) -> dict[str, PlanHistory]:
        traces: dict[str, list[Trace]] = defaultdict(list)
        for quota in self._usage[0]:
            rate = Rate(quota.limit or UNLIMITED, quota.period)
            is_stated = any(rate.amount == one.amount for one in self._stated(quota.service, quota.policy, quota.plan))
            contract = None if is_stated else str(rate)
            traces[quota.service].append(Trace(quota.last_seen, quota.policy, quota.plan, contract))
        for names, listings in self._listings.items():
            stated = {rate.amount for rate in self._stated(*names)}
            met = [one for one in self._refusals if (one.service, one.policy) == names and one.limit not in stated]
            for plan, at in ((listing.plan, listing.last) for listing in listings if listing.last):
                amount = min(((abs(one.last - at), one.limit or 0) for one in met), default=(0, 0))[1]
                traces[names[0]].append(Trace(at, names[1], plan, str(amount or "") if plan == CONTRACT else None))
        return {name: PlanHistory(traces[name], versions) for name, versions in self._history.versions.items()}

    def _stated(self, service: str, policy: str, plan: str | None = None) -> Iterator[Rate]:
        """Every limit that is no contract's: those of the file in any version, on this plan or any, and overrides'."""
        for version in self._history.versions.get(service, []):
            if its := version.policies.by_name.get(policy):
                plans = its.config.plans
                yield from its.config.networks.values()
                yield from [its.config.limit, *plans.values()] if plan is None else [plans.get(plan, its.config.limit)]
                for each in self.overrides:
                    if (each.action, each.policy) == ("limit", policy):
                        changed = its.rate.changed_to(each.limit)
                        yield Rate(changed.limit, changed.period)

    def _callers(self, addresses: Sequence[str], bought: Subscription | None = None) -> list[Caller]:
        """The latest first. Unless events say which the name is, it is taken for both a client id and a user."""
        name, kinds, (plan, contracts) = self._name, self._kinds or {"client", "user"}, bought or Subscription()
        anyone = Caller(plan=plan, limits={policy: limit for policy, limit in contracts.items() if limit})
        if read_network(name):
            return [replace(anyone, ip=name.partition("/")[0])]
        client, user = (name if kind in kinds else "" for kind in ("client", "user"))
        ip, fingerprint = next(iter(addresses), ""), next(iter(self._fingerprints), "")
        latest = replace(anyone, client=client, user=user, target=user, ip=ip, fingerprint=fingerprint)
        others = [replace(latest, fingerprint=key) for key in self._fingerprints[1:]]
        return [latest, *others, *(replace(latest, ip=ip) for ip in addresses[1:])]

    def refusals(self, zone: tzinfo) -> list[dict[str, Any]]:
        rows = []
        for group in self._refusals:
            version = self._history.at(group.service, group.last) or PolicyVersion.unknown(group.service)
            blocks = self._blocks(group, version) if group.policy == BLOCKED else []
            rate = next((rate for rate in self._rates(group) if rate.amount == group.limit), None)
            sentence = explain(group, rate, version.config.policies.get(group.policy), blocks, zone)
            rows.append(vars(group) | {"sentence": sentence, "blocks": self._api.describe(blocks) if blocks else []})
        return rows

    def _rates(self, group: RefusalGroup) -> Iterator[Rate]:
        """Those that may have held, the likeliest first. During a rollout, an earlier version's does too."""
        for day in reversed(self._usage[1]):
            if day[:2] == (group.service, group.policy) and day.day <= group.last.date():
                yield Rate(day.limit, day.period)
        for version in reversed(self._history.versions.get(group.service, [])):
            if version.since <= group.last and group.policy in version.config.policies:
                plan = self._plans[group.service].at(group.last).plan
                for caller in self._callers(group.addresses, Subscription(plan)):
                    limits = version.limits(caller, self.overrides, group.last)
                    yield from (limit.rate for limit in limits if limit.policy == group.policy)
                yield from (config := version.config.policies[group.policy]).plans.values()
                yield config.limit

    def _blocks(self, group: RefusalGroup, version: PolicyVersion) -> list[Override]:
        callers = self._callers(group.addresses)
        return [
            block
            for block in self.overrides
            if block.action == "block" and block.created_at <= group.last
            if any(version.overrides_of(caller, [block], max(block.created_at, group.first)) for caller in callers)
        ]

    def limits(self) -> dict[str, Any]:
        """Those that may apply to them at the range's end, with their use. `unreported` services say too little."""
        counted = [(group.last, group.service, group.policy, "") for group in self._refusals]
        counted += [(quota.last_seen, quota.service, quota.policy, quota.key_kind) for quota in self._usage[0]]
        for names, listings in self._listings.items():
            counted += [(each.last, *names, each.terms[-1].key_kind) for each in listings if each.last]
        self._kinds |= {kind for *_, kind in counted} & {"client", "user"}
        latest_first = dict.fromkeys(each[1:3] for each in sorted(counted, reverse=True))
        versions = list(filter(None, (self._history.at(name, self._last_moment) for name in self._history.versions)))
        rows = [
            row
            for version in versions
            for row in self._rows(version, [policy for service, policy in latest_first if service == version.service])
        ]
        rows.sort(key=lambda row: (not row["quotas"], not row["demand"], not row["applies"], row["policy"]))
        services = {*self._history.versions, *(group.service for group in self._refusals)}
        caller = self._callers(self._addresses)[0]
        plans = {service: history.at(self._last_moment).plan for service, history in self._plans.items()}
        return {
            "rows": rows,
            "plans": {service: plan for service, plan in plans.items() if plan},
            "profiles": {version.service: version.config.profile for version in versions if version.config.profile},
            "excluded": [version.service for version in versions if version.excludes(caller)],
            "unreported": sorted(services - {version.service for version in versions if version.is_reported}),
        }

    def _rows(self, version: PolicyVersion, counted_by: list[str]) -> Iterator[dict[str, Any]]:
        bought = self._plans[version.service].at(self._last_moment)
        callers = [replace(caller, counted_by=counted_by) for caller in self._callers(self._addresses, bought)]
        for limits in zip(*(version.limits(each, self.overrides, self._last_moment) for each in callers), strict=True):
            limit, config = limits[0], version.config.policies[limits[0].policy]
            if limit.applies is False or self._scope.filters.get("policy", limit.policy) != limit.policy:
                continue
            others = {f"{each.rate} by {each.why}" for each in limits if each.rate != limit.rate}
            if not (limit.override or bought.contracts.get(limit.policy) is not None or bought.plan in config.plans):
                if not callers[0].ip:
                    others |= {f"{rate} from the network {network}" for network, rate in config.networks.items()}
                if not (bought.plan or limit.policy in bought.contracts):
                    others |= {f"{rate} on the plan {plan}" for plan, rate in config.plans.items()}
            row = {"service": version.service, "policy": limit.policy, "mode": limit.mode, "key_kind": limit.key_kind}
            row |= {"limit": str(limit.stated), "why": limit.why}
            yield (
                row
                | {"other_limits": sorted(others), "applies": limit.applies, "groups": config.match.groups}
                | _their_limit(limit, config, bought)
                | self._use(version, limit)
            )

    def _use(self, version: PolicyVersion, limit: CallerLimit) -> dict[str, Any]:
        names, unit = (version.service, limit.policy), version.policies.by_name[limit.policy].unit
        listings = self._listings.get(names, [])
        if theirs := {terms.plan for listing in listings for terms in listing.terms}:
            listings = [listing for listing in listings if listing.plan in theirs]  # Each plan is sampled apart.
        quotas = [quota for quota in self._usage[0] if (quota.service, quota.policy) == names]
        if version.is_reported:
            quotas = [held_to(quota, limit.rate, self._last_moment) for quota in quotas]
        demand = self._demand(listings, unit) if theirs else None
        return {
            "unit": unit,
            "sampled_minutes": sum(listing.sampled_minutes for listing in listings),
            "unlisted_at_most": max((listing.at_most for listing in listings), default=0),
            "quotas": quotas,
            "demand": daily_levels(quotas[0], self._usage[1], self._last_moment) if quotas else demand,
        }

    def _demand(self, listings: list[Listing], unit: str) -> dict[str, Any]:
        """Over every plan that they had, and every rate of a bucket: each is measured apart."""
        terms = max((each for each in listings if each.last), key=lambda each: each.last or 0).terms[-1]
        step = self._step if terms.is_monthly else -(-terms.span_seconds // self._step) * self._step
        peak_at: dict[int, int] = {}
        hidden: dict[int, int] = {}
        requests, times = 0, list(self._scope.buckets(step))
        for past in {each.measure for listing in listings for each in listing.terms}:
            if replace(past, plan=terms.plan, limit=0) == replace(terms.measure, limit=0):
                for row in self._queries.peaks(PolicyReports(self._store, past, *self._range), self._keys, step):
                    peak_at[row["bucket"]] = max(peak_at.get(row["bucket"], 0), row["peak"])
                    requests += row["asked"]
        for listing in listings:
            time = listing.bucket // step * step
            hidden[time] = max(hidden.get(time, 0), listing.at_most)
        ends = (min(utc_datetime(time + step - 0.001), self._last_moment) for time in times)
        return {
            "unit": unit_of(terms, unit),
            "requests": requests,
            "peak": max(peak_at.values(), default=0),
            "step": step,
            "times": times,
            "peaks": list(map(peak_at.get, times)),
            "unlisted_at_most": [hidden.get(time) or None for time in times],
            "limits": [self._allowance(terms.service, terms.policy, terms.period, end) for end in ends],
        }

    def _allowance(self, service: str, policy: str, period: float, at: datetime) -> int | None:
        """In the terms in which peaks are measured. None if there was no limit, or if it is not known."""
        version, bought = self._history.at(service, at), self._plans[service].at(at)
        if not version or policy not in version.config.policies:
            return None
        [limit] = version.limits(self._callers(self._addresses, bought)[0], self.overrides, at, [policy])
        is_unknown = bought.contracts.get(policy) == "" and not limit.override
        if limit.mode == "off" or limit.rate.amount == UNLIMITED or is_unknown:
            return None
        if version.config.policies[policy].algorithm == "token_bucket":
            return limit.burst
        return round(limit.rate.amount * period / limit.rate.period) if limit.rate.period else limit.rate.amount


def _their_limit(limit: CallerLimit, config: PolicyConfig, bought: Subscription) -> dict[str, str | None]:
    """Only a quota's usage tells a contract whole. A refusal tells its amount."""
    contract = None if limit.override else bought.contracts.get(limit.policy)
    if contract == "":
        return {"their_limit": "unknown", "why": "their contract, which only a refusal shows"}
    if contract and contract.isdecimal() and limit.rate.period:
        return {"their_limit": str(limit.rate), "why": "their contract, if it has the policy's period"}
    is_own = limit.override or limit.network or contract or bought.plan in config.plans
    return {"their_limit": str(limit.rate) if is_own else None}
