"""The overview, against the same questions asked of the raw tables.

Ours is every panel of the overview, through the web application as JSON. The peer is one plain query for each of the
same questions, straight to ClickHouse with the rollups switched off, and it is spared the alerts and the pipeline's
health. Both ask six at a time, as a browser does, and their numbers must be identical. Ours reads the addresses once
for the top addresses and the top networks; the peer asks each. The last-hour overview is also timed on a store that
holds only that hour. Each time is the best of three runs, or of ten for the last hour, and no answer is cached.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

from fastapi.testclient import TestClient

from benchmarks.corpus import END, cached, settle
from benchmarks.table import Row
from throttlewatch.alerts.api import AlertApi
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.ranking import NOT_BY_GLOBAL_LIMIT
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, NETWORK, during
from throttlewatch.server.dashboard_app import create_dashboard_app
from throttlewatch.server.people.tokens import Tokens
from throttlewatch.server.settings import Settings

DAYS, CLIENTS, TOP = 30, 200_000, 8
CALLERS = {"client": "client", "ip": "ip", "network": NETWORK}
BROWSER_CONNECTIONS = 6
CLIENTS_PANEL, ADDRESSES_PANEL = f"offenders?limit={TOP}", f"addresses?limit={TOP}"
PANELS = [
    *(CLIENTS_PANEL, ADDRESSES_PANEL),
    *("summary?", "timeline?", "waits?", "notices?", "choices?", "alerts?"),
    *(f"breakdown?by={by}" for by in ("endpoint", "policy")),
]


def run(quick: bool) -> Iterator[Row]:
    for rejections in [2_000_000] if quick else [10_000_000, 100_000_000]:
        size = f"{rejections // 10**6}M rejections"
        with cached(rejections, DAYS, CLIENTS) as store:
            print(f"dashboard: {size}", file=sys.stderr)
            client = _client(store)
            ours, panels = _best(3, _overview, client, f"{DAYS}d")
            theirs, answers = _best(3, _ask_raw_tables, store, panels)
            _compare(panels, answers)
            yield Row(f"30-day overview, {size}", ours, theirs, "ms", "raw tables", None if quick else 5)
            yield Row(f"Page frame, {size}", _best(10, client.get, "/")[0], 100, "ms", "bound", 1)
            last_hour, _ = _best(10, _overview, client, "1h")
            with store.client() as connection:
                since = f"ts >= '{END - timedelta(hours=1):%F %T}'"
                hour = {
                    table: connection.raw_query(f"SELECT * FROM {table} WHERE {since}", fmt="JSONEachRow")
                    for table in ("rejections", "snapshots")
                }
        with tempfile.TemporaryDirectory() as data, EventStore(Path(data)) as store:
            for table, lines in hour.items():
                store.insert(table, lines)
            settle(store)
            alone, _ = _best(10, _overview, _client(store), "1h")
        yield Row(f"Last-hour overview, {size}", last_hour, alone, "ms", "a store of that hour", 1 / 1.5)


def _client(store: EventStore) -> TestClient:
    def clock() -> float:
        return END.timestamp() - 1

    settings = Settings()
    app = create_dashboard_app(store, AlertApi(store, settings, clock), settings, Tokens("i", "v", "a"), clock=clock)
    return TestClient(app, headers={"Authorization": "Bearer v"})


def _best(runs: int, work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    times = []
    for _ in range(runs):
        started = time.perf_counter()
        answer = work(*arguments)
        times.append(time.perf_counter() - started)
    return min(times) * 1000, answer


def _overview(client: TestClient, length: str) -> dict[str, Any]:
    def load(panel: str) -> Any:
        return client.get(f"/api/panels/{panel}&range={length}").raise_for_status().json()

    return _together({panel: partial(load, panel) for panel in PANELS})


def _ask_raw_tables(store: EventStore, panels: dict[str, Any]) -> dict[str, Any]:
    """`panels` gives only the width of each chart's buckets."""
    end = int(END.timestamp())
    span, before = during(end - DAYS * DAY_SECONDS, end), during(end - 2 * DAYS * DAY_SECONDS, end - DAYS * DAY_SECONDS)
    modes, sums = "countIf(enforced), countIf(NOT enforced)", "sum(requests), sum(rejected), sum(would_reject)"

    def ask(sql: str, **parameters: Any) -> list[tuple[Any, ...]]:
        return store.query(sql, parameters, {"optimize_use_projections": 0})

    def bucket(step: int) -> str:
        return f"intDiv(toUInt32(ts), {step}) * {step}"

    def summary() -> list[tuple[Any, ...]]:
        return [
            ask(f"SELECT {modes}, uniqExactIf(client, enforced) FROM rejections WHERE {period}")[0]
            + ask(f"SELECT {sums} FROM traffic WHERE {period}")[0]
            for period in (span, before)
        ]

    def over_time(panel: str, keys: str, policies: str) -> list[list[tuple[Any, ...]]]:
        keys += bucket(panels[panel]["step"])
        return [
            ask(f"SELECT {keys}, {modes} FROM rejections WHERE {span} GROUP BY ALL"),
            ask(f"SELECT {keys}, {sums} FROM snapshots WHERE {span} AND {policies} GROUP BY ALL"),
        ]

    def waits() -> list[tuple[Any, ...]]:
        shown = panels["waits?"]
        keys = f"roundDown(retry_after, {[low for low, _ in shown['bins']]}), {bucket(shown['step'])}"
        return ask(f"SELECT {keys}, count() FROM rejections WHERE {span} AND enforced GROUP BY ALL")

    def seen() -> list[list[tuple[Any, ...]]]:
        tables = ("rejections", "snapshots")
        return [ask(f"SELECT DISTINCT service, policy, endpoint, origin FROM {table} WHERE {span}") for table in tables]

    def callers(by: str) -> list[list[tuple[Any, ...]]]:
        key, (column, kind) = CALLERS[by], ("ip", "IPv6") if by == "network" else (by, "String")
        top = ask(
            f"SELECT {key} AS name, sum(refused) AS worst, sum(spared) AS next, count() OVER () FROM ("
            f"SELECT {column}, countIf(enforced) AS refused, countIf(NOT enforced) AS spared FROM rejections "
            f"WHERE {span} AND {NOT_BY_GLOBAL_LIMIT} GROUP BY {column}) "
            f"GROUP BY name ORDER BY worst DESC, next DESC, name LIMIT {TOP}"
        )
        trends = ask(
            f"SELECT {key}, {bucket(panels[CLIENTS_PANEL]['step'])}, {modes} FROM rejections "
            f"WHERE {span} AND {NOT_BY_GLOBAL_LIMIT} AND {key} IN {{names:Array({kind})}} GROUP BY ALL",
            names=[str(row[0]) for row in top],
        )
        return [top, trends]

    return _together(
        {
            **{by: partial(callers, by) for by in CALLERS},
            **{question.__name__: question for question in (summary, waits, seen)},
            **{
                panel: partial(over_time, panel, keys, policies)
                for panel, keys, policies in [
                    ("timeline?", "", "policy = '*'"),
                    ("breakdown?by=endpoint", "service, endpoint, ", "policy = '*'"),
                    ("breakdown?by=policy", "service, policy, ", "policy != '*'"),
                ]
            },
        }
    )


