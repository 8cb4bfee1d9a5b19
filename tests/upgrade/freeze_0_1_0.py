"""Made `frozen/0.1.0` with the code of the first release. It runs on that code alone, and the tests do not run it.

    git worktree add ../release 0a05aba
    PYTHONPATH=../release python tests/upgrade/freeze_0_1_0.py

Everything is dated June 2025, longer ago than any of the scheduler's time limits, so the tests meet the same state
whenever they run. ClickHouse counts retention from the real time of storing, so each table keeps its rows for 20 years.
"""
# isort: skip_file

import hashlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import textwrap
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

from fastapi.testclient import TestClient
from throttlewatch.alerts.desk import AlertDesk
from throttlewatch.alerts.state import State
from throttlewatch.analytics.store import Store
from throttlewatch.analytics.writer import EventWriter
from throttlewatch.cli.settings import Settings
from throttlewatch.dashboard.access import load_tokens
from throttlewatch.dashboard.app import create_app

import throttlewatch
from throttlewatch import events
from throttlewatch.alerts.service import AlertService
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.analytics import health, maintenance
from throttlewatch.limiter import Limiter, Request

FROZEN = Path(__file__).resolve().parent / "frozen/0.1.0"
RELEASE = Path(throttlewatch.__file__).resolve().parents[1]
START = datetime(2025, 6, 2, 10, tzinfo=UTC)
RETENTION_DAYS = 7300
TABLES = ("rejections", "snapshots", "heartbeats", "demand", "dead_letters")
MONTH = "from=2025-05-15T00:00:00Z&to=2025-06-15T00:00:00Z"
PANELS = [
    f"summary?{MONTH}",
    f"breakdown?by=policy&{MONTH}",
    *(f"offenders?by={by}&{MONTH}" for by in ("client", "ip")),
]
sequence = count()


def at(minutes):
    return START + timedelta(minutes=minutes)


def event(kind, minutes, **fields):
    return kind(v=1, source="shop-1", seq=next(sequence), ts=at(minutes), service="shop", **fields)


def refusals(minutes, client, ip, times=101, **fields):
    fields = {"policy": "api", "enforced": True, "endpoint": "/orders/{id}", "status": 429, **fields}
    fields |= {"client": client, "client_kind": "client", "key": client, "key_kind": "client", "ip": ip}
    fields |= {"method": "GET", "path": "/orders/7", "retry_after": 12.5, "algorithm": "sliding_window", "limit": 30}
    return [event(events.Rejection, minutes + number / 600, **fields) for number in range(times)]


def snapshots(minutes, requests, rejected):
    counts = {"seconds": 60, "endpoint": "/orders/{id}", "requests": requests, "rejected": rejected, "would_reject": 1}
    return [event(events.Snapshot, minutes, policy=policy, **counts) for policy in ("api", "*")]


def heartbeat(minutes):
    return event(events.Heartbeat, minutes, complete_until=at(minutes), host="web-1", pid=7, store="redis")


def one_of_each_kind():
    details = {"user": "zoë", "target": "ann@example.org", "user_agent": "curl/8 '\"", "request_id": "r-1"}
    demand = {"seconds": 60, "policy": "api", "algorithm": "sliding_window", "limit": 30, "period": 60.0, "burst": 30}
    demand |= {"key_kind": "client", "enforced": True, "requests": 140, "keys": ["resolved", "zoë"]}
    return [
        *refusals(-60 * 24 * 3, "zoë", "2001:db8::7", 2, forwarded_for="2001:db8::7, 10.0.0.1", **details),
        *refusals(-1, "trial", "198.51.100.9", 1, enforced=False),
        *snapshots(-2, None, 3),
        event(events.Demand, 0, **demand, peaks=[131, 9], asked=[131, 9], cutoff=2, sample_bits=1),
    ]


@contextmanager
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.server.last_key = self.headers["Idempotency-Key"]
            self.send_response(self.server.status)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.status = 204
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def write_logs():
    """The access log is imported here. The error log, which names the zone behind its 503s, is left to the test."""
    statuses = [200, 200, 429, 200, 503, 200, 429, 503, 200, 200, 429, 200]
    access, errors = [], []
    for number, status in enumerate(statuses):
        time, ip, request = at(-600 + number), f"192.0.2.{number + 1}", f'"GET /page-{number} HTTP/1.1"'
        access.append(f'{ip} - - [{time:%d/%b/%Y:%T} +0000] {request} {status} 5 "-" "curl/8"\n')
        if status == 503:
            errors.append(
                f'{time:%Y/%m/%d %T} [error] 9#9: *{number} limiting requests, excess: 3.000 by zone "pages", '
                f'client: {ip}, server: shop.example, request: {request}, host: "shop.example"\n'
            )
    Path("access.log").write_text("".join(access))
    Path("error.log").write_text("".join(errors))


