import html
import json
import re
from types import SimpleNamespace

import plotly.graph_objects as go
import pytest

from tests.support.attack import at, attack
from tests.support.events import rejection, snapshot
from tests.support.variants import long
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Heartbeat
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.limiter import LimiterConfig
from throttlewatch.replay.simulation import simulate

PAGES = ["/", "/offenders", "/events", "/alerts", "/rules?backtest=1", "/tuning", "/health"]
PAGES += ["/sql", "/panels/result?sql=SELECT * FROM rejections"]
HOSTILE = "<img src=x onerror=alert(1)>'\"{q:String} %s \\ INSERT INTO x LIMIT 0"


def heartbeat(seconds, **fields):
    common = {"v": 1, "source": "worker", "service": "shop"}
    return Heartbeat(**(common | fields), seq=10_000 + seconds, ts=at(seconds), complete_until=at(seconds))


def every_panel(site, pages):
    for page in pages:
        frame = site.viewer.get(page).raise_for_status().text
        yield frame
        for source in re.findall(r'data-panel="(.*?)"', frame):
            site.viewer.get("/api" + html.unescape(source)).raise_for_status().json()
            yield site.viewer.get(html.unescape(source)).raise_for_status().text


def valid_figures(shown):
    figures = re.findall(r"data-figure='(.*?)'", shown)
    return len([go.Figure(json.loads(re.sub(r"var\(--[a-z-]+\)", "red", figure))) for figure in figures])


def test_an_empty_store_shows_how_to_connect(site):
    assert "RateLimitMiddleware" in site.html("notices")
    assert len(list(every_panel(site, [*PAGES, "/offender?ip=192.0.2.1"]))) > 30


def test_hostile_text_stays_text_and_every_figure_is_valid(site):
    site.write(
        [*attack(client=HOSTILE, path=HOSTILE, user_agent=HOSTILE, endpoint=HOSTILE), heartbeat(590, host=HOSTILE)]
    )
    site.evaluate()
    alerts = [f"/alerts/{alert['id']}" for alert in site.viewer.get("/api/alerts").json()]
    offender = str(site.viewer.build_request("GET", "/offender", params={"client": HOSTILE, "tz": "Asia/Tokyo"}).url)
    shown = "".join(every_panel(site, [*PAGES, *alerts, offender]))
    assert "&lt;img src=x" in shown
    assert "<img src=x" not in shown
    assert valid_figures(shown) >= 7
    found = site.panel("events", client=HOSTILE, q=HOSTILE, limit=1000)
    assert len(found["rows"]) == len(site.viewer.post("/api/sql", content=found["sql"]).json()["rows"]) == 300


def test_old_replayed_data_and_its_alerts_are_what_opens(site):
    site.write(attack(), "replay")
    site.now += 200 * 86_400
    query = dict(site.viewer.get("/").url.params)
    assert query == {"from": "2026-06-01T12:00:00Z", "to": "2026-06-01T12:09:59Z"}
    assert "Simulated" in site.html("notices", **query)
    assert site.html("alerts", **query).count("Would have fired") == 2
    assert site.panel("timeline", **query)["rate_spans"] == [[at(300).timestamp(), at(600).timestamp()]]
    assert "Show the latest data" in site.html("notices", range="1h")
    assert site.panel("notices", range="1h", client="patient")["latest"]["to"] == "2026-06-01T12:09:01Z"


def test_unknown_request_totals_are_not_zero(site):
    site.write([rejection(), snapshot(policy="*", requests=None, rejected=9)])
    now = site.panel("summary")["current"]
    assert (now["requests"], now["rate"], now["rejections"], now["counted"]) == (None, None, 1, 9)
    assert site.html("summary").count(">unknown<") == 2
    assert "Request totals are unknown" in site.html("notices")
    assert "8 more rejections" in site.html("notices")
    site.write([snapshot(policy="*", service="other", requests=10, rejected=1)])
    assert site.panel("summary")["current"]["rate"] == 0.1
    assert "≥ 10" in site.html("summary")


