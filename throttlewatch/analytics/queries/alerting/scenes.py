"""Who was refused during some periods, and how much traffic there was. Each query answers for any number of periods."""

from __future__ import annotations

import base64
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from throttlewatch.analytics.queries.alerting.measures import AlertPeriod
from throttlewatch.analytics.queries.alerting.selection import WITHOUT_PROJECTIONS, Selection, during_ms, text
from throttlewatch.times import HOUR_MS, MINUTE_MS

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.store import EventStore

LEADERS, _HEAVY, _FEW = 10, 10, 100
_STEP_MS = 5 * MINUTE_MS
_SETTINGS = WITHOUT_PROJECTIONS | {"query_plan_join_swap_table": "false"}


class Leader(NamedTuple):
    """Whose counter refused: an address's under a limit by address, an account's under a lock, and else a client's."""

    refusals: int
    name: str
    client: str  # The one name that it goes by. Empty if it has none, or several.
    ip: str
    first_ms: int
    last_ms: int
    limit: int


class Scene(NamedTuple):
    """The refusals of one policy during a period."""

    service: str = ""
    policy: str = ""
    key_kind: str = ""
    refusals: int = 0
    callers: int = 0
    heavy: int = 0  # The callers that were refused again and again.
    heavy_ms: int = 0  # From the first refusal of each of those to its last, added up.
    anonymous: int = 0  # Refusals, as are the next two.
    on_accounts: int = 0
    from_one_address: int = 0
    address: str = ""  # That one.
    leaders: Sequence[Leader] = ()  # The most refused first. Of those with two refusals or fewer, one at most.

    @property
    def spread(self) -> int:
        """The refusals that a caller or two cannot account for."""
        return self.refusals - sum(one.refusals for one in self.leaders[:2])

    def leader(self, name: str) -> Leader | None:
        return next((one for one in self.leaders if one.name == name), None)


class Traffic(NamedTuple):
    """In a minute, on average."""

    requests: float = 0
    admitted: float = 0


