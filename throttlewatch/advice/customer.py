"""Where one customer stands: their limits, their demand against each, and why they were refused."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime, tzinfo
from functools import cached_property
from typing import Any

from throttlewatch.advice.explaining import explain
from throttlewatch.advice.recommend import unit_of
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.customers import CustomerQueries, RefusalGroup
from throttlewatch.analytics.queries.demand.reports import PolicyReports, ReportedPolicy, reported_policies
from throttlewatch.analytics.queries.pages.scope import MINUTE_SECONDS, Scope, utc_datetime
from throttlewatch.caller_limits import Caller, CallerLimit, PolicyHistory, PolicyVersion
from throttlewatch.events import BLOCKED
from throttlewatch.limiter.policies.values import Rate
from throttlewatch.overrides.api import OverrideApi
from throttlewatch.overrides.requests import read_network
from throttlewatch.state.override_records import Override

_MOST_BUCKETS = 180
_MOST_OVERRIDES = 1000
_MOST_ADDRESSES = 20


class Customer:
    """A name may stand for several callers: one for each address and API key that events tie to it."""

    def __init__(self, store: EventStore, api: OverrideApi, scope: Scope, name: str) -> None:
        self._store, self._api, self._scope, self._name = store, api, scope, name
        self._queries = CustomerQueries(store, scope, name)
        self._range = utc_datetime(scope.start), utc_datetime(scope.end)
        self._last_moment = min(api.now(), self._range[1])
        self._refusals = self._queries.refusals()
        self._fingerprints = [key["fingerprint"] for key in self._queries.api_keys()]
        own = [group for group in self._refusals if not group.of_account]
        self._addresses = list(dict.fromkeys(ip for group in own for ip in group.addresses if ip))[:_MOST_ADDRESSES]
        self._kinds = {kind for group in own for kind in ["client"] * group.as_client + ["user"] * group.as_user}
        self._known_limits: dict[tuple[str, datetime], dict[str, CallerLimit]] = {}

    @cached_property
    def _history(self) -> PolicyHistory:
        return PolicyHistory(self._store, *self._range, self._scope.filters.get("service", ""))

    @cached_property
    def overrides(self) -> list[Override]:
        """All that name them, one of their keys or one of their addresses, past ones too. The newest first."""
        names = dict.fromkeys([self._name, *self._fingerprints, *self._addresses])
        found = {one for name in names for one in self._api.listed(past=None, limit=_MOST_OVERRIDES, caller=name)[0]}
        return sorted(found, key=lambda override: (override.created_at, override.change), reverse=True)

    def _callers(self, addresses: Sequence[str]) -> list[Caller]:
        """The latest first. Unless events say which the name is, it is taken for both a client id and a user."""
        name, kinds = self._name, self._kinds or {"client", "user"}
        if read_network(name):
            return [Caller(ip=name.partition("/")[0])]
        client, user = (name if kind in kinds else "" for kind in ("client", "user"))
        latest = Caller(client, user, next(iter(addresses), ""), next(iter(self._fingerprints), ""), user)
        others = [replace(latest, fingerprint=key) for key in self._fingerprints[1:]]
        return [latest, *others, *(replace(latest, ip=ip) for ip in addresses[1:])]

    def refusals(self, zone: tzinfo) -> list[dict[str, Any]]:
        rows = []
        for group in self._refusals:
            blocks = self._blocks(group) if group.policy == BLOCKED else []
            rate = next((rate for rate in self._rates(group) if rate.amount == group.limit), None)
            sentence = explain(group, rate, blocks, zone)
            rows.append(vars(group) | {"sentence": sentence, "blocks": self._api.describe(blocks) if blocks else []})
        return rows

    def _rates(self, group: RefusalGroup) -> Iterator[Rate]:
        """Those that may have held. During a rollout, an earlier version's does too."""
        for version in reversed(self._history.versions.get(group.service, [])):
            if version.since <= group.last and group.policy in version.config.policies:
                for caller in self._callers(group.addresses):
                    limits = version.limits(caller, self.overrides, group.last)
                    yield from (limit.rate for limit in limits if limit.policy == group.policy)

    def _blocks(self, group: RefusalGroup) -> list[Override]:
        version = self._history.at(group.service, group.last) or PolicyVersion.unknown(group.service)
        callers = self._callers(group.addresses)
        return [
            block
            for block in self.overrides
            if block.action == "block" and block.created_at <= group.last
            if any(version.overrides_of(caller, [block], max(block.created_at, group.first)) for caller in callers)
        ]

    def limits(self) -> dict[str, Any]:
        """Those that may apply to them at the range's end, with their demand. `unreported` services say too little."""
        keys, step = [*self._queries.keys(), *self._fingerprints], max(self._scope.step(_MOST_BUCKETS), MINUTE_SECONDS)
        listings = defaultdict(list)
        counted_at = {(group.service, group.policy): group.last.timestamp() for group in reversed(self._refusals)}
        for listing in self._queries.listings(keys, step):
            listings[names := (listing["service"], listing["policy"])].append(listing)
            if listing["lists"]:
                counted_at[names] = max(counted_at.get(names, 0), listing["bucket"])
                self._kinds |= {self._terms[names].key_kind} & {"client", "user"}
        latest_first, rows = sorted(counted_at, key=counted_at.__getitem__, reverse=True), []
        versions = list(filter(None, (self._history.at(name, self._last_moment) for name in self._history.versions)))
        for version in versions:
            for row in self._rows(version, [policy for service, policy in latest_first if service == version.service]):
                listed = listings[names := (row["service"], row["policy"])]
                row["sampled_minutes"] = sum(listing["sampled_minutes"] for listing in listed)
                row["unlisted_at_most"] = max((listing["at_most"] for listing in listed), default=0)
                if any(listing["lists"] for listing in listed):
                    row["demand"] = self._demand(self._terms[names], keys, step, listed)
                rows.append(row)
        rows.sort(key=lambda row: (not row["demand"], not row["applies"], row["service"], row["policy"]))
        services = {*self._history.versions, *(group.service for group in self._refusals)}
        caller = self._callers(self._addresses)[0]
        return {
            "rows": rows,
            "profiles": {version.service: version.config.profile for version in versions if version.config.profile},
            "excluded": [version.service for version in versions if version.excludes(caller)],
            "unreported": sorted(services - {version.service for version in versions if version.is_reported}),
        }

    def _rows(self, version: PolicyVersion, counted_by: list[str]) -> Iterator[dict[str, Any]]:
        callers = [replace(caller, counted_by=counted_by) for caller in self._callers(self._addresses)]
        for limits in zip(*(version.limits(each, self.overrides, self._last_moment) for each in callers), strict=True):
            limit, config = limits[0], version.config.policies[limits[0].policy]
            if limit.applies is False or self._scope.filters.get("policy", limit.policy) != limit.policy:
                continue
            others = {f"{each.rate} by {each.why}" for each in limits if each.rate != limit.rate}
            if not (callers[0].ip or limit.override):
                others |= {f"{rate} from the network {network}" for network, rate in config.networks.items()}
            yield {
                "service": version.service,
                "policy": limit.policy,
                "mode": limit.mode,
                "key_kind": limit.key_kind,
                "limit": str(limit.stated),
                "their_limit": str(limit.rate) if limit.override or limit.network else None,
                "why": limit.why,
                "other_limits": sorted(others),
                "applies": limit.applies,
                "groups": config.match.groups,
                "demand": None,
            }

    @cached_property
    def _terms(self) -> dict[tuple[str, str], ReportedPolicy]:
        """How each policy's demand was last measured."""
        return {(terms.service, terms.policy): terms for terms in reported_policies(self._store, *self._range)}

    def _demand(
        self, terms: ReportedPolicy, keys: list[str], step: int, listings: list[dict[str, Any]]
    ) -> dict[str, Any]:
        step = step if terms.is_monthly else -(-terms.span_seconds // step) * step
        peak_at: dict[int, int] = {}
        hidden: dict[int, int] = {}
        requests, times = 0, list(self._scope.buckets(step))
        is_bucket = terms.algorithm == "token_bucket"  # Its demand is measured apart at each limit.
        for past in reported_policies(self._store, *self._range, past_terms=True) if is_bucket else [terms]:
            if replace(past, limit=terms.limit, burst=terms.burst, enforced=terms.enforced) == terms:
                for row in self._queries.peaks(PolicyReports(self._store, past, *self._range), keys, step):
                    peak_at[row["bucket"]] = max(peak_at.get(row["bucket"], 0), row["peak"])
                    requests += row["asked"]
        for listing in listings:
            time = listing["bucket"] // step * step
            hidden[time] = max(hidden.get(time, 0), listing["at_most"])
        ends = (min(utc_datetime(time + step - 0.001), self._last_moment) for time in times)
        return {
            "unit": unit_of(terms),
            "requests": requests,
            "peak": max(peak_at.values(), default=0),
            "step": step,
            "times": times,
            "peaks": list(map(peak_at.get, times)),
            "unlisted_at_most": [hidden.get(time) or None for time in times],
            "limits": [_allowance(self._limits_at(terms.service, end).get(terms.policy), terms) for end in ends],
        }

    def _limits_at(self, service: str, at: datetime) -> dict[str, CallerLimit]:
        if (service, at) not in self._known_limits:
            version, caller = self._history.at(service, at), self._callers(self._addresses)[0]
            limits = version.limits(caller, self.overrides, at) if version else []
            self._known_limits[service, at] = {limit.policy: limit for limit in limits}
        return self._known_limits[service, at]


def _allowance(limit: CallerLimit | None, terms: ReportedPolicy) -> int | None:
    """In the terms in which peaks are measured."""
    if limit is None or limit.mode == "off":
        return None
    if terms.algorithm == "token_bucket":
        return limit.burst
    return round(limit.rate.amount * terms.period / limit.rate.period) if limit.rate.period else limit.rate.amount
