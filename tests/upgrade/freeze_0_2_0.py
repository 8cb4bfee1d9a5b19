"""Made `frozen/0.2.0` with the code of that release, its test support included. The tests do not run it.

    git worktree add ../release f55424f
    PYTHONPATH=../release python tests/upgrade/freeze_0_2_0.py

It leaves what the first release's script does, under the same names, and also what 0.2.0 was the first to store.
"""
# isort: skip_file

import json
import os
import re
import shutil
import sqlite3
import subprocess
import tarfile
import tempfile
import textwrap
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlsplit

from fastapi.testclient import TestClient
from tests.support import overrides, postgres
from tests.support.alerting import Hook, responder
from tests.support.events import attempt, rejection, snapshot
from tests.support.pipeline import run
from tests.support.services import ROOT, wait_for
from throttlewatch import events
from throttlewatch.alerts.api import AlertApi
from throttlewatch.alerts.service import AlertService
from throttlewatch.analytics.admin.audit_copy import copy_audit
from throttlewatch.analytics.queries.demand.summaries import summarise
from throttlewatch.analytics.writing import maintenance
from throttlewatch.analytics.writing.pipeline_health import HealthRecord, write_health
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.limiter import Limiter, Request
from throttlewatch.server.dashboard_app import create_dashboard_app
from throttlewatch.server.people.credentials import create_token, revoke_token
from throttlewatch.server.people.tokens import load_tokens
from throttlewatch.server.settings import Settings

FROZEN = Path(__file__).resolve().parent / "frozen/0.2.0"
DATA = Path("throttlewatch-data")
START = datetime(2025, 6, 2, 10, tzinfo=UTC)
RETENTION_DAYS = 7300
END_MS = int((START + timedelta(days=RETENTION_DAYS)).timestamp() * 1000)
TABLES = ("rejections", "attempts", "snapshots", "heartbeats", "demand", "dead_letters")
MONTH = "from=2025-05-15T00:00:00Z&to=2025-06-15T00:00:00Z"
PANELS = [f"{name}&{MONTH}" for name in ("summary?", "breakdown?by=policy", "offenders?by=client", "offenders?by=ip")]
NAMED = {"user": "zoë", "user_agent": "curl/8 '\"", "trace_id": "4bf9" * 8, "labels": {"plan": "pro", "a\0": "'"}}
now = START


def at(minutes):
    return START + timedelta(minutes=minutes)


def clock():
    return now.timestamp()


def refusals(minutes, client, ip, times=101, **fields):
    fields = {"policy": "api", "endpoint": "/orders/{id}", "path": "/orders/7", "retry_after": 12.5, **fields}
    fields |= {"client": client, "client_kind": "client", "key": client, "key_kind": "client", "ip": ip, "limit": 30}
    return [rejection(ts=at(minutes + number / 600), **fields) for number in range(times)]


def snapshots(minutes, requests, rejected):
    counts = {"ts": at(minutes), "seconds": 60, "requests": requests, "rejected": rejected, "would_reject": 1}
    return [snapshot(policy=policy, endpoint="/orders/{id}", **counts) for policy in ("api", "*")]


def heartbeat(minutes, **fields):
    return events.Heartbeat(1, "test", 10**6 + minutes, at(minutes), "shop", at(minutes), host="web-1", **fields)


def one_of_each_kind():
    terms = (60, "api", "sliding_window", 30, 60.0, 30, "client", True)
    return [
        *refusals(-60 * 24 * 3, "zoë", "2001:db8::7", 2, target="ann@example.org", request_id="r-1", **NAMED),
        *refusals(-2, "203.0.113.9", "203.0.113.9", 1, policy="blocked", status=403),
        *refusals(-1, "trial", "198.51.100.9", 1, enforced=False),
        *(attempt(ts=at(-5), ip="192.0.2.8", refunded=refunded, **NAMED) for refunded in (False, True)),
        *snapshots(-2, None, 3),
        heartbeat(-3, degraded=True, dropped_attempts=2, misconfigurations=["It lists no proxy."]),
        events.Demand(1, "test", 10**7, at(0), "shop", *terms, 140, ["resolved", "zoë"], [131, 9], [131, 9], 2, 1),
    ]


