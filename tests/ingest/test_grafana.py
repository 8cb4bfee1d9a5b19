"""The Grafana dashboard's queries, put to a real Prometheus that scrapes `/metrics`."""

import json
import re
from contextlib import closing
from datetime import UTC, datetime

import httpx
import yaml
from fastapi import Depends

from tests.support.built import debian_program
from tests.support.dashboard import dashboard
from tests.support.events import snapshot
from tests.support.services import ROOT, Process, free_port, wait_for
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health
from throttlewatch.analytics.writing.probes import probe_line
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Heartbeat, encode_lines
from throttlewatch.health.monitor import Monitor
from throttlewatch.health.readiness import Readiness
from throttlewatch.server import metrics
from throttlewatch.server.wiring import listen, serving

BOARD = json.loads((ROOT / "deploy/grafana/throttlewatch.json").read_text())


def test_every_query_of_the_dashboard_finds_series(store, tmp_path):
    def write_traffic():
        counts, now = {"requests": 100, "rejected": 25, "would_reject": 2}, datetime.now(UTC)
        events = [snapshot(policy=policy, **counts) for policy in ("login", "*")]
        events.append(Heartbeat(1, "a", 1, now, "shop", now, dropped_rejections=3, degraded=True))
        EventWriter(store).write_lines(encode_lines(events) + probe_line("http"), "live", "test")

    def ask(query):
        query = query.replace("$service", "shop").replace("$__rate_interval", "5m")
        found = prometheus.get("/query", params={"query": query}).raise_for_status().json()["data"]["result"]
        return [float(series["value"][1]) for series in found]

    write_traffic()
    write_health(store, [HealthRecord(datetime.now(UTC), "lag", "t/0", 4, 2)])
    manual = re.search(r"```yaml\n(scrape_configs:.*?)```", (ROOT / "docs/monitoring.md").read_text("utf-8"), re.S)
    port, receivers = free_port(), {"soc": {"webhook": f"http://127.0.0.1:{free_port()}"}}
    with dashboard(store, receivers=receivers) as site, listen("127.0.0.1", 0) as listener:
        site.now = datetime.now(UTC).timestamp()
        site.evaluate()
        (monitor := Monitor(store, "test", ["ingest"], {})).check_now()
        viewer = Depends(site.app.state.access.require("viewer"))
        site.app.include_router(metrics.router(store, Readiness(monitor), site.alert_api), dependencies=[viewer])
        config = yaml.safe_load(manual[1].replace("8429", str(listener.getsockname()[1])))
        (tmp_path / "viewer.token").write_text("viewer-token")
        (tmp_path / "prometheus.yml").write_text(json.dumps(config | {"global": {"scrape_interval": "1s"}}))
        command = [debian_program("prometheus"), "--config.file=prometheus.yml", "--storage.tsdb.path=series"]
        command += [f"--web.listen-address=127.0.0.1:{port}", "--scrape.discovery-reload-interval=100ms"]
        with (
            serving(site.app, listener),
            Process(command, tmp_path / "log", port=port, cwd=tmp_path),
            closing(httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", trust_env=False)) as prometheus,
        ):
            wait_for(lambda: prometheus.get("/query?query=up").is_success and ask("throttlewatch_ready"), "a scrape")
            write_traffic()
            wait_for(lambda: ask("throttlewatch_service_requests_total") == [200], "the next scrape")
            answers = {panel["title"]: [ask(each["expr"]) for each in panel["targets"]] for panel in BOARD["panels"]}
            metric, label = re.fullmatch(
                r"label_values\((\w+), (\w+)\)", BOARD["templating"]["list"][1]["query"]
            ).groups()
            assert prometheus.get(f"/label/{label}/values", params={"match[]": metric}).json()["data"] == ["shop"]
    assert [title for title, found in answers.items() if not all(found)] == []
    assert (answers["Rejection rate"], answers["Degraded limiters"]) == ([[0.25]], [[1]])
    assert min(answers["Rejections by policy"][0] + answers["Requests"][0]) > 0