def _together(questions: dict[str, Callable[[], Any]]) -> dict[str, Any]:
    with ThreadPoolExecutor(BROWSER_CONNECTIONS) as pool:
        return dict(zip(questions, pool.map(lambda question: question(), questions.values()), strict=True))


def _compare(panels: dict[str, Any], answers: dict[str, Any]) -> None:
    def same(what: str, ours: object, theirs: object) -> None:
        if ours != theirs:
            sys.exit(f"the overview and the raw tables disagree on {what}")

    def series(rows: list[tuple[Any, ...]], keys: tuple[Any, ...], times: list[int], column: int) -> list[int]:
        found = {row[len(keys)]: row[len(keys) + 1 + column] for row in rows if row[: len(keys)] == keys}
        return [found.get(time, 0) for time in times]

    for period, raw in zip(("current", "previous"), answers["summary"], strict=True):
        names = ("rejections", "log_only", "clients", "requests", "counted")
        same("the totals", tuple(panels["summary?"][period][name] for name in names), raw[:5])
    for panel in ("timeline?", "breakdown?by=endpoint", "breakdown?by=policy"):
        data, (events, snapshots) = panels[panel], answers[panel]
        parts = [((row["service"], row["name"]), row["trend"]) for row in data.get("rows", [])] or [((), data)]
        for keys, trend in parts:
            same(panel, trend["rejections"], series(events, keys, data["times"], 0))
            same(panel, trend["log_only"], series(events, keys, data["times"], 1))
            same(panel, [count or 0 for count in trend["requests"]], series(snapshots, keys, data["times"], 0))
    waits = panels["waits?"]
    same(
        "the waits", waits["counts"], [series(answers["waits"], (low,), waits["times"], 0) for low, _ in waits["bins"]]
    )
    for by in CALLERS:
        data, (top, trends) = panels[ADDRESSES_PANEL].get(by, panels[CLIENTS_PANEL]), answers[by]
        for row, (name, *counts) in zip(data["rows"], top, strict=True):
            same(by, row["name"].partition("/")[0], str(getattr(name, "ipv4_mapped", None) or name))
            same(by, [row["rejections"], row["log_only"], data["count"]], counts)
            same(by, row["trend"]["rejections"], series(trends, (name,), data["times"], 0))
