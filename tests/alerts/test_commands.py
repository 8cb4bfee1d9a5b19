"""`throttlewatch alerts`, the examples and the manual."""

import json
import re
from contextlib import nullcontext

import pytest
from click.testing import CliRunner
from pydantic import BaseModel

from tests.support import commands
from tests.support.manual import ALERTS_PAGE, RECEIVERS_PAGE, RULES_PAGE, blocks
from tests.support.pipeline import run
from tests.support.services import ROOT
from throttlewatch.alerts import settings
from throttlewatch.alerts.rules import fields
from throttlewatch.alerts.rules.loading import KINDS, load_rules
from throttlewatch.alerts.testing import timeline_file
from throttlewatch.analytics.user_sql.guard import run_query
from throttlewatch.cli.alerts import alerts
from throttlewatch.cli.main import main
from throttlewatch.config.yaml_file import read_yaml
from throttlewatch.notify import settings as notify_settings
from throttlewatch.notify.receivers import check_receiver
from throttlewatch.server.settings import load_settings

EXAMPLES = ROOT / "examples" / "alerts"


def invoke(*arguments, status=0):
    return commands.command("alerts", *arguments, status=status)


@pytest.fixture
def command(watch, monkeypatch):
    """Runs a command on the test's store, which this process has open already."""
    monkeypatch.setattr("throttlewatch.server.settings.Settings.open_store", lambda _: nullcontext(watch.store))
    return invoke


def test_the_real_log_raises_one_rate_alert_and_six_client_alerts(access_log, tmp_path):
    (tmp_path / "limits.yaml").write_text("policies: {all: {algorithm: fixed_window, limit: 10/minute, key: ip}}")
    run("replay", access_log, "--policy", "limits.yaml", cwd=tmp_path)
    found = json.loads(run("alerts", "backtest", "--format", "json", cwd=tmp_path).stdout)
    assert [one["fired_at"] for one in found if one["rule"] == "sustained-429-rate"] == ["2025-01-29T12:10:00Z"]
    assert len({one["labels"]["client"] for one in found if one["rule"] == "client-throttles"}) == 6
    assert len(found) == 7


def test_backtest_takes_candidate_rules_and_sends_nothing(watch, hook, command, tmp_path):
    watch.refuse(50, every=1, client="a\x1b[31m")
    assert json.loads(command("backtest", "--format", "json").stdout) == []
    (tmp_path / "candidate.yaml").write_text("rules: {client-throttles: {above: 10}}")
    candidate = ["backtest", "--rules", tmp_path / "candidate.yaml"]
    assert json.loads(command(*candidate, "--format", "json", "--to", "2026-06-02").stdout) == [
        {
            "rule": "client-throttles",
            "labels": {"client": "a\x1b[31m"},
            "fired_at": "2026-06-01T12:00:10Z",
            "resolved_at": "2026-06-01T13:05:39Z",
        }
    ]
    assert r"client=a\x1b[31m" in command(*candidate).stdout
    assert hook.calls == watch.alert_api.firing() == []


def test_list_acknowledge_silence_and_expire(watch, command):
    watch.refuse(101, client="a=b")
    watch.run(1)
    [alert] = json.loads(command("list", "--format", "json").stdout)
    command("acknowledge", alert["id"], "--by", "on call")
    made = command("silence", "client=a=b", "--for", "2h", "--reason", "load test")
    assert "matches: 1" in made.stderr
    assert "acknowledged, silenced, soc: delivered" in command("list", "--from", "2026-06-01").stdout
    assert "load test" in command("silences").stdout
    command("expire", made.stdout.strip())
    record = json.loads(command("actions", "--format", "json").stdout)
    assert [action["action"] for action in record] == ["expire", "silence", "acknowledge"]
    assert "no live alert has the id" in command("acknowledge", "nonsense", status=1).stderr
    assert "LABEL=VALUE" in command("silence", "acme", "--for", "2h", "--reason", "why", status=2).stderr
    assert "more than 100 refusals in 1h" in command("rules").stdout


