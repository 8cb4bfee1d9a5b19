"""Every number of the overview equals a plain SQL answer, whichever rollups and edges its range takes."""

from collections import Counter
from datetime import timedelta
from ipaddress import ip_network

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.corpus import END, fill
from tests.support.variants import long
from throttlewatch.analytics.queries.pages import coverage, ranking, traffic
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope, unit_of

FILTERS = [{}, {"service": "shop"}, {"policy": "api"}, {"endpoint": "/login"}, {"service": "api", "policy": "reports"}]


def check(site, minutes_ago, minutes, filters):
    def plain(sql):
        return site.store.query(sql, settings={"optimize_use_projections": 0})

    end = END - timedelta(minutes=minutes_ago)
    start = end - timedelta(minutes=minutes)
    query = {"from": start.isoformat(), "to": end.isoformat(), **filters}
    narrowed = "".join(f" AND {name} = '{value}'" for name, value in filters.items())
    once = "" if "policy" in filters else " AND policy = '*'"

    def where(first=start, last=end):
        return f"WHERE ts >= '{first:%F %T}' AND ts < '{last:%F %T}'{narrowed}"

    summary = site.panel("summary", **query)
    for period, span in [("current", where()), ("previous", where(start - (end - start), start))]:
        shown = summary[period]
        assert [(shown["rejections"], shown["log_only"], shown["clients"])] == plain(
            f"SELECT countIf(enforced), countIf(NOT enforced), uniqExactIf(client, enforced) FROM rejections {span}"
        )
        assert [(shown["requests"], shown["rate"])] == plain(
            f"SELECT sum(requests), sum(rejected) / sum(requests) FROM snapshots {span}{once}"
        )

    def series(panel, figure, source):
        bucket = f"toUInt32(toStartOfInterval(ts, INTERVAL {panel['step']} SECOND))"
        found = dict(plain(f"SELECT {bucket}, {figure} FROM {source} GROUP BY 1"))
        return [found.get(time, 0 if figure == "count()" else None) for time in panel["times"]]

    timeline = site.panel("timeline", **query)
    assert timeline["rejections"] == series(timeline, "count()", f"rejections {where()} AND enforced")
    assert timeline["requests"] == series(timeline, "sum(requests)", f"snapshots {where()}{once}")

    sums = "sum(requests), sum(rejected), sum(would_reject)"
    for by, rows in [("endpoint", once), ("policy", " AND policy != '*'")]:
        parts = site.panel("breakdown", by=by, **query)["rows"]
        assert {(part["name"], part["requests"], part["rejections"], part["log_only"]) for part in parts} == set(
            plain(f"SELECT {by}, {sums} FROM snapshots {where()}{rows} GROUP BY 1")
        )

    waits = site.panel("waits", **query)
    assert waits["counts"] == [
        series(
            waits,
            "count()",
            f"rejections {where()} AND enforced AND retry_after >= {low} AND retry_after < {high or 1e9}",
        )
        for low, high in waits["bins"]
    ]

    own = f"rejections {where()} AND enforced AND key_kind != 'global'"
    for by in ("client", "ip", "network"):
        expected = Counter()
        for name, count in plain(f"SELECT {'client' if by == 'client' else 'ip'}, count() FROM {own} GROUP BY 1"):
            prefix = {"network": 48 if ":" in name else 24, "ip": 64 if ":" in name else 0, "client": 0}[by]
            expected[str(ip_network((name, prefix), strict=False)) if prefix else name] += count
        top = site.panel("offenders", by=by, limit=1000, **query)
        if by != "client":
            assert site.panel("addresses", limit=1000, **query)[by]["rows"] == top["rows"]
        assert Counter({unit_of(row["name"]): row["rejections"] for row in top["rows"]}) == expected
        assert [sum(row["trend"]["rejections"]) for row in top["rows"]] == sorted(
            (row["rejections"] for row in top["rows"]), reverse=True
        )
        for row in top["rows"][:1] if by != "network" else []:
            assert row["trend"]["rejections"] == series(top, "count()", f"{own} AND {by} = '{row['name']}'")

    for client, count in plain(f"SELECT client, count() FROM {own} GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 1"):
        theirs = f"rejections {where()} AND client = '{client}'"
        profile = site.panel("profile", client=client, **query)
        assert profile["rejections"] - profile["by_global_limits"] == count
        rows = site.panel("facet", client=client, by="ip", limit=1000, **query)["rows"]
        assert {tuple(row.values()) for row in rows} == set(
            plain(f"SELECT ip, countIf(enforced), countIf(NOT enforced) FROM {theirs} GROUP BY 1")
        )


def test_panels_equal_plain_sql(site):
    fill(site.store, 20_000, 8, 400)
    check(site, 1234, 7 * 1440, {"service": "shop"})


@pytest.mark.long
def test_panels_equal_plain_sql_in_any_range(site):
    fill(site.store, 20_000, 8, 400)
    lengths = st.sampled_from([7, 60, 1440, 4000, 7 * 1440, 30 * 1440])
    any_range = given(st.just(site), st.integers(0, 3000), lengths, st.sampled_from(FILTERS))
    settings(max_examples=12)(any_range(check))()


@pytest.mark.long
@pytest.mark.parametrize("filters", [{"service": "api", "policy": "api"}, *long({})])
def test_long_ranges_read_the_rollups(store, monkeypatch, filters):
    fill(store, 60_000, 8, 20)
    scope = Scope(int(END.timestamp()) - 7 * DAY_SECONDS, int(END.timestamp()), filters)
    asked, records = [], store.records
    monkeypatch.setattr(store, "records", lambda *query: asked.append(query) or records(*query))
    for question in (
        traffic.totals,
        ranking.throttled_clients,
        traffic.timeline,
        traffic.waits,
        traffic.choices,
        coverage.origins,
    ):
        question(store, scope)
    traffic.breakdown(store, scope, "policy", 10)
    for by in ("client", "ip", "network"):
        ranking.top(store, scope, by, 10)
    ranking.top_of_each(store, scope, ["ip", "network"], 10)
    assert len(asked) > 10
    for sql, parameters, options in asked:
        plan = "\n".join(line for (line,) in store.query(f"EXPLAIN {sql}", parameters, options))
        wanted = sum(map(sql.count, ("WHERE (toStartOf", "WHERE toStartOf", "WHERE toYYYYMM")))
        assert plan.count("ReadFromMergeTree (by_") >= wanted > 0, sql
