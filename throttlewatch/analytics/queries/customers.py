"""One customer, whether refused or not: finding them, what they asked, and what was refused."""

import ipaddress
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand.reports import KEY_LENGTH, PolicyReports
from throttlewatch.analytics.queries.pages.narrowing import by_addresses, can_narrow
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope
from throttlewatch.events import clip
from throttlewatch.text import fold

MOST_LISTED = 50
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


def find(store: EventStore, scope: Scope, text: str) -> set[str]:
    """Names that hold `text`, among the keys that limiters reported, and the callers and accounts that they refused.

    Of very many, the shortest, since those are the nearest to it.
    """
    scope = scope.only("service")
    holds = "positionCaseInsensitiveUTF8(name, {text:String}) > 0"
    refused = scope.rollup(
        "rejections",
        "client, ip, user",
        "count()",
        grain=DAY_SECONDS,
        also=f"arrayExists(name -> {holds}, [client, ip, user])",
    )
    locked = scope.rollup("rejections", "target", "count()", also=holds.replace("name", "target"))
    rows = scope.query(
        store,
        f"""SELECT DISTINCT name FROM (
            SELECT replaceRegexpOne(arrayJoin(if(position(key_kind, '+') > 0, splitByChar('|', key), [key])),
                                    '^(user|client):', '') AS name
            FROM (
                SELECT DISTINCT key_kind, arrayJoin(arrayFilter(name -> {holds}, keys)) AS key
                FROM demand WHERE {scope.where} AND key_kind != 'global'
            )
            UNION ALL SELECT arrayJoin([client, ip, user]) AS name FROM {refused}
            UNION ALL SELECT target AS name FROM {locked}
        ) WHERE {holds} ORDER BY length(name), name LIMIT {MOST_LISTED + 1}""",
        text=text,
    )
    return {row["name"] for row in rows}


class CustomerQueries:
    """A customer's name is a client id, a user, an account, an address or an API key's fingerprint."""

    def __init__(self, store: EventStore, scope: Scope, name: str) -> None:
        self._store, self._scope, self._name = store, scope.only("service", "policy"), name
        self._names = {"name": clip(name), "folded": clip(fold(name))}
        self._theirs = "(client = {name:String} OR ip = {name:String} OR user = {folded:String})"
        if can_narrow(store, scope):
            self._theirs = by_addresses(store, self._scope, "any", self._theirs, **self._names).sql

    def refusals(self) -> list[RefusalGroup]:
        """The latest first."""
        causes = [("false", self._theirs)]
        aimed = self._scope.rollup("rejections", "policy", "count()", also="target = {folded:String}")
        if self._ask(f"SELECT 1 FROM {aimed} LIMIT 1"):
            is_lock = "key_kind = 'target' AND target = {folded:String}"
            causes = [("false", f"{self._theirs} AND NOT ({is_lock})"), ("true", is_lock)]
        parts = (
            f"""SELECT service, policy, enforced, {of_account} AS of_account, key_kind, `limit`,
                       toBool(status = 413) AS is_oversize, endpoint AS its_endpoint, count() AS refused,
                       min(ts) AS earliest, max(ts) AS latest, argMax((retry_after, ip), ts) AS newest,
                       groupUniqArray(10)(ip) AS ips, max(user = {{folded:String}}) AS is_user,
                       max(client = {{name:String}} AND client_kind = 'client') AS is_client
                FROM rejections WHERE {self._scope.where} AND {condition} GROUP BY ALL"""
            for of_account, condition in causes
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
        name, folded = self._name, fold(self._name)
        forms = [name, folded, f"client:{name}", f"user:{folded}"]
        with suppress(ValueError):  # An IPv6 address is counted under its prefix.
            address = ipaddress.IPv6Address(name)
            forms += [str(ipaddress.ip_network((address, bits), strict=False)) for bits in range(16, 129)]
        return [clip(form, KEY_LENGTH) for form in forms]

    def listings(self, keys: list[str], step_seconds: int) -> list[dict[str, Any]]:
        """By `service`, `policy` and `bucket`: whether a report `lists` one of `keys`, and how far others hid them.

        In `sampled_minutes` some report left out light keys and did not list theirs, which peaked at `at_most`.
        """
        return self._ask(
            f"""SELECT service, policy, intDiv(toUInt32(ts), {step_seconds:d}) * {step_seconds:d} AS bucket,
                   max(is_listed) AS lists, countIf(hidden > 0) AS sampled_minutes, max(hidden) AS at_most
            FROM (
                SELECT service, policy, ts, max(has_key) AS is_listed, sumIf(cutoff, NOT has_key) AS hidden FROM (
                    SELECT service, policy, ts, cutoff, if(position(key_kind, '+') > 0 OR key_kind = 'captures',
                        arrayExists(key -> {_IS_THEIR_KEY}, keys), hasAny(keys, {{keys:Array(String)}})) AS has_key
                    FROM demand WHERE {self._scope.where} AND key_kind != 'global'
                ) GROUP BY ALL
            ) GROUP BY ALL""",
            keys=keys,
        )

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
