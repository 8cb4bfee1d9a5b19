"""`forget`, `backup` and `restore`."""

import json
import re
import sqlite3
import zipfile
from contextlib import closing

import pytest
from msgspec.structs import replace

from tests.support import commands
from tests.support.alerting import Hook, Watch, responder
from tests.support.events import NOON, attempt, rejection, snapshot
from tests.support.variants import long
from throttlewatch.analytics.admin import backup
from throttlewatch.analytics.admin.audit_copy import copy_audit
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Demand, Heartbeat, encode_lines

SAVED = ("rejections", "snapshots", "heartbeats", "demand", "dead_letters", "alerts")


def command(store, *arguments, status=0):
    environment = {"THROTTLEWATCH_CLICKHOUSE": store.url}
    return commands.command(*arguments, "--data", store.data, status=status, env=environment).output


def demand(keys):
    counts = list(range(1, len(keys) + 1))
    return Demand(1, "test", 1, NOON, "shop", 60, "p", "fixed_window", 5, 60, 5, "user", True, 9, keys, counts, counts)


def fill(store, events, bad_lines=b""):
    """Closes the store, so that a command can open it."""
    with store:
        EventWriter(store).write_lines(encode_lines(events) + bad_lines, "live", "test")


def page_about(store, client):
    with Hook() as hook:
        watch = Watch(store, hook)
        watch.refuse(101, client=client)
        watch.run(1, beat=True)
        assert watch.firing() == ["client-throttles"]
        watch.service.stop()


def contents(store):
    with store:
        return {
            table: store.query(f"SELECT *, stored_at FROM {table} ORDER BY toString(tuple(*))") for table in SAVED[:-1]
        } | {"alerts": store.query("SELECT * FROM alerts ORDER BY id")}


def test_forget_erases_a_client_everywhere_and_nobody_else(store):
    name = "ann@example.org"
    page_about(store, name)
    others = [
        rejection(client="joann@example.org", key="joann@example.org"),
        rejection(client="203.0.113.9", ip="203.0.113.9", target=name, key=f"{name}|203.0.113.9"),
    ]
    keys = ["bob", name, f"{name}|203.0.113.9", "joann@example.org"]
    bad_lines = b'{"client":"ann@example.org"\n{"client":"joann@example.org"\n'
    fill(store, [*others, rejection(user=name), snapshot(), demand(keys)], bad_lines)

    output = command(store, "forget", "--client", name)

    assert ("102" in output, "yet to remove" in output) == (True, False)
    assert store.query("SELECT client, target, key FROM rejections ORDER BY client") == [
        ("203.0.113.9", "", ""),
        ("joann@example.org", "", "joann@example.org"),
    ]
    assert store.query("SELECT keys, peaks, asked FROM demand") == [(["bob", "joann@example.org"], [1, 4], [1, 4])]
    assert store.query("SELECT line FROM dead_letters") == [('{"client":"joann@example.org"',)]
    assert store.query("SELECT count(), (SELECT count() FROM alerts) FROM snapshots") == [(1, 0)]
    store.close()
    files = [path for path in store.data.rglob("*") if path.is_file()]
    spellings = (b"ann@example.org", b"ann\\x40example.org")
    holding = [path for path in files if any(s in path.read_bytes().replace(b"joann@", b"") for s in spellings)]
    assert holding == []


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("auth0|17", ["auth0|17", "auth0\\|17|203.0.113.9"]),
        *long(("urn:Ann", ["user:urn:ann", "client:urn:Ann|203.0.113.9"])),
        *long(("Strauß", ["strauss"]), ("É" * 250, ["é" * 250])),
        ("o'neil (\\", ["o'neil (\\", "o'neil (\\\\|x"]),
    ],
)
def test_forget_finds_a_name_as_the_limiter_spells_it_in_keys(server_store, name, keys):
    fill(server_store, [rejection(client=name), *(rejection(key=key) for key in keys), demand([*keys, "bob"])])
    command(server_store, "forget", "--client", name)
    assert server_store.query("SELECT key FROM rejections") == [("",)] * len(keys)
    assert server_store.value("SELECT keys FROM demand") == ["bob"]


