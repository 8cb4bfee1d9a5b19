"""All that each release stored is found again, through commands, HTTP and SQL alone."""

import hashlib
import json
import shutil
from collections import Counter
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import psycopg
import pytest

from tests.support.commands import command
from tests.support.pipeline import api, rows, webhook
from tests.support.services import free_port, wait_for
from tests.support.variants import long
from tests.upgrade.release import DATA, SECOND, read, serve, token
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.limiter import Limiter, Request


def narrowed(found, expected):
    """`found`, without the keys that have been added since the release."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {key: narrowed(found[key], value) for key, value in expected.items() if key in found}
    if isinstance(found, list) and isinstance(expected, list) and len(found) == len(expected):
        return list(map(narrowed, found, expected))
    return found


def assert_same(found, expected, order):
    found, expected = (sorted(each, key=lambda row: [row[key] for key in order]) for each in (found, expected))
    assert narrowed(found, expected) == expected


def as_multiset(table):
    return Counter(json.dumps(row, sort_keys=True) for row in table)


@pytest.fixture
def hold_engine():
    """So that each command need not start it."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(EventStore(DATA)).value("SELECT 1")


def assert_state_is_kept(expected):
    assert_same(read("alerts", "list", "--from", "2025-01-01"), expected["alerts"], ["id"])
    assert_same(read("alerts", "silences", "--expired"), expected["silences"], ["id"])
    assert_same(read("alerts", "actions"), expected["actions"], ["subject", "action"])
    assert "2025-06-02T12:03:00Z" in command("alerts", "list").stderr, "the time of the last evaluation"
    if "overrides" in expected:
        assert_same(read("overrides", "list"), expected["overrides"], ["id"])
        assert_same(read("overrides", "list", "--past"), expected["past_overrides"], ["id"])
        assert_same(read("tokens", "list", "--all"), expected["tokens"], ["id"])
        assert_same([entry for entry in read("audit") if entry["at"] < "2026"], expected["audit"], ["id"])


@pytest.mark.parametrize(
    ("release", "way"),
    [
        ("0.1.0", "in place"),
        ("0.2.0", "in place"),
        *long(("0.1.0", "from a backup"), ("0.2.0", "from a backup")),
    ],
    indirect=["release"],
)
def test_every_row_alert_silence_and_imported_line_is_kept(release, way, hold_engine):
    release.unpack()
    tables = json.loads(Path("rows.json").read_text())
    if way == "from a backup":
        del tables["pipeline_health"]  # A new store keeps these notes for 400 days from their own time.
        shutil.rmtree(DATA)
        command("restore", "backup.zip")
    hold_engine()

    for table, expected in tables.items():
        columns = ", ".join(f"`{name}`" for name in expected[0])
        only = "WHERE ts < '2026-01-01'" if table == "pipeline_health" else ""
        assert as_multiset(read("sql", f"SELECT {columns} FROM {table} {only}")) == as_multiset(expected), table

    assert_state_is_kept(release.expected)

    def imported():
        [counts] = read(
            "sql",
            """SELECT (SELECT sum(requests) FROM traffic WHERE service = 'proxy') AS requests,
                      count() AS refused, countIf(policy = 'pages' AND status = 503) AS paired
               FROM rejections WHERE service = 'proxy'""",
        )
        return tuple(counts.values())

    command("import", "access.log", "--service", "proxy")
    assert imported() == (12, 3, 0)
    with Path("access.log").open("a") as log:
        log.write('192.0.2.50 - - [02/Jun/2025:00:30:00 +0000] "GET /new HTTP/1.1" 429 5 "-" "curl/8"\n')
    command("import", "access.log", "--service", "proxy")
    assert imported() == (13, 4, 0)
    command("import", "error.log", "--service", "proxy", "--timezone", "UTC")
    assert imported() == (13, 6, 2)


def test_the_state_in_postgresql_is_kept(postgres_url, monkeypatch, hold_engine):
    SECOND.unpack()
    (DATA / "alerts.sqlite").unlink()
    with psycopg.connect(postgres_url) as connection:
        connection.execute(Path("state.sql").read_bytes())
    monkeypatch.setenv("THROTTLEWATCH_STATE", postgres_url)
    hold_engine()
    assert_state_is_kept(SECOND.expected)
    command("overrides", "block", "--client", "new", "--for", "1h", "--reason", "numbering carries on")
    assert len(read("overrides", "list")) == len(SECOND.expected["overrides"]) + 1


