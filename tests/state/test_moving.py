"""From SQLite to PostgreSQL by `move-state` or a backup, and what two hosts then share."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.alerting import Hook, Watch
from tests.support.commands import command
from tests.support.pipeline import TOKENS, run
from tests.upgrade.release import DATA, FIRST
from throttlewatch.analytics.engine.store import EventStore


def test_a_move_keeps_silences_and_unsent_notifications_and_pages_nobody_again(server_store, postgres_url, tmp_path):
    def move(status=0, data=server_store.data, state=postgres_url):
        return command("move-state", "--data", data, status=status, env={"THROTTLEWATCH_STATE": state}).output

    with Hook() as hook:
        watch = Watch(server_store, hook)
        watch.refuse(101, client="sent")
        watch.run(1, beat=True)
        hook.answers = [(503, {})]
        watch.refuse(101, minutes=1, client="unsent")
        watch.run(2, beat=True)
        before = watch.alert_api.firing()
        assert "stop `throttlewatch serve` first" in move(status=1)
        watch.stop()
        assert "name the database first" in move(status=2, state=None)
        assert "name its directory with --data" in move(status=1, data=tmp_path / "mistyped")
        command(
            "alerts",
            "silence",
            "client=silenced",
            "--for=1h",
            "--reason=test",
            "--offline",
            "--data",
            server_store.data,
            env={"THROTTLEWATCH_CLICKHOUSE": server_store.url},
        )
        environment = TOKENS | {"THROTTLEWATCH_STATE": postgres_url, "THROTTLEWATCH_CLICKHOUSE": server_store.url}
        refused = run("serve", "--port=0", "--data", server_store.data, status=1, env=os.environ | environment)
        assert "run `throttlewatch move-state`" in refused.stderr

        assert "notices" in move()
        assert "it has been moved" in move(status=1)
        with EventStore(tmp_path / "another host", server_store.url) as elsewhere:
            watch = Watch(elsewhere, hook, postgres_url)
            assert watch.alert_api.firing() == before
            watch.refuse(101, minutes=2, client="silenced")
            watch.run(3)
            watch.stop()
    assert [message["commonLabels"]["client"] for message in hook.messages()] == ["sent", "unsent", "unsent"]
    assert hook.calls[1].headers["Idempotency-Key"] == hook.calls[2].headers["Idempotency-Key"]
    shutil.copy(server_store.data / "alerts.sqlite.moved", server_store.data / "alerts.sqlite")
    assert "has alert state already" in move(status=1)


@pytest.mark.long
@pytest.mark.parametrize("way", [pytest.param("move-state", marks=pytest.mark.long), "restore"])
def test_the_first_release_goes_into_postgresql_and_comes_back_by_a_backup(way, postgres_url, tmp_path, monkeypatch):
    def listed(*arguments):
        return json.loads(command("alerts", *arguments, "--format", "json").stdout)

    def everything():
        alerts = sorted(listed("list", "--from", "2025-01-01"), key=lambda alert: alert["id"])
        return alerts, listed("silences", "--expired")

    monkeypatch.chdir(tmp_path)
    FIRST.unpack()
    unmigrated = Path(DATA, "alerts.sqlite").read_bytes()
    expected = everything()
    assert [len(found) for found in expected] == [len(FIRST.expected["alerts"]), len(FIRST.expected["silences"])]
    Path(DATA, "alerts.sqlite").write_bytes(unmigrated)
    monkeypatch.setenv("THROTTLEWATCH_STATE", postgres_url)
    if way == "restore":
        Path(DATA, "alerts.sqlite").unlink()
    command(way, *["backup.zip"] * (way == "restore"))
    assert everything() == expected
    assert not Path(DATA, "alerts.sqlite").exists()
    command("backup", "again.zip")
    monkeypatch.delenv("THROTTLEWATCH_STATE")
    command("restore", "again.zip")
    assert everything() == expected


@pytest.mark.long
def test_the_commands_work_on_postgresql_as_processes_of_their_own(postgres_url, tmp_path):
    """The entry point changes what can be imported, which a command that runs inside the tests never meets."""

    def typed(*arguments):
        return run(*arguments, cwd=tmp_path, env=os.environ | {"THROTTLEWATCH_STATE": postgres_url}).stdout

    typed("overrides", "block", "--client", "wishes-to-go", "--for", "1h", "--reason", "asked")
    typed("forget", "--client", "wishes-to-go")
    typed("backup", "after.zip")
    entries = json.loads(typed("audit", "--format", "json"))
    assert [entry["action"] for entry in entries] == ["export", "forget", "block"]
    assert "wishes-to-go" not in json.dumps(entries)