@pytest.mark.long
def test_forget_takes_an_address_in_any_spelling_and_spares_its_neighbours(server_store):
    prefix = "2001:db8::/64"
    events = [
        rejection(ip="203.0.113.7"),
        rejection(ip="203.0.113.70", forwarded_for="203.0.113.70"),
        rejection(ip="198.51.100.1", forwarded_for="203.0.113.7:5001, 198.51.100.1"),
        *(rejection(ip=f"2001:db8::{n}", client=prefix, key=prefix) for n in (1, 2)),
    ]
    fill(server_store, events)
    for address in ("::ffff:203.0.113.7", "[2001:DB8:0::1]"):
        command(server_store, "forget", "--ip", address)
    assert server_store.query("SELECT ip, forwarded_for, key FROM rejections ORDER BY ip") == [
        ("198.51.100.1", "", ""),
        ("2001:db8::2", "", prefix),
        ("203.0.113.70", "203.0.113.70", ""),
    ]


@pytest.mark.long
def test_forget_erases_every_spelling_from_every_table_and_the_state(store):
    with Hook() as hook:
        watch = Watch(store, hook)
        for spelling in ("ann@example.org", "Ann@Example.org"):
            watch.refuse(101, client=spelling, user=spelling, client_kind="user")
        watch.refuse(101, client="bob", user="bob", client_kind="user")
        hook.answers = [(503, {})] * 9
        watch.start(audit={"to": "soc"})
        watch.run(1, beat=True)
        bob, *hers = sorted(watch.alert_api.firing(), key=lambda alert: alert.labels["client"] != "bob")
        watch.alert_api.acknowledge(hers[0].id, responder(), "she lives in Ghent")
        watch.alert_api.acknowledge(bob.id, responder("ANN@example.org"), "unlike aNN@example.org.")
        watch.alert_api.silence({"client": "Ann@Example.org"}, "1h", "she lives in Ghent", responder())
        watch.alert_api.silence({"client": "bob"}, "1h", "as for ann@EXAMPLE.org", responder())
        watch.run(2, beat=True)
        copy_audit(watch.alert_api.state, store)
        watch.stop()
    wide = "\uff41\uff4e\uff4e@example.org"
    mentions = [
        rejection(client=wide, client_kind="user"),
        rejection(client="mallory", target=" ANN@EXAMPLE.ORG", labels={"owner": "Ann@example.org", "plan": "free"}),
        attempt(ip="192.0.2.1", target="Ann@Example.org", refunded=True),
        attempt(ip="192.0.2.2", target="bob", labels={"owner": wide}),
        demand(["ANN@example.org|192.0.2.1", "bob"]),
    ]
    fill(store, mentions, b'{"user":"Ann\\u0040Example.org"\n')
    command(store, "sql", "SELECT count() FROM rejections WHERE client = 'Ann@Example.org'")
    command(store, "tokens", "create", "ann@Example.org", "--role", "viewer")

    command(store, "forget", "--client", "ann@example.org")

    tables = store.query("SELECT name FROM system.tables WHERE database = currentDatabase()")
    stored = repr([store.query(f"SELECT * FROM {table}") for (table,) in tables])
    assert store.query("SELECT client, count() FROM rejections GROUP BY 1 ORDER BY 1") == [("bob", 101), ("mallory", 1)]
    assert store.value("SELECT labels FROM rejections WHERE client = 'mallory'") == {"plan": "free"}
    assert store.query("SELECT ip, labels FROM attempts") == [("192.0.2.2", {})]
    assert store.query("SELECT labels['client'], acknowledged_by FROM alerts") == [("bob", "(erased)")]
    assert store.query("SELECT action, detail FROM audit ORDER BY action, detail") == [
        ("acknowledge", "(erased)"),
        ("acknowledge", "unlike (erased)."),
        ("create-token", ""),
        ("forget", ""),
        ("query", "SELECT count() FROM rejections WHERE client = '(erased)'"),
        ("silence", "(erased)"),
        ("silence", "as for (erased)"),
    ]
    store.close()
    on_disk = b"".join(path.read_bytes() for path in store.data.glob("alerts.sqlite*")).decode("latin-1")
    assert re.findall("(?i)example.org|Ghent", stored + on_disk) == []