def test_a_limiter_obeys_its_copy_of_the_overrides_while_the_server_is_unavailable(monkeypatch):
    SECOND.unpack()
    url = f"http://127.0.0.1:{free_port()}"
    Path("spools").mkdir()  # The release named the copy for its server and its service.
    Path("overrides-copy").rename(f"spools/overrides-{hashlib.sha256(f'{url} spooled'.encode()).hexdigest()[:16]}")
    monkeypatch.setenv("THROTTLEWATCH_SPOOL_DIR", "spools")
    monkeypatch.setenv("THROTTLEWATCH_INGEST_TOKEN", "unused")
    policies = {"pages": {"limit": "2/minute"}}
    with Limiter({"service": "spooled", "overrides": url, "policies": policies}, clock=lambda: 1.8e9) as limiter:
        assert limiter.check(Request(method="GET", path="/", ip="192.0.2.200")).status == 403
        for client, limit in ("acme", 4), ("forgiven", 2):
            request = Request(method="GET", path="/", ip=f"192.0.2.{limit}", client=client)
            assert sum(bool(limiter.check(request)) for _ in range(9)) == limit


def breach(client, ip):
    fields = {"v": 1, "type": "rejection", "source": client, "ts": datetime.now(UTC).isoformat(), "service": "other"}
    fields |= {"policy": "api", "enforced": True, "endpoint": "/", "client": client, "ip": ip, "status": 429}
    return "".join(json.dumps({**fields, "seq": seq}) + "\n" for seq in range(101))


@pytest.mark.long
@pytest.mark.parametrize("release", [*long("0.1.0"), "0.2.0"], indirect=True)
def test_a_server_carries_on_where_the_release_stopped(release, monkeypatch):
    release.unpack()
    tokens = {role: token(role) for role in ("ingest", "viewer", "admin")}
    ids = {
        alert["labels"]["client"]: alert["id"] for alert in release.expected["alerts"] if "client" in alert["labels"]
    }
    with webhook() as (hook, notified):
        Path("throttlewatch.yaml").write_text(f"evaluate_every: 1s\nreceivers: {{soc: {{webhook: '{hook}'}}}}")

        def heard(status):
            about_clients = [alert for alert in notified if "client" in alert["labels"]]
            return [(one["labels"]["client"], one["fingerprint"]) for one in about_clients if one["status"] == status]

        with (
            serve() as url,
            api(url, tokens["ingest"]) as ingest,
            api(url, tokens["viewer"]) as viewer,
            api(url, tokens["admin"]) as admin,
        ):
            for name, expected in release.expected["panels"].items():  # Ranges this long are read from the rollups.
                panel = viewer.get(f"/api/panels/{name}").raise_for_status().json()
                found = panel.get("rows") or [panel["current"]]
                assert_same(found, expected, expected[0].keys() & {"name"})

            for name, secret in release.expected.get("token_secrets", {}).items():
                with api(url, secret) as named:
                    assert named.get("/api/silences").status_code == {"ci": 200, "gone": 401}[name]

            silence = {"matchers": {"client": "acme"}, "duration": "2h", "reason": "a load test"}
            assert [each.post("/api/silences", json=silence).status_code for each in (viewer, admin)] == [403, 201]

            # Events that the release had not evaluated are; alerts that it had announced are not raised again.
            lines = breach("silenced", "203.0.113.4") + breach("new", "203.0.113.7")
            ingest.post("/api/events", content=lines).raise_for_status()
            wait_for(
                lambda: {"unsent", "unevaluated", "new"} <= dict(heard("firing")).keys(), "the firing notifications"
            )
            over = {(client, ids[client]) for client in ("firing", "acknowledged", "unsent")}
            wait_for(lambda: over <= set(heard("resolved")), "the resolved notifications")
            assert sorted(client for client, _ in heard("firing")) == ["new", "unevaluated", "unsent"]
            assert ("unsent", ids["unsent"]) in heard("firing")
            assert not {"resolved", "silenced"} & dict(heard("resolved")).keys()

            # The release named a spool's directory for its destination.
            Path("spools").mkdir()
            Path("spool").rename(Path("spools", hashlib.sha256(f"{url}/api/events".encode()).hexdigest()[:16]))
            monkeypatch.setenv("THROTTLEWATCH_SPOOL_DIR", "spools")
            monkeypatch.setenv("THROTTLEWATCH_INGEST_TOKEN", tokens["ingest"])
            Path("limits.yaml").write_text(f"service: later\nevents: {url}\npolicies: {{pages: {{limit: 2/minute}}}}")
            spooled = """SELECT (SELECT count() FROM rejections WHERE service = 'spooled' AND ip = '203.0.113.99'),
                                (SELECT sum(requests) FROM traffic WHERE service = 'spooled'),
                                (SELECT countIf(final) FROM heartbeats WHERE service = 'spooled')"""
            with Limiter.from_file("limits.yaml") as limiter:
                assert limiter.check(Request(method="GET", path="/", ip="203.0.113.98"))
                wait_for(lambda: rows(viewer, spooled) == [[3, 5, 1]], "the spool's events")