def make_last(table, column, value):
    """Nothing can be asked for that outlasts the tests."""
    with closing(sqlite3.connect(DATA / "alerts.sqlite")) as db, db:
        assert db.execute(f"UPDATE {table} SET expires_at_ms = ? WHERE {column} = ?", [END_MS, value]).rowcount


def fill_data_directory():
    """Each client is named for the state in which its alert is left."""
    with Hook() as hook, Settings().open_store() as store:
        settings = Settings(receivers={"soc": {"webhook": hook.url}})
        maintenance.set_retention(store, dict.fromkeys(maintenance.read_retention(store), RETENTION_DAYS))
        store.command(f"ALTER TABLE pipeline_health MODIFY TTL toDateTime(ts) + INTERVAL {RETENTION_DAYS} DAY")
        writer, service, api = (
            EventWriter(store),
            AlertService(store, settings, clock),
            AlertApi(store, settings, clock),
        )

        def evaluate(minutes, *news):
            global now
            now = at(minutes)
            writer.write_events([*news, heartbeat(minutes)], "live")
            service.campaign()
            assert service.evaluate()
            now += timedelta(seconds=11)
            service.campaign()
            service.deliver("soc")

        writer.write_lines(b"not an event\n", "live", "203.0.113.50")
        write_health(store, [HealthRecord(at(-60 * 24), "duplicates", "rejections", 4)])
        evaluate(1, *one_of_each_kind(), *refusals(0, "resolved", "203.0.113.1"), *snapshots(0, 1000, 101))
        evaluate(90)
        api.expire_silence(api.silence({"client": "trial"}, "2h", "a load test", responder("ops")).id, responder("soc"))
        make_last("silences", "id", api.silence({"client": "silenced"}, "400d", "a migration", responder("ops")).id)
        names = ["firing", "acknowledged", "silenced"]
        breaches = [one for n, name in enumerate(names, 2) for one in refusals(120, name, f"203.0.113.{n}")]
        evaluate(121, *breaches, *snapshots(120, 2000, 303))
        [seen] = [one.id for one in api.firing() if one.labels == {"client": "acknowledged"}]
        api.acknowledge(seen, responder("soc"), "a note with \0 in it")
        hook.answers = [(503, {})] * 9
        evaluate(123, *refusals(122, "unsent", "203.0.113.5"), *snapshots(122, 1000, 101))
        writer.write_events(refusals(124, "unevaluated", "203.0.113.6"), "live")
        service.stop()
        summarise(store, at(60 * 48).timestamp())

        with api.state.writing() as db:
            secrets = {name: create_token(db, now, responder(), name, "responder", None)[1] for name in ("ci", "gone")}
            revoke_token(db, now, responder(), "gone")
        follow_overrides(api.state, store, seen)
        copy_audit(api.state, store)
        app = create_dashboard_app(store, api, settings, tokens := load_tokens(DATA))
        with TestClient(app, headers={"Authorization": f"Bearer {tokens.viewer}"}) as client:
            panels = {name: client.get(f"/api/panels/{name}").raise_for_status().json() for name in PANELS}
        api.state.close()
    counts = ("service", "name", "requests", "rejections", "log_only", "clients")
    return {
        "unsent_key": hook.calls[-1].headers["Idempotency-Key"],
        "token_secrets": secrets,
        "panels": {
            name: [{key: row[key] for key in counts if key in row} for row in panel.get("rows") or [panel["current"]]]
            for name, panel in panels.items()
        },
    }