@pytest.mark.long
def test_forget_spares_another_client_id_and_an_operator_of_the_same_name(server_store):
    ids = [rejection(client=name, client_kind="client", key=name) for name in ("root", "Root")]
    fill(server_store, [*ids, rejection(client="ROOT", user="ROOT", client_kind="user"), demand(["root", "Root"])])
    environment = {"THROTTLEWATCH_CLICKHOUSE": server_store.url, "LOGNAME": "root"}
    done = commands.command("forget", "--client", "root", "--data", server_store.data, env=environment)
    assert "other clients, and stay: Root" in done.stderr
    assert server_store.query("SELECT client, key, (SELECT keys FROM demand) FROM rejections") == [
        ("Root", "Root", ["Root"])
    ]
    assert server_store.query("SELECT actor, action FROM audit") == [("root", "forget")]


@pytest.mark.long
@pytest.mark.parametrize("prefix", [*long("2001:db8:1::/48"), "2001:db8:1:200::/56", *long("2001:db8:1:203::/112")])
def test_forget_knows_an_address_under_any_prefix(store, prefix):
    address, neighbour, other = "2001:db8:1:203::7", "2001:db8:1:203::8", "2001:db8:2::/48"
    page_about(store, prefix)
    events = [
        *(rejection(ip=ip, client=prefix, key=prefix) for ip in (address, neighbour, prefix.partition("/")[0])),
        rejection(ip="192.0.2.1", client="proxy", forwarded_for="[2001:DB8:1:203:0::7]:443, 192.0.2.1"),
        rejection(ip="2001:db8:2::1", client=other, key=other),
        attempt(ip=address),
        demand([prefix, f"ann|{prefix}", other]),
    ]
    store.command(f"INSERT INTO log_refusals (ip, path) VALUES ('{address}', '/a'), ('{neighbour}', '/b')")
    fill(store, events)
    assert "yet to remove" not in command(store, "forget", "--ip", address)
    assert store.query("SELECT ip, path FROM log_refusals ORDER BY ip") == [("", ""), (neighbour, "/b")]
    assert store.query("SELECT ip, forwarded_for FROM rejections ORDER BY ip") == [
        ("192.0.2.1", ""),
        (neighbour, ""),
        ("2001:db8:2::1", ""),
    ]
    left = "SELECT keys, (SELECT count() FROM alerts), (SELECT count() FROM attempts) FROM demand"
    assert store.query(left) == [([other], 0, 0)]
    store.close()
    command(store, "forget", "--ip", prefix)
    assert store.query("SELECT client FROM rejections ORDER BY ip") == [("proxy",), (other,)]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["forget"], 2, "either --client or --ip"),
        (["forget", "--client", " "], 2, "either --client or --ip"),
        (["forget", "--client", "a", "--ip", "::1"], 2, "either --client or --ip"),
        (["forget", "--ip", "203.0.113"], 2, "expected an address"),
        (["forget", "--ip", "::/16"], 2, "expected an address"),
        (["login"], 1, "`serve` has not run"),
        (["forget", "--client", "ann"], 1, "there is no store"),
        (["backup", "new.zip"], 1, "there is no store"),
    ],
)
def test_a_mistake_is_named(tmp_path, arguments, status, message):
    assert message in command(EventStore(tmp_path / "mistyped"), *arguments, status=status)


def test_large_rows_are_saved_and_restored_a_few_at_a_time(store, tmp_path, monkeypatch):
    keys = [f"client-{n}" for n in range(500)]
    EventWriter(store).write_events([replace(demand(keys), seq=n, ts=NOON.replace(minute=n)) for n in range(8)], "live")
    backup.backup(store, tmp_path / "whole.zip")
    monkeypatch.setattr(backup, "BYTES_PER_FILE", 20_000)
    monkeypatch.setattr(backup, "_ROWS_PER_READ", 1)
    backup.backup(store, tmp_path / "split.zip")
    with zipfile.ZipFile(tmp_path / "split.zip") as archive:
        assert sum(name.startswith("demand/") for name in archive.namelist()) >= 4

    sizes, add = [], backup._add
    monkeypatch.setattr(backup, "_add", lambda *arguments: sizes.append(len(arguments[2])) or add(*arguments))
    for name in ("whole.zip", "split.zip"):
        store.command("TRUNCATE TABLE demand")
        assert backup.restore(store, tmp_path / name, {})["demand"] == 8
    assert max(sizes) <= 4