def test_a_period_that_is_stored_in_part_is_not_compared(site):
    site.write(attack())
    whole, part = ({"from": at(start).isoformat(), "to": at(600).isoformat()} for start in (300, 120))
    assert site.html("summary", **whole).count("Same as the period before") == 5
    assert site.html("summary", **part).count("Too new to compare") == 5


@pytest.mark.parametrize(
    "query", ["range=9999d", *long("from=1970-01-01&to=2099-12-31", "to=1970-01-01T00:30&range=7d")]
)
def test_the_widest_ranges_are_answered(site, query):
    site.write(attack())
    assert len(list(every_panel(site, [f"/offenders?{query}", f"/health?{query}"]))) > 10
    summary = site.viewer.get(f"/api/panels/summary?{query}").json()
    assert summary["current"]["rejections"] == (0 if query.startswith("to") else 310)
    assert summary["previous"]["rejections"] == 0


def test_tuning_shows_demand_against_the_limit(site):
    config = {"service": "shop", "policies": {"api": {"key": "user", "limit": "5/minute"}}}
    events = []
    visits = [Entry(at(-7200 + 10 * n).timestamp(), "GET", "/", "192.0.2.1", HOSTILE, 200) for n in range(600)]
    simulate([visits], LimiterConfig(**config), SimpleNamespace(send=events.extend, close=lambda: None), "log")
    site.write(events, "replay")
    [advice] = site.panel("tuning", range="7d")["policies"]
    assert (advice["current"], advice["ordinary_peak"], advice["verdict"]) == (5, 6, "too_tight")
    assert site.panel("tuning", range="7d", policy="other")["policies"] == []
    shown = "".join(every_panel(site, ["/tuning"]))
    assert "Too tight" in shown
    assert "<img src=x" not in shown
    assert valid_figures(shown) == 1


def test_buckets_are_no_shorter_than_snapshots(site):
    site.write([snapshot(policy="*")])
    assert site.panel("timeline", range="15m")["step"] == 10
    site.write([snapshot(policy="*", seconds=60)])
    assert site.panel("timeline", range="15m")["step"] == 60


def test_incomplete_data_is_reported_for_the_range_that_has_it(site):
    site.write([*attack(), heartbeat(10, dropped_rejections=5), heartbeat(400, dropped_rejections=12, degraded=True)])
    site.write([heartbeat(20, source="gone", final=True), heartbeat(595, source="well")])
    write_health(site.store, [HealthRecord(at(420), "gap", "events/0", 3)])
    late = site.panel("notices", range="5m")
    assert [late[name] for name in ("dropped_rejections", "silent_sources", "degraded_sources", "lost_records")] == [
        7,
        1,
        1,
        3,
    ]
    assert "Incomplete data" in site.html("notices", range="5m")
    assert site.html("notices", **{"from": at(120).isoformat(), "to": at(240).isoformat()}).strip() == ""
    states = [(source["source"], source["state"]) for source in site.panel("pipeline")["sources"]]
    assert states == [("well", "reporting"), ("worker", "ended"), ("gone", "stopped")]
    assert "events/0" in site.html("pipeline")


def test_every_page_says_that_its_data_is_incomplete(site):
    site.write([*attack(), heartbeat(590, dropped_rejections=5)])
    site.evaluate()
    assert site.html("pipeline").count("5 rejections dropped") == 1  # Health has a list of its own.
    for page in [
        *set(PAGES[:-1]) - {"/health"},
        "/offender?client=guesser",
        f"/alerts/{site.alert_api.firing()[0].id}",
    ]:
        [source] = re.findall(r'data-panel="(/panels/notices.*?)"', site.viewer.get(page).text)
        assert "Sources dropped 5 rejections" in site.viewer.get(html.unescape(source)).text, page


def test_dead_letters_are_listed(site):
    EventWriter(site.store).write_lines(b"<b>\xff\n", "live", "test")
    site.now = site.store.value("SELECT toUnixTimestamp(now())")
    assert "&lt;b&gt;" in site.html("dead-letters")
    assert "1 line could not be read" in site.html("notices")


