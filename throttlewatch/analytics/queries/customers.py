"""One caller, whether refused or not: finding them, what they asked, and what was refused."""

import ipaddress
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import list_literal
from throttlewatch.analytics.queries.demand.reports import KEY_LENGTH, PolicyReports, ReportedPolicy
from throttlewatch.analytics.queries.pages.narrowing import can_narrow, narrow
from throttlewatch.analytics.queries.pages.scope import CALLER_FILTERS, DAY_SECONDS, HOUR_SECONDS, Scope, in_network
from throttlewatch.analytics.queries.usage import (
    CUSTOMER,
    TREND_DAYS,
    Quota,
    UsageDay,
    UsageQueries,
    among_keys,
    last_days,
    of_policy,
)
from throttlewatch.events import clip
from throttlewatch.text import fold

MOST_LISTED = 50
_LONGEST_KEY = 256
_FINGERPRINT = "'sha256:[0-9a-f]{16}'"
_IS_THEIR_KEY = """(has({keys:Array(String)}, key)
    OR (position(key, '|') > 0 AND hasAny(splitByChar('|', key), {keys:Array(String)})))"""


@dataclass(frozen=True)
class RefusalGroup:
    """Those of one policy for one cause. With `of_account`, they were aimed at the customer's account, by anyone."""

    service: str
    policy: str
    enforced: bool
    of_account: bool
    key_kind: str
    limit: int | None
    is_oversize: bool
    requests: int
    first: datetime
    last: datetime
    last_wait_seconds: float | None
    endpoint: str
    endpoints: int
    addresses: list[str]
    """Some of those that they came from, the latest first."""
    as_client: bool
    as_user: bool
    """Whether the name was the client id in any of them, and the user."""


@dataclass(frozen=True)
class Listing:
    """The reports of one plan in one `bucket` of time. `last` is the time of the latest that lists them, if any does.

    In `sampled_minutes` some report left out light keys and did not list theirs, which peaked at `at_most`.
    """

    service: str
    policy: str
    plan: str
    bucket: int
    last: datetime | None
    terms: list[ReportedPolicy]
    """Of the reports that list them, the latest last."""
    sampled_minutes: int
    at_most: int


def find(store: EventStore, scope: Scope, text: str) -> set[str]:
    """Names that hold `text`, or addresses in the network that it is: of keys, refusals and login attempts.

    Of very many, the shortest, since those are the nearest to it.
    """
    scope = scope.only("service")
    holds = "positionCaseInsensitiveUTF8(name, {text:String}) > 0"
    if network := in_network("substringIndex(name, '/', 1)", text):
        holds = network
    refused = scope.rollup(
        "rejections",
        "client, ip, user",
        "count()",
        grain=DAY_SECONDS,
        also=f"arrayExists(name -> {holds}, [client, ip, user])",
    )
    locked = scope.rollup("rejections", "target", "count()", also=holds.replace("name", "target"))
    in_key = "true" if network else holds
    rows = scope.query(
        store,
        f"""SELECT DISTINCT name FROM (
            SELECT arrayJoin(if(position(key_kind, '+') > 0, splitByChar('|', {CUSTOMER}), [{CUSTOMER}])) AS name
            FROM (
                SELECT DISTINCT key_kind, arrayJoin(arrayFilter(name -> {in_key}, keys)) AS key
                FROM demand WHERE {scope.where}
                UNION ALL SELECT key_kind, key FROM usage_entries
                WHERE {" AND ".join([last_days(scope.end - 1), *scope.conditions, in_key.replace("name", "key")])}
                GROUP BY ALL
            ) WHERE key_kind != 'global'
            UNION ALL SELECT arrayJoin([client, ip, user]) AS name FROM {refused}
            UNION ALL SELECT target AS name FROM {locked}
            UNION ALL SELECT arrayJoin([client, ip, user, target]) AS name FROM attempts WHERE {scope.where}
        ) WHERE {holds} ORDER BY length(name), name LIMIT {MOST_LISTED + 1}""",
        text=text,
    )
    return {row["name"] for row in rows}


