"""`forget`, `backup` and `restore`."""

import zipfile

import pytest

from tests.support import commands
from tests.support.alerting import Hook, Watch
from tests.support.events import NOON, rejection, snapshot
from throttlewatch.analytics.admin import backup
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


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("auth0|17", ["auth0|17", "auth0\\|17|203.0.113.9"]),
        ("urn:Ann", ["user:urn:ann", "client:urn:Ann|203.0.113.9"]),
        ("Strauß", ["strauss"]),
        ("o'neil (\\", ["o'neil (\\", "o'neil (\\\\|x"]),
    ],
)
def test_forget_finds_a_name_as_the_limiter_spells_it_in_keys(server_store, name, keys):
    fill(server_store, [rejection(client=name), *(rejection(key=key) for key in keys), demand([*keys, "bob"])])
    command(server_store, "forget", "--client", name)
    assert server_store.query("SELECT key FROM rejections") == [("",)] * len(keys)
    assert server_store.value("SELECT keys FROM demand") == ["bob"]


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


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["forget"], 2, "either --client or --ip"),
        (["forget", "--client", " "], 2, "either --client or --ip"),
        (["forget", "--client", "a", "--ip", "::1"], 2, "either --client or --ip"),
        (["forget", "--ip", "203.0.113"], 2, "expected an address"),
        (["forget", "--client", "ann"], 1, "there is no store"),
        (["backup", "new.zip"], 1, "there is no store"),
    ],
)
def test_a_mistake_is_named(tmp_path, arguments, status, message):
    assert message in command(EventStore(tmp_path / "mistyped"), *arguments, status=status)


@pytest.mark.parametrize("to", ["another directory", "a server"])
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
