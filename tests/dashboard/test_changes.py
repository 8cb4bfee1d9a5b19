"""Changes and overrides on time charts."""

import json
import re

from tests.dashboard.test_customers import override
from tests.dashboard.test_panels import HOSTILE, heartbeat, valid_figures
from tests.support.attack import at, attack
from tests.support.events import reported
from throttlewatch.analytics.writing.changes import add_mark
from throttlewatch.server import marks


def flags(shown):
    [figure] = re.findall(r"data-figure='(.*?)'", shown)
    return [note["hovertext"] for note in json.loads(figure)["layout"]["annotations"] if "hovertext" in note]


def test_every_time_chart_flags_the_changes_and_overrides_that_concern_it(site):
    reports = [reported(at(n), release=f"v{n}", policies={"login": {"limit": f"{n}/hour"}}) for n in (1, 20)]
    site.write([*attack(), heartbeat(590), *reports])
    add_mark(site.store, HOSTILE, at(200))
    override(site, "block", ip="192.0.2.7", service="shop", duration="10s")
    site.evaluate()
    site.now += 60
    alert = site.viewer.get("/api/alerts").json()[0]["id"]
    for name in "timeline", "waits", "lag", "alert":
        shown = site.html(name, id=alert)
        assert "login: limit 1/hour → 20/hour" in "".join(flags(shown)), name
        assert (valid_figures(shown), "<img src=x" in shown + "".join(flags(shown))) == (1, False)
    assert flags(site.html("timeline"))[::2] == [
        "12:00:20 shop: login: limit 1/hour → 20/hour<br>12:00:20 shop: release v1 → v20",
        "12:10:00 shop: block of 192.0.2.7<br>12:10:10 shop: block of 192.0.2.7 ended",
    ]
    for filters, kinds in [
        ({"service": "other"}, ["mark"]),
        ({"policy": "api", "ip": "192.0.2.8"}, ["release", "mark"]),
    ]:
        assert [each["kind"] for each in site.panel("timeline", **filters)["changes"]] == kinds
    assert [each["after"] for each in site.viewer.get("/api/changes?service=shop").json()] == ["20/hour", "v20", ""]


def test_a_deploy_script_may_mark_and_retry_and_a_viewer_may_not(site):
    site.app.include_router(marks.router(site.store, site.app.state.access, site.clock))
    mark = {"text": "deployed", "at": "2026-06-01T14:00:00+02:00"}
    posts = [("ingest", mark), ("ingest", mark), ("viewer", mark), ("admin", {"text": " "}), ("admin", {"txt": "a"})]
    answers = [
        site.anonymous.post("/api/changes", json=body, headers={"Authorization": f"Bearer {role}-token"})
        for role, body in posts
    ]
    assert [answer.status_code for answer in answers] == [201, 201, 403, 400, 400]
    assert site.viewer.get("/api/changes").json() == [answers[0].json() | {"ts": "2026-06-01T12:00:00Z"}]