class _Asked:
    """Periods, by their place in a list. Rows meet them by a hash of the group and a step of time, which is the
    quickest to join by, and by which a group's many periods cost as one does."""

    def __init__(self, selection: Selection, periods: Collection[AlertPeriod]) -> None:
        self._selection, self._periods = selection, list(periods)
        self._step = HOUR_MS if min(until - since for _, since, until in periods) >= HOUR_MS else _STEP_MS
        spans = {(max(since, 0) // _STEP_MS, -(-until // _STEP_MS)) for _, since, until in periods}
        steps = {step for span in spans for step in range(*span)}
        self.start, self.end = min(steps) * _STEP_MS, (max(steps) + 1) * _STEP_MS
        self.sparse = "1"
        """A condition by which the times between the periods are not read."""
        if 2 * len(steps) < max(steps) - min(steps):
            self.sparse = f"toStartOfFiveMinutes(ts) IN ({', '.join(str(step * _STEP_MS // 1000) for step in steps)})"
        fields = "".join(f"{text(name)}, " for name in selection.group_by)
        self.key = f"cityHash64({fields}intDiv(toUnixTimestamp64Milli(ts), {self._step})) AS meeting"

    def events(self, columns: str) -> str:
        among = self._selection.among({group for group, _, _ in self._periods})
        return self.joined(self._selection.rows(f"{self.key}, {columns}", self.start, self.end, self.sparse, among))

    def joined(self, rows: str) -> str:
        """Each of the `rows` with the `place` of each period that it is in."""
        payload = base64.b64encode(msgspec.json.encode(self._periods)).decode()
        fields = "".join(f"one.1[{n + 1}], " for n in range(len(self._selection.group_by)))
        steps = f"range(intDiv(greatest(since, 0), {self._step}), intDiv(until - 1, {self._step}) + 1)"
        return f"""{rows} AS events JOIN (
            SELECT toUInt32(number - 1) AS place, one.2 AS since, one.3 AS until,
                cityHash64({fields}toInt64(arrayJoin({steps}))) AS meeting
            FROM (SELECT JSONExtract(
                materialize(base64Decode('{payload}')), 'Array(Tuple(Array(String), Int64, Int64))') AS periods)
            ARRAY JOIN periods AS one, arrayEnumerate(periods) AS number) AS asked USING meeting
            WHERE time >= since AND time < until"""

    def answers(self, store: EventStore, sql: str) -> Iterator[tuple[AlertPeriod, list[Any]]]:
        return ((self._periods[place], rest) for place, *rest in store.query(sql, settings=_SETTINGS))


def scenes(store: EventStore, selection: Selection, periods: Collection[AlertPeriod]) -> dict[AlertPeriod, Scene]:
    """Of the policy that refused most in each period."""
    asked = _Asked(selection, periods)
    columns = "service, policy, key_kind, client, ip, client_kind, target, ifNull(`limit`, 0) AS most"
    callers = f"""
        WITH client_kind = 'ip' OR client IN ('', 'unknown') OR client = ip OR endsWith(client, '/64') AS is_anonymous,
            multiIf(key_kind = 'target', target, key_kind != 'ip' AND client != '', client, position(ip, ':') = 0, ip,
                {text("ip_prefix")}) AS who
        SELECT place, cityHash64(service, policy) AS counter, any(service) AS its_service, any(policy) AS its_policy,
            any(key_kind) AS kind, count() AS own, countIf(is_anonymous) AS nameless, countIf(target != '') AS aimed,
            min(time) AS first, max(time) AS last, any(ip) AS address,
            (-toInt64(own), any(who),
                if(nameless OR min(cityHash64(client)) != max(cityHash64(client)), '', any(client)),
                address, first, last, max(most)) AS leader
        FROM {asked.events(columns)} GROUP BY place, counter, cityHash64(who)"""
    sql = f"""
        SELECT place, any(its_service), any(its_policy), any(kind), sum(own) AS total, count(),
            countIf(own >= {_HEAVY}), sumIf(last - first, own >= {_HEAVY}), sum(nameless), sum(aimed),
            approx_top_sum(1, 8)(address, own)[1], groupArraySortedIf({LEADERS})(leader, own > 2), argMax(leader, own)
        FROM ({callers}) GROUP BY place, counter ORDER BY total DESC, counter LIMIT 1 BY place"""
    return {
        period: Scene._make(
            [*facts, top["count"] - top["error"], top["item"], [Leader(-n, *rest) for n, *rest in leaders or [one]]]
        )
        for period, (*facts, top, leaders, one) in asked.answers(store, sql)
    }


def main_services(store: EventStore, selection: Selection, periods: Collection[AlertPeriod]) -> dict[AlertPeriod, str]:
    """Mostly one service has all the logins, which is quick to see."""
    asked = _Asked(selection, periods)
    rows = replace(selection, group_by=[]).rows("service", asked.start, asked.end, asked.sparse, counted="target")
    if len(periods) > _FEW and len(found := store.query(f"SELECT DISTINCT service FROM {rows} LIMIT 2")) == 1:
        return dict.fromkeys(periods, found[0][0])
    sql = f"SELECT place, topK(1)(service)[1] FROM {asked.events('service')} GROUP BY place"
    return {period: name for period, [name] in asked.answers(store, sql)}


def traffic(store: EventStore, selection: Selection, periods: Collection[AlertPeriod]) -> dict[AlertPeriod, Traffic]:
    """Over the part of each period that snapshots cover."""
    asked = _Asked(selection, periods)
    rows = f"""(
        SELECT {asked.key}, toUnixTimestamp64Milli(ts) AS time, seconds, requests, rejected FROM snapshots
        WHERE {during_ms(asked.start, asked.end)} AND {asked.sparse} AND {selection.snapshots()})"""
    sql = f"""
        WITH greatest(max(time + seconds * 1000) - min(time), {MINUTE_MS}) / {MINUTE_MS} AS minutes
        SELECT place, sum(requests) / minutes, (sum(requests) - sum(rejected)) / minutes
        FROM {asked.joined(rows)} GROUP BY place"""
    return {period: Traffic(*rates) for period, rates in asked.answers(store, sql)}