def test_paging_visits_each_event_once_while_more_arrive(site):
    site.write(rejection(ts=at(n // 7), source=f"s.{n % 3}", request_id=str(n)) for n in range(45))
    seen, before = [], ""
    while before is not None:
        page = site.panel("events", limit=10, before=before)
        seen += [int(row["request_id"]) for row in page["rows"]]
        before = page["older"]
        site.write([rejection(ts=at(60))])
    assert sorted(seen) == list(range(45))


def test_search_and_filters(site):
    site.write(attack())
    queries = [
        {"q": " ACCOUNT-1 "},
        {"mode": "log_only"},
        {"network": "2001:db8::/48"},
        {"network": "192.0.2.77/24"},
        {"q": "%"},
    ]
    assert [len(site.panel("events", limit=1000, **query)["rows"]) for query in queries] == [100, 20, 20, 10, 0]
    assert site.panel("choices")["policy"] == ["login", "search"]


def test_alerts_can_be_listed_acknowledged_and_silenced(site):
    site.write(attack())
    site.evaluate()
    assert {alert["rule"] for alert in site.viewer.get("/api/alerts?state=firing").json()} == {
        "client-throttles",
        "sustained-429-rate",
    }
    assert [
        site.panel("alerts", **query)["count"]
        for query in ({"policy": "search"}, {"client": "patient", "rule": "client-throttles"}, {"show": "past"})
    ] == [0, 0, 0]
    [alert] = site.viewer.get("/api/alerts?rule=client-throttles").json()
    assert (
        site.admin.post(f"/api/alerts/{alert['id']}/acknowledge", json={"by": "soc"}).json()["acknowledged_by"] == "soc"
    )
    silence = site.admin.post(
        "/api/silences", json={"matchers": alert["labels"], "duration": "2h", "reason": "known"}
    ).json()
    assert site.viewer.get(f"/api/alerts/{alert['id']}").json()["silenced"]
    assert site.admin.delete(f"/api/silences/{silence['id']}").status_code == 204
    assert site.viewer.get("/api/silences").json() == []


def test_a_draft_of_the_rules_can_be_backtested(site):
    site.write(attack())

    def backtest(draft):
        return site.admin.get("/api/panels/backtest", params={"draft": draft}).json()

    assert backtest("")["by_rule"]["client-throttles"] == 1
    assert backtest("rules:\r\n  client-throttles: {above: 5}")["by_rule"]["client-throttles"] == 2
    assert "above" in backtest("rules:\n  client-throttles: {above: many}")["error"]


def test_sql_examples_answers_and_downloads(site):
    site.write([*attack(), rejection(client="=1+1")])
    examples = site.panel("examples", service="shop")["examples"]
    assert len(examples) == 10
    for sql in examples.values():
        assert site.viewer.post("/api/sql", content=sql).raise_for_status().json()["rows"], sql
    query = {"sql": "SELECT client, count() AS n FROM rejections WHERE client LIKE '=%' GROUP BY client"}
    assert site.viewer.get("/api/sql.json", params=query).json() == [{"client": "=1+1", "n": 1}]
    assert "'=1+1" in site.viewer.get("/api/sql.csv", params=query).text
    assert "Truncated" in site.html("result", sql="SELECT a.seq FROM rejections a, rejections b")
    assert "nothing" in site.panel("result", sql="SELECT nothing FROM rejections")["error"]


def test_bad_input_is_explained(site):
    for request_line, body, status, cause in [
        ("GET /api/panels/offenders?by=planet", b"", 400, "`by`"),
        ("GET /api/panels/events?before=x", b"", 400, "`before`"),
        ("GET /api/alerts/0123456789abcdef", b"", 404, "no alert"),
        ("POST /api/silences", b"{", 400, "the body"),
        ("POST /api/silences", b'{"matchers": {}}', 400, "duration"),
        ("POST /api/silences", b'{"duration": "1h", "reason": "none ticked"}', 400, "a silence needs"),
        ("POST /api/sql", b"SELECT '\xff'", 400, "UTF-8"),
        ("POST /api/sql", b" " * 100_000, 413, "limit"),
    ]:
        answer = site.admin.request(*request_line.split(), content=body)
        assert answer.status_code == status
        assert cause in answer.json()["detail"]