@pytest.mark.parametrize("arguments", [["list"], ["acknowledge", "1"]])
def test_a_mistyped_directory_is_named_and_not_created(tmp_path, arguments):
    result = CliRunner().invoke(main, ["alerts", *arguments, "--data", str(tmp_path / "typo")])
    assert f"there is no store in {tmp_path / 'typo'}" in result.stderr
    assert not (tmp_path / "typo").exists()


def test_an_alert_is_shown_and_silenced_by_its_id(watch, command):
    assert "No scheduler has evaluated" in command("list").stderr
    watch.refuse(101, client="<b>\x1b", ip="203.0.113.7")
    watch.run(1)
    assert "1 alert. The rules were last evaluated at 2026-06-01T12:01:05Z" in command("list").stderr
    [alert] = watch.alert_api.firing()
    shown = " ".join(command("show", alert.id).stdout.split())
    assert all(part in shown for part in (r"client=<b>\x1b", "top ip 203.0.113.7 (101)", "top policy login (101)"))
    assert json.loads(command("show", alert.id, "--format", "json").stdout)["value"] == 101
    assert "matches: 1" in command("silence", alert.id, "--for", "1h 30m", "--reason", "known").stderr
    assert watch.alert_api.silences()[0].matchers == {"rule": "client-throttles", "client": "<b>\x1b"}
    assert "no alert has the id" in command("show", "0" * 16, status=1).stderr


@pytest.mark.parametrize(
    ("text", "status", "message"),
    [
        ("tests: {quiet: {expect: []}}", 0, "a valid rule-test file"),
        ("rules: absent.yaml\ntests: {quiet: {expect: []}}", 1, "absent.yaml: No such file"),
        ("tests:\n  a: {expect: [{rule: nonsense}]}", 1, "f.yaml:2: tests.a.expect.0.rule: expected one of"),
        ("rules: {}\nrule: {}", 1, "f.yaml:2: rule: unknown key"),
        (blocks(RULES_PAGE, "yaml")[0], 0, "scanner: the query's value over 10m is above 50"),
        ("rules: {mine: {window: 5m, sql: SELECT clint AS value FROM rejections}}", 1, "f.yaml: rules.mine.sql: "),
        ("receivers: {chat: {apprise: 'slak://s3cret'}}", 1, "receivers.chat.apprise: Apprise does not accept"),
    ],
)
def test_check_finds_what_would_stop_a_start_or_a_test(tmp_path, text, status, message):
    (tmp_path / "f.yaml").write_text(text)
    result = CliRunner().invoke(main, ["check", str(tmp_path / "f.yaml")], catch_exceptions=False)
    assert (result.exit_code, message in result.output, "s3cret" in result.output) == (status, True, False)


def test_send_test_and_the_manuals_signature_check(hook, tmp_path):
    (config := tmp_path / "settings.yaml").write_text(f"receivers: {{soc: {{webhook: '{hook.url}', secret: shared}}}}")
    invoke("send-test", "soc", "--config", config)
    assert hook.heard() == [("firing", "throttlewatch-test")]
    exec(blocks(RECEIVERS_PAGE, "python")[0], names := {})
    header, body = hook.calls[0].headers["X-Throttlewatch-Signature"], hook.calls[0].body
    assert names["is_genuine"](b"shared", header, body)
    assert not names["is_genuine"](b"shared", header, body + b" ")
    hook.answers = [(403, {})]
    assert "soc did not take the test: answered 403" in invoke("send-test", "soc", "--config", config, status=1).stderr
    assert "the settings have: soc" in invoke("send-test", "chat", "--config", config, status=1).stderr


@pytest.mark.long
def test_the_example_timelines_pass():
    assert invoke("test", EXAMPLES / "rules-test.yaml").stdout.startswith("ok")


@pytest.mark.long
def test_the_timelines_pass_of_the_shipped_rules_that_no_other_test_raises(tmp_path):
    tests = read_yaml(EXAMPLES / "shipped-test.yaml").data["tests"]
    chosen = {
        name: one for name, one in tests.items() if name.startswith(("log-only", "account-attack", "at a carrier"))
    }
    (file := tmp_path / "test.yaml").write_text(json.dumps({"tests": chosen}))
    assert invoke("test", file).stdout.count("ok  ") == 4