def fill_data_directory(data):
    """Each client is named for the state in which its alert is left. Returns the unsent notice's idempotency key."""
    now = START
    with Store(data) as store, receiver() as hook:
        maintenance.set_retention(store, dict.fromkeys(maintenance.read_retention(store), RETENTION_DAYS))
        store.command(f"ALTER TABLE pipeline_health MODIFY TTL toDateTime(ts) + INTERVAL {RETENTION_DAYS} DAY")
        settings = AlertSettings(receivers={"soc": {"webhook": f"http://127.0.0.1:{hook.server_port}"}})
        writer = EventWriter(store)
        service, desk = (kind(store, settings, lambda: now.timestamp()) for kind in (AlertService, AlertDesk))

        def evaluate(minutes, *news):
            nonlocal now
            now = at(minutes)
            writer.write_events([*news, heartbeat(minutes)], "live")
            assert service.evaluate()
            service.deliver("soc")

        writer.write_lines(b"not an event\n", "live", "203.0.113.50")
        health.record(store, [health.Note(at(-60 * 24), "duplicates", "rejections", 4)])
        evaluate(1, *one_of_each_kind(), *refusals(0, "resolved", "203.0.113.1"), *snapshots(0, 1000, 101))
        evaluate(90)
        desk.expire_silence(desk.silence({"client": "trial"}, "2h", "a load test", "ops").id, "soc")
        lasting = desk.silence({"client": "silenced"}, "400d", "a partner's migration", "ops")
        with State(data).writing() as db:  # No silence can be asked for that outlasts the tests.
            until = (START + timedelta(days=RETENTION_DAYS)).timestamp() * 1000
            db.execute("UPDATE silences SET expires_at = ? WHERE id = ?", [int(until), lasting.id])
        names = ["firing", "acknowledged", "silenced"]
        breaches = [one for n, name in enumerate(names, 2) for one in refusals(120, name, f"203.0.113.{n}")]
        evaluate(121, *breaches, *snapshots(120, 2000, 303))
        desk.acknowledge(next(one.id for one in desk.firing() if one.labels == {"client": "acknowledged"}), "soc")
        hook.status = 503
        evaluate(123, *refusals(122, "unsent", "203.0.113.5"), *snapshots(122, 1000, 101))
        writer.write_events(refusals(124, "unevaluated", "203.0.113.6"), "live")
        service.stop()
        return hook.last_key


def fill_spool():
    """Leaves three refusals, and the rest that a limiter reports, for a server that is away."""
    os.environ |= {"THROTTLEWATCH_SPOOL_DIR": "spools", "THROTTLEWATCH_INGEST_TOKEN": "unused"}
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        Path("limits.yaml").write_text(f"service: spooled\nevents: {url}\npolicies: {{pages: {{limit: 2/minute}}}}")
        with Limiter.from_file("limits.yaml", clock=at(200).timestamp) as limiter:
            for _ in range(5):
                limiter.check(Request(method="GET", path="/", ip="203.0.113.99"))
    Path("spools", hashlib.sha256(f"{url}/api/events".encode()).hexdigest()[:16]).rename("spool")
    del os.environ["THROTTLEWATCH_INGEST_TOKEN"]


def read_panels(data):
    tokens, settings = load_tokens(data), Settings()
    with Store(data) as store, TestClient(create_app(store, AlertDesk(store, settings), settings, tokens)) as client:
        client.headers["Authorization"] = f"Bearer {tokens.viewer}"
        panels = {name: client.get(f"/api/panels/{name}").raise_for_status().json() for name in PANELS}
    counts = ("service", "name", "requests", "rejections", "log_only", "clients")
    return {
        name: [{key: row[key] for key in counts if key in row} for row in panel.get("rows") or [panel["current"]]]
        for name, panel in panels.items()
    }


def run(*arguments):
    command = [sys.executable, "-m", "throttlewatch", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def read(*arguments):
    return json.loads(run(*arguments, "--format", "json"))


def copy_examples():
    shutil.copytree(RELEASE / "examples", FROZEN / "examples")
    (FROZEN / "manual").mkdir()
    for page in [RELEASE / "README.md", *RELEASE.glob("docs/*.md")]:
        blocks = re.findall(r"^ *```(?:python|yaml|sql|json|sh|console)\n.*?```\n", page.read_text(), re.M | re.S)
        if blocks and page.stem != "performance":
            (FROZEN / "manual" / f"{page.stem}.txt").write_text("\n".join(map(textwrap.dedent, blocks)))


def anonymous(member):
    return None if member.name.endswith(".lock") else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    data = Path("throttlewatch-data")
    write_logs()
    fill_spool()
    expected = {"unsent_key": fill_data_directory(data)}
    run("import", "access.log", "--service", "proxy")
    expected["panels"] = read_panels(data)
    tables = {table: read("sql", f"SELECT *, stored_at FROM {table}") for table in TABLES}
    tables |= {table: read("sql", f"SELECT * FROM {table}") for table in ("traffic", "alerts", "pipeline_health")}
    expected["alerts"] = read("alerts", "list", "--from", "2025-01-01")
    expected["silences"], expected["actions"] = read("alerts", "silences", "--expired"), read("alerts", "actions")
    run("backup", "backup.zip")
    Path("rows.json").write_text(json.dumps(tables))

    shutil.rmtree(FROZEN, ignore_errors=True)
    FROZEN.mkdir()
    (FROZEN / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    with tarfile.open(FROZEN / "stored.tar.xz", "w:xz") as archive:
        for name in (data, "spool", "backup.zip", "access.log", "error.log", "rows.json"):
            archive.add(name, filter=anonymous)
    copy_examples()


if __name__ == "__main__":
    os.environ["PYTHONPATH"] = str(RELEASE)
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main()
