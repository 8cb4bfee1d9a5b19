"""`check`, `sql` and `serve`, as users run them."""

import csv
import io
import json
import stat
import subprocess
import sys

import httpx
import pytest

from tests.support.commands import invoke
from tests.support.events import rejection
from tests.support.pipeline import api, run
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from throttlewatch.analytics.user_sql.allow_list import ONLY_READING
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.cli.main import COMMANDS
from throttlewatch.events import encode_lines
from throttlewatch.server.settings import load_settings


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    assert f"{command} [OPTIONS]" in invoke(command, "--help").stdout


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("policies: {a: {limit: 5/minute}}", 0, "a valid policy file"),
        ("receivers: {soc: {webhook: 'https://soc.example/hook'}}", 0, "a valid settings file"),
        ("rules: {client-throttles: {above: 5}}", 0, "a valid rules file"),
        ("policies:\n  a:\n    limit: 0/minute", 1, "f.yaml:3: policies.a.limit: must be from 1"),
        ("service: a\npolices: {}", 1, "f.yaml:2: polices: unknown key"),
        ("data: d\nkafak: x", 1, "f.yaml:2: kafak: unknown key"),
        ("recievers: {}", 1, "f.yaml:1: recievers: unknown key"),
        ("clickhouse: http://user:hunter2", 1, "f.yaml:1: clickhouse: expected a URL"),
        ("data: d\n_env_file: x", 1, "f.yaml:2: _env_file: unknown key"),
        ("rules: absent.yaml", 1, "absent.yaml: No such file"),
        ("data: ~nobody-at-all/d", 1, "f.yaml:1: data: not a path"),
        ('data: "a\\0b"', 1, "f.yaml:1: data: not a path"),
        ("policies: {}\nevents: ~nobody-at-all/e", 1, "f.yaml:2: events: ~nobody-at-all/e starts with a home"),
        ("", 1, "empty"),
    ],
)
def test_check_names_the_kind_of_file_or_its_fault(tmp_path, text, status, message):
    (tmp_path / "f.yaml").write_text(text)
    result = invoke("check", tmp_path / "f.yaml")
    assert (result.exit_code, "hunter2" in result.output) == (status, False)
    assert message in (result.stderr if status else result.stdout)


@pytest.mark.parametrize(
    ("match", "warning"),
    [
        ("severty: critical", "no alert has the label severty"),
        ("rule: [client-throttles, pasword-spray]", "no rule is named 'pasword-spray'"),
        ("rule: client-throttles, service: shop", "no alert of client-throttles has the label service"),
        ("rule: [client-throttles, password-spray], service: shop", ""),
        ("alertname: [state-unavailable, evaluation-stalled], host: web-1", ""),
        ("severity: critical, client: acme", ""),
    ],
)
def test_check_warns_of_a_route_that_no_alert_can_match(tmp_path, match, warning):
    (tmp_path / "f.yaml").write_text(f"routes: [{{to: []}}, {{match: {{{match}}}, to: []}}]")
    result = invoke("check", tmp_path / "f.yaml")
    assert result.exit_code == 0
    assert result.stderr.partition("routes.1.match: ")[2].partition(";")[0].strip() == warning


def test_the_environment_wins_over_the_file_and_an_option_over_both(tmp_path, monkeypatch):
    (config := tmp_path / "f.yaml").write_text("data: here\nretention_days: 5")
    assert load_settings(config).data == tmp_path / "here"
    monkeypatch.setenv("THROTTLEWATCH_RETENTION_DAYS", "7")
    monkeypatch.setenv("THROTTLEWATCH_DATA", "there")
    settings = load_settings(config, tmp_path)
    assert (settings.retention_days, settings.data) == (7, tmp_path)
    monkeypatch.setenv("THROTTLEWATCH_RETENTION_DAYS", "soon")
    assert "THROTTLEWATCH_RETENTION_DAYS: " in invoke("check", config).stderr


def test_a_bad_nested_variable_is_named_and_not_the_file(tmp_path, monkeypatch):
    (config := tmp_path / "f.yaml").write_text("receivers: {soc: {webhook: 'https://soc.example/hook'}}")
    monkeypatch.setenv("THROTTLEWATCH_RECEIVERS__SOC__TIMEOUT", "soon")
    assert "THROTTLEWATCH_RECEIVERS__SOC__TIMEOUT: " in invoke("check", config).stderr


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (b"SELECT 'caf\xe9'", "not valid UTF-8"),
        ("SELECT client, count() FROM rejections GROUP BY 1 WITH TOTALS", "use WITH ROLLUP"),
    ],
)
def test_sql_says_what_it_cannot_answer(tmp_path, query, message):
    result = invoke("sql", "-", "--data", tmp_path, input=query)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_a_signal_that_interrupts_a_look_at_the_stop_event_still_stops():
    script = """
import signal
from throttlewatch.server.signals import stop_on_signal
stop = stop_on_signal()
with stop._cond:  # As Event.wait holds it.
    signal.raise_signal(signal.SIGTERM)
stop.wait()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60).returncode == 0


def test_sql_keeps_hostile_text_as_text_in_each_format(tmp_path):
    client = "=cmd|\x1b[2J\n"
    with load_settings(data=tmp_path).open_store() as store:
        EventWriter(store).write_events([rejection(client=client)], "live")

    def output(form):
        query = "SELECT client, count() AS n FROM rejections GROUP BY 1;"
        return invoke("sql", "-", "--format", form, "--data", tmp_path, input=query).stdout

    assert json.loads(output("json")) == [{"client": client, "n": 1}]
    assert list(csv.reader(io.StringIO(output("csv")))) == [["client", "n"], [f"'{client}", "1"]]
    assert output("table").splitlines()[2] == r"=cmd|\x1b[2J\n  1"
    refusal = invoke("sql", "DROP TABLE rejections", "--data", tmp_path)
    assert (refusal.exit_code, refusal.stdout, refusal.stderr) == (1, "", f"Error: {ONLY_READING}\n")


def test_serve_with_no_settings_makes_tokens_and_shares_its_store(tmp_path):
    port = free_port()
    url, data = f"http://127.0.0.1:{port}", tmp_path / "throttlewatch-data"
    with Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "log", port=port, cwd=tmp_path) as server:
        greeting = wait_for(lambda: "INGEST_TOKEN" in server.output() and server.output(), "the greeting")
        tokens = {file.stem: file.read_text().strip() for file in data.glob("*.token")}
        assert "throttlewatch login\n" in greeting
        assert [role for role, token in tokens.items() if token in greeting] == []
        assert stat.S_IMODE((data / "ingest.token").stat().st_mode) == 0o600

        for path, method, role in ("/api/events", "POST", "viewer"), ("/metrics", "GET", "ingest"):
            assert httpx.request(method, url + path, trust_env=False).status_code == 401
            assert api(url, tokens[role]).request(method, path).status_code == 403
        api(url, tokens["ingest"]).post("/api/events", content=encode_lines([rejection()])).raise_for_status()
        count = ["sql", "SELECT count() n FROM rejections", "--format", "json"]
        assert run(*count, cwd=tmp_path).stdout == '[{"n":1}]\n'

        assert "Address already in use" in run("serve", "--port", port, status=1, cwd=tmp_path).stderr
        assert server.stop() == 0
    assert run(*count, cwd=tmp_path).stdout == '[{"n":1}]\n'
    assert "set THROTTLEWATCH_INGEST_TOKEN" in run("serve", "--only", "ingest", status=1, cwd=tmp_path).stderr