class CustomerQueries:
    """Of the scope's `name`, which may be an account's too, or else of its `ip` or `network`."""

    def __init__(self, store: EventStore, scope: Scope) -> None:
        self._store, self._scope = store, scope.only("service", "policy")
        field = next(field for field in CALLER_FILTERS if field in scope.filters)
        self.name = scope.filters[field]
        self._names = {field: self.name, "name": self.name, "folded": clip(fold(self.name))}
        [self._theirs] = narrow(store, scope.only(field)).conditions

    def refusals(self) -> list[RefusalGroup]:
        """The latest first."""
        is_lock = "key_kind = 'target' AND target = {folded:String}"
        causes = {"false": f"{self._theirs} AND NOT ({is_lock})", "true": is_lock}
        if can_narrow(self._store, self._scope):  # Only the table has these columns, so say when to look in it.
            minutes = f"SELECT toStartOfMinute(ts) FROM rejections WHERE {self._scope.where} AND {self._theirs}"
            causes["false"] += f" AND toStartOfMinute(ts) IN ({minutes})"
            aimed = self._scope.rollup("rejections", "policy", "count()", also=is_lock, step=HOUR_SECONDS)
            causes["true"] += f" AND toStartOfHour(ts) IN (SELECT toDateTime(bucket) FROM {aimed})"
        if self._theirs == "false":
            del causes["false"]
        parts = (
            f"""SELECT service, policy, enforced, {of_account} AS of_account, key_kind, `limit`,
                       toBool(status = 413 AND NOT ifNull(retry_after, 0)) AS is_oversize, endpoint AS its_endpoint,
                       count() AS refused, min(ts) AS earliest, max(ts) AS latest, groupUniqArray(10)(ip) AS ips,
                       argMax((retry_after, ip), ts) AS newest, max(user = {{folded:String}}) AS is_user,
                       max(client = {{name:String}} AND client_kind = 'client') AS is_client
                FROM rejections WHERE {self._scope.where} AND {condition} GROUP BY ALL"""
            for of_account, condition in causes.items()
        )
        rows = self._ask(f"""
            SELECT service, policy, enforced, of_account, key_kind, `limit`, is_oversize, sum(refused) AS requests,
                   min(earliest) AS first, max(latest) AS last, argMax(newest, latest).1 AS last_wait_seconds,
                   argMax(its_endpoint, refused) AS endpoint, count() AS endpoints,
                   arrayDistinct([argMax(newest, latest).2] || groupUniqArrayArray(10)(ips)) AS addresses,
                   toBool(max(is_client)) AS as_client, toBool(max(is_user)) AS as_user
            FROM ({" UNION ALL ".join(parts)}) GROUP BY ALL ORDER BY last DESC LIMIT {MOST_LISTED}""")
        return [RefusalGroup(**row) for row in rows]

    def api_keys(self) -> list[dict[str, Any]]:
        """The `fingerprint` of each key that an event ties to them, with when it was `last_seen` and its `refusals`."""
        in_reports = f"arrayFilter(key -> {_IS_THEIR_KEY}, keys)"
        return self._ask(
            f"""SELECT fingerprint, max(seen) AS last_seen, sum(refused) AS refusals FROM (
                SELECT extract(key, {_FINGERPRINT}) AS fingerprint, max(ts) AS seen, countIf(enforced) AS refused
                FROM rejections WHERE {self._scope.where} AND {self._theirs} AND position(key_kind, 'api_key') > 0
                GROUP BY fingerprint
                UNION ALL
                SELECT extract(arrayJoin({in_reports}), {_FINGERPRINT}) AS fingerprint, max(ts), 0
                FROM demand WHERE {self._scope.where} AND position(key_kind, 'api_key') > 0 GROUP BY fingerprint
            ) WHERE fingerprint != '' GROUP BY fingerprint ORDER BY last_seen DESC, fingerprint LIMIT {MOST_LISTED}""",
            keys=self.keys(),
        )

    def keys(self) -> list[str]:
        """Each form in which a report may name them."""
        name, folded = self.name, fold(self.name)
        forms = [name, folded, f"client:{name}", f"user:{folded}"]
        with suppress(ValueError):  # An IPv6 address is counted under its prefix.
            address = ipaddress.IPv6Address(name)
            forms += [str(ipaddress.ip_network((address, bits), strict=False)) for bits in range(16, 129)]
        return list({clip(form, length) for form in forms for length in (KEY_LENGTH, _LONGEST_KEY)})

    def usage(self, keys: list[str], at: int, is_now: bool) -> tuple[list[Quota], list[UsageDay]]:
        """Their quotas, the largest share first, and their days: enough to tell the level on each of the last."""
        combined = f"position(key_kind, '+') > 0 AND hasAny(splitByChar('|', key), [{list_literal(keys)[1:-1]}])"
        policies = f"{of_policy(self._scope.filters)} AND key_kind != 'global'"
        usage = UsageQueries(self._store, at, f"({among_keys(keys)} OR ({combined})) AND {policies}", is_now)
        days = usage.days(2 * TREND_DAYS)
        usage = replace(usage, where=f"{among_keys(day.key for day in days)} AND {policies}")
        return usage.quotas({day.period for day in days}, limit=MOST_LISTED)[0], days

    def listings(self, keys: list[str], step_seconds: int, but: Collection[tuple[str, str]]) -> list[Listing]:
        """Of every service and policy `but` those."""
        others = "".join(f" AND NOT ({of_policy({'service': service, 'policy': policy})})" for service, policy in but)
        rows = self._ask(
            f"""SELECT service, policy, plan, intDiv(toUInt32(ts), {step_seconds:d}) * {step_seconds:d} AS bucket,
                   maxOrNullIf(ts, notEmpty(own)) AS last,
                   groupUniqArrayArray(own) AS terms,
                   argMaxIf(own[1], ts, notEmpty(own)) AS latest,
                   countIf(hidden > 0) AS sampled_minutes, max(hidden) AS at_most
            FROM (
                SELECT service, policy, plan, ts, sumIf(cutoff, NOT has_key) AS hidden,
                    groupUniqArrayIf((algorithm, `limit`, period, burst, key_kind, enforced), has_key) AS own
                FROM (
                    SELECT *, if(position(key_kind, '+') > 0 OR key_kind = 'captures',
                        arrayExists(key -> {_IS_THEIR_KEY}, keys), hasAny(keys, {{keys:Array(String)}})) AS has_key
                    FROM demand WHERE {self._scope.where} AND key_kind != 'global' {others}
                ) GROUP BY ALL
            ) GROUP BY service, policy, plan, bucket ORDER BY bucket, last, plan""",
            keys=keys,
        )
        for row in rows:
            ordered = sorted(row["terms"], key=row.pop("latest").__eq__)
            row["terms"] = [ReportedPolicy(*(row["service"], row["policy"], *each, row["plan"])) for each in ordered]
        return [Listing(**row) for row in rows]

    def peaks(self, reports: PolicyReports, keys: list[str], step_seconds: int) -> list[dict[str, Any]]:
        """For each `bucket` in which they were listed: the `peak` of their heaviest key, and what they `asked`."""
        bucket = f"intDiv(greatest(centre, {self._scope.start:d}), {step_seconds:d}) * {step_seconds:d}"
        return self._ask(
            f"""SELECT {bucket} AS bucket, max(latest_high) AS peak, sum(requests) AS asked
            FROM ({reports.peaks_sql(key_test=_IS_THEIR_KEY)}) WHERE minutes > 0 GROUP BY bucket""",
            keys=keys,
            **reports.parameters,
        )

    def _ask(self, sql: str, **parameters: Any) -> list[dict[str, Any]]:
        return self._scope.query(self._store, sql, **self._names, **parameters)