def follow_overrides(state, store, alert):
    """Leaves a limiter's copy of them, and its spool: three refusals and the rest, which the server did not take."""
    os.environ |= {"THROTTLEWATCH_SPOOL_DIR": "spools", "THROTTLEWATCH_INGEST_TOKEN": overrides.TOKENS.ingest}
    with overrides.FeedServer(state, clock, store).start() as server:
        server.end(server.order("block", client="forgiven"))
        server.order("reset", target="ann@example.org")
        make_last("overrides", "id", server.order("block", ip="192.0.2.128/25", alert=alert).id)
        make_last("overrides", "id", server.order("limit", client="acme", policy="pages", limit="4/minute").id)
        policies = {"pages": {"limit": "2/minute"}}
        with Limiter({"service": "spooled", "events": server.url, "policies": policies}, clock=clock) as limiter:
            for _ in range(5):
                limiter.check(Request(method="GET", path="/", ip="203.0.113.99"))
            [copy] = wait_for(lambda: list(Path("spools").glob("overrides-*")))
    copy.rename("overrides-copy")
    [spool] = [path for path in Path("spools").iterdir() if path.is_dir()]
    spool.rename("spool")
    del os.environ["THROTTLEWATCH_INGEST_TOKEN"]


def write_logs():
    """The access log is imported here. The error log, which names the zone behind its 503s, is left to the test."""
    with tarfile.open(FROZEN.with_name("0.1.0") / "stored.tar.xz") as archive:
        for name in ("access.log", "error.log"):
            archive.extract(name, filter="tar")


def dump_postgresql():
    """The same state, as that release keeps it in PostgreSQL."""
    shutil.copytree(DATA, "moved", symlinks=True)
    with postgres.Postgres() as server:
        url = urlsplit(server.new_url())._replace(query="").geturl()
        run("move-state", "--data", "moved", env=os.environ | {"THROTTLEWATCH_STATE": url})
        dump = subprocess.check_output(["pg_dump", "--inserts", "--no-owner", "--schema=public", url], text=True)
    statements = re.findall(r"^(?:CREATE (?!SCHEMA)|ALTER|INSERT|SELECT pg_catalog.setval).*?;$", dump, re.M | re.S)
    Path("state.sql").write_text("\n".join(statements).replace("public.", ""))


def read(*arguments):
    return json.loads(run(*arguments, "--format", "json").stdout)


def copy_examples():
    shutil.copytree(ROOT / "examples", FROZEN / "examples")
    (FROZEN / "manual").mkdir()
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        blocks = re.findall(r"^ *```(?:python|yaml|sql|json|sh|console)\n.*?```\n", page.read_text(), re.M | re.S)
        if blocks and page.stem != "performance":
            (FROZEN / "manual" / f"{page.stem}.txt").write_text("\n".join(map(textwrap.dedent, blocks)))


def anonymous(member):
    return None if member.name.endswith(".lock") else member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main():
    write_logs()
    run("import", "access.log", "--service", "proxy")
    expected = fill_data_directory()
    tables = {table: read("sql", f"SELECT *, stored_at FROM {table}") for table in TABLES}
    tables |= {table: read("sql", f"SELECT * FROM {table}") for table in ("traffic", "alerts", "pipeline_health")}
    Path("rows.json").write_text(json.dumps(tables))
    expected["alerts"] = read("alerts", "list", "--from", "2025-01-01")
    expected["silences"], expected["actions"] = read("alerts", "silences", "--expired"), read("alerts", "actions")
    expected["overrides"], expected["past_overrides"] = read("overrides", "list"), read("overrides", "list", "--past")
    expected["tokens"] = read("tokens", "list", "--all")
    expected["audit"] = [entry for entry in read("audit") if entry["at"] < "2026"]
    run("backup", "backup.zip")
    dump_postgresql()

    shutil.rmtree(FROZEN, ignore_errors=True)
    FROZEN.mkdir()
    (FROZEN / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    with tarfile.open(FROZEN / "stored.tar.xz", "w:xz") as archive:
        for name in (
            DATA,
            "state.sql",
            "spool",
            "overrides-copy",
            "backup.zip",
            "access.log",
            "error.log",
            "rows.json",
        ):
            archive.add(name, filter=anonymous)
    copy_examples()


if __name__ == "__main__":
    os.environ |= {"PYTHONPATH": str(ROOT), "LOGNAME": "operator"}
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        main()