@pytest.mark.parametrize("to", [*long("another directory"), "a server"])
def test_a_backup_restores_every_row_once(tmp_path, request, monkeypatch, to):
    monkeypatch.setattr(backup, "ROWS_PER_FILE", 40)
    old, file = EventStore(tmp_path / "old"), tmp_path / "backup.zip"
    page_about(old, "acme")
    spread = [rejection(ts=NOON.replace(month=1 + n % 5, minute=n % 7), retry_after=n or None) for n in range(100)]
    others = [snapshot(requests=None), demand(["ann"]), Heartbeat(1, "other", 1, NOON, "shop", NOON)]
    fill(old, spread + others, b"".join(b"bad line %d\n" % n for n in range(90)))
    expected = contents(old)
    assert all(expected.values())

    command(old, "backup", file)
    assert file.stat().st_mode & 0o777 == 0o600
    assert "exists" in command(old, "backup", file, status=1)

    new = EventStore(tmp_path / "new", request.getfixturevalue("clickhouse_url") if to == "a server" else None)
    fill(new, [])
    assert "Alert state is restored" in command(new, "restore", file)
    assert contents(new) == expected
    assert "left as it was" in command(new, "restore", file)
    assert contents(new) == expected
    with new, Hook() as hook:
        assert EventWriter(new).write_events(spread, "live").stored == 0
        watch = Watch(new, hook)
        watch.beat(2, source="after the restore")
        watch.run(2)
        watch.service.stop()
        assert "client-throttles" in watch.firing()
        assert hook.heard("client-throttles") == []


@pytest.mark.long
def test_a_backup_carries_the_audit_and_tokens_into_a_state_that_has_some_and_no_login(server_store, tmp_path):
    file, new = tmp_path / "backup.zip", EventStore(tmp_path / "new", server_store.url)
    page_about(server_store, "acme")
    command(server_store, "tokens", "create", "grafana", "--role", "viewer")
    command(server_store, "login")
    command(server_store, "backup", file)
    command(new, "sql", "SELECT 1")
    assert "Alert state is restored" in command(new, "restore", file)
    command(new, "restore", file)
    assert [entry["action"] for entry in json.loads(command(new, "audit", "--format", "json"))] == [
        "query",
        "export",
        "create-token",
    ]
    assert "grafana" in command(new, "tokens", "list")
    with closing(sqlite3.connect(new.data / "alerts.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM login_links").fetchall() == [(0,)]


def test_a_query_by_command_is_recorded_and_runs_even_if_it_cannot_be(server_store):
    assert "ran a query" in command(server_store, "sql", "SELECT summary FROM audit WHERE via = 'command'")
    (server_store.data / "alerts.sqlite").write_bytes(b"damaged" * 1000)
    output = command(server_store, "sql", "SELECT 6 * 7")
    assert ("not recorded in the audit" in output, "42" in output) == (True, True)


def test_a_damaged_or_newer_backup_is_refused_before_anything_is_added(server_store, tmp_path):
    file = tmp_path / "backup.zip"
    fill(server_store, [rejection(), snapshot()])
    command(server_store, "backup", file)
    server_store.command("TRUNCATE TABLE rejections")
    whole = file.read_bytes()
    for damaged in (b"", whole[: len(whole) // 2], whole.replace(b"PAR1", b"PAR2", 1)):
        file.write_bytes(damaged)
        assert "not a whole Throttlewatch backup" in command(server_store, "restore", file, status=1)
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("throttlewatch.json", '{"schema": 9999}')
    assert "newer release" in command(server_store, "restore", file, status=1)
    assert server_store.value("SELECT count() FROM rejections") == 0
    assert "cannot write" in command(server_store, "backup", tmp_path / "missing" / "backup.zip", status=1)