@pytest.mark.long
def test_every_timeline_of_the_shipped_rules_passes():
    assert invoke("test", EXAMPLES / "shipped-test.yaml").stdout.startswith("ok")


def test_every_shipped_rule_has_a_timeline():
    expected = (EXAMPLES / "shipped-test.yaml").read_text()
    files = [
        ROOT / "tests/alerts/test_health.py",
        ROOT / "tests/alerts/test_failing_receivers.py",
        *ROOT.glob("tests/faults/test_*.py"),
    ]
    health_tests = "".join(file.read_text() for file in files)
    for rule in load_rules():
        assert f"rule: {rule.name}" in expected or f'"{rule.name}"' in health_tests


def test_a_failing_timeline_says_what_differs(tmp_path):
    (file := tmp_path / "test.yaml").write_text(blocks(RULES_PAGE, "yaml")[1].replace("fired_at: 5m", "fired_at: 4m"))
    assert invoke("test", file, status=1).stdout.splitlines() == [
        "FAIL  a dip does not split the alert",
        "        missing: sustained-429-rate fired_at=4m resolved_at=12m",
        "        unexpected: sustained-429-rate policy=login service=shop fired_at=5m resolved_at=12m",
    ]


@pytest.mark.parametrize(
    ("timeline", "message"),
    [
        ("{traffic: [{minutes: 26%}], expect: []}", "traffic.0.minutes.0: expected refused/requests"),
        ("{expect: [{rule: client-throtles}]}", "expect.0.rule: expected one of account-attack"),
        ("{refusals: [{count: 2000000}], expect: []}", "more than the limit of 1,000,000 events"),
        ("{refusals: [{fields: {status: busy}}], expect: []}", "status"),
        ("{refusals: [{count: 999999, every: 400d}], until: 1m}", "expect: this key is required"),
    ],
)
def test_a_bad_timeline_is_named(tmp_path, timeline, message):
    (file := tmp_path / "test.yaml").write_text(f"tests:\n  mine: {timeline}")
    assert re.search(f"test.yaml:2: tests.mine.*{message}", invoke("test", file, status=1).stderr)


def test_the_manuals_examples_work(watch, tmp_path):
    watch.start(blocks(RULES_PAGE, "yaml")[0])
    watch.refuse(51, ip="203.0.113.7", path="/{n}")
    watch.run(2)
    assert [row[0] for row in run_query(watch.store, blocks(ALERTS_PAGE, "sql")[0]).rows] == ["scanner"]
    for column in run_query(watch.store, "SELECT * FROM alerts").columns:
        assert f"`{column}`" in ALERTS_PAGE
    (config := tmp_path / "settings.yaml").write_text(blocks(RECEIVERS_PAGE, "yaml")[0])
    loaded = load_settings(config)
    for name, receiver in loaded.receivers.items():
        check_receiver(name, receiver)
    assert loaded.receivers_for({"rule": "account-attack", "severity": "critical"}) == ["pager", "soc", "siem"]


def test_the_manual_names_every_key_rule_and_command():
    def keys(module):
        models = [one for one in vars(module).values() if isinstance(one, type) and issubclass(one, BaseModel)]
        return {key for model in models if model.__module__ == module.__name__ for key in model.model_fields}

    names = {key for kind in KINDS.values() for key in kind.model_fields} - {"name"}
    names |= keys(fields) | keys(timeline_file) | {*fields.EVENT_FIELDS}
    names |= {rule.name for rule in load_rules()}
    assert {name for name in names if f"`{name}`" not in ALERTS_PAGE + RULES_PAGE} == set()
    assert {
        name for name in keys(settings) | keys(notify_settings) if f"`{name}`" not in RECEIVERS_PAGE + RULES_PAGE
    } == set()
    pages = ALERTS_PAGE + RULES_PAGE + RECEIVERS_PAGE
    assert {name for name in alerts.commands if f"throttlewatch alerts {name}" not in pages} == set()
