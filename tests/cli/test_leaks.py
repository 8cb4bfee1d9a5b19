"""No secret reaches a log, and no other user can read what we keep."""

import logging
import os
import pty
import re
import select
import stat

import httpx
import pytest
from pydantic import SecretStr

from tests.support import forking
from tests.support.events import rejection
from tests.support.pipeline import api, rows, run
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from throttlewatch.config.data_directory import prepare_data_directory
from throttlewatch.events import encode_lines
from throttlewatch.events.delivery.spool import REJECTIONS_SUFFIX, Spool
from throttlewatch.server.log_format import configure_logging, secrets_in
from throttlewatch.server.settings import Settings


@pytest.fixture
def no_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def readable_by_others(path):
    """The files that the group or anyone could reach and read."""
    mode = path.stat().st_mode
    if path.is_dir():
        return [file for entry in path.iterdir() for file in readable_by_others(entry)] if mode & 0o011 else []
    return [path] if mode & 0o044 else []


def test_a_server_in_trouble_logs_no_secret_and_leaves_nothing_readable(tmp_path, no_umask):
    port, closed, data = free_port(), f"127.0.0.1:{free_port()}", tmp_path / "data"
    data.mkdir(0o777)
    (tmp_path / "throttlewatch.yaml").write_text(f"""
        data: data
        evaluate_every: 200ms
        kafka: kafka://user:SECRET-kafka@{closed}/events
        watchdog: http://{closed}/SECRET-watchdog
        oidc: {{issuer: "http://{closed}", client_id: id, client_secret: SECRET-oidc, roles: {{admin: sre}}}}
        audit: {{to: [hook, chat]}}
        receivers:
          hook: {{webhook: "http://{closed}/SECRET-path", secret: SECRET-key, headers: {{X-Key: SECRET-header}}}}
          chat: {{apprise: "json://user:SECRET-apprise@{closed}/SECRET-room"}}
    """)
    url, debug = f"http://127.0.0.1:{port}", {"THROTTLEWATCH_LOG_LEVEL": "debug"}
    with Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "log", env=debug, cwd=tmp_path) as server:
        wait_for(lambda: "INGEST_TOKEN" in server.output(), "the greeting", timeout=120)
        named = run("tokens", "create", "ann", "--role", "admin", cwd=tmp_path).stdout.strip()
        link, _, secret = run("login", cwd=tmp_path).stdout.strip().partition("#token=")
        assert httpx.post(link, data={"token": secret}, trust_env=False).status_code == 303
        with api(url, named) as admin:
            admin.post("/api/events", content=encode_lines([rejection()]) + b"bad").raise_for_status()
            assert admin.get("/login/oidc").status_code == 502
            wait_for(lambda: ["login", "link"] in rows(admin, "SELECT action, via FROM audit"), "the audit's copy")
        wait_for(lambda: all(f"receiver {name} did not" in server.output() for name in ("hook", "chat")), "failures")
        run("backup", tmp_path / "backup.zip", cwd=tmp_path)
        assert server.stop() == 0
    assert re.findall(r".*(?:SECRET|[0-9a-f]{48}|\*\*\*).*", server.output()) == []
    assert stat.S_IMODE(data.stat().st_mode) == 0o700
    data.chmod(0o755)
    assert readable_by_others(data) + readable_by_others(tmp_path / "backup.zip") == []
    assert not [file for file in data.glob("alerts.sqlite*") if named.encode() in file.read_bytes()]


def test_on_a_terminal_the_first_run_is_one_link(tmp_path):
    screen, terminal = pty.openpty()
    command, shown = [*THROTTLEWATCH, "serve", "--port", "0"], b""
    with os.fdopen(terminal, "r+b", buffering=0) as tty:
        server = forking.start(command, [tty] * 3, os.environ, tmp_path)
        try:
            while b"INGEST_TOKEN" not in shown and select.select([screen], [], [], 120)[0]:
                shown += os.read(screen, 4096)
            [(url, secret)] = re.findall(r"Log in: (\S+)/login#token=(\w+)", shown.decode())
            with httpx.Client(base_url=url, trust_env=False) as browser:
                browser.post("/login", data={"token": secret})
                assert browser.get("/people").status_code == 200
            assert httpx.post(f"{url}/login", data={"token": secret}, trust_env=False).status_code == 401
            assert re.findall("[0-9a-f]{48}", shown.decode()) == [secret[-48:]]
        finally:
            server.kill()
            server.wait()
            os.close(screen)


def test_a_directory_that_others_share_stays_open_and_our_part_of_it_does_not(tmp_path, no_umask):
    (tmp_path / "clickhouse").mkdir()
    for name in ("clickhouse/rows", "admin.token", "alerts.sqlite-wal", "import-1.journal", "not-ours"):
        (tmp_path / name).touch()
    tmp_path.chmod(0o1777)
    prepare_data_directory(tmp_path)
    assert readable_by_others(tmp_path) == [tmp_path / "not-ours"]


def test_a_spool_is_private_in_an_open_directory(tmp_path, no_umask):
    tmp_path.chmod(0o777)
    Spool(tmp_path, 2**20).add(REJECTIONS_SUFFIX, "test", encode_lines([rejection()]))
    assert (bool(list(tmp_path.glob("*.zst"))), readable_by_others(tmp_path)) == (True, [])


def test_a_secret_that_a_library_quotes_is_hidden(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    hook = {"webhook": "https://example.org/hook/0123", "headers": {"X-Key": "header-value"}}
    settings = Settings(receivers={"soc": hook}, clickhouse=SecretStr("http://watch:pass%2Fword@example.org"))
    configure_logging(secrets=secrets_in(settings))
    try:
        raise ValueError("header-value")
    except ValueError:
        message = "https://example.org/hook/0123 pass/word redis://:other@host twt_" + "0" * 48
        logging.getLogger("library").exception(message, extra={"count": 3})
    logged = capsys.readouterr().err
    assert '"message": "*** *** redis://***@host ***", "count": 3' in logged
    assert "header-value" not in logged


def test_the_log_can_name_a_kafka_url_that_holds_no_secret():
    plain, with_password = "kafka://a:9092,b:9092/events", "kafka://ann:password@a:9092/events"
    assert list(secrets_in(SecretStr(plain))) == []
    assert {with_password, "password"} == set(secrets_in(SecretStr(with_password)))
