"""The how-tos, followed in order against one server that watches one application and limits another."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager

import flask
import httpx
import pytest
from fastapi.testclient import TestClient

from tests.support.manual import SLOWAPI_SHOP, blocks, page
from tests.support.pipeline import api, rows, run, webhook
from tests.support.services import THROTTLEWATCH, THROTTLEWATCH_IN_A_SHELL, Process, free_port, require, wait_for
from throttlewatch.server.settings import load_settings

ATTACKER, CUSTOMER = "203.0.113.7", "192.0.2.1"
# The names that the how-tos take for granted: a policy, a client id and a password check.
MORE_POLICIES = """\
  api: {match: {path: /api}, limit: 2/minute, key: client}
identity: {client_from: [query]}
"""
MORE_CODE = """
from fastapi import Response

password_is_right = lambda name, password: password == "right"
app.get("/api")(lambda: "data")
"""


def examples(name, language):
    return blocks(page(f"how-to/{name}.md"), language)


class Reader:
    """Types the examples into a shell in the server's directory."""

    def __init__(self, directory):
        self.directory, self.port = directory, free_port()

    def write(self, name, text):
        (self.directory / name).write_text(text.replace(":8429", f":{self.port}"))

    def type(self, script, an_id=""):
        script = re.sub(r"\bID\b", an_id, script).replace(":8429", f":{self.port}")
        shell = ["sh", "-ec", f'throttlewatch() {{ {THROTTLEWATCH_IN_A_SHELL} "$@"; }}\n{script}']
        environment = os.environ | {"no_proxy": "*"}
        done = subprocess.run(shell, cwd=self.directory, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{script}\n{done.stderr}"
        return done.stdout

    @contextmanager
    def application(self, name, policies, code):
        self.write(f"{name}.yaml", policies)
        self.write(f"{name}.py", code.replace("limits.yaml", f"{name}.yaml"))
        port, export = free_port(), examples("watch-your-limiter", "sh")[1]
        command = ["sh", "-c", f"{export} exec {shlex.quote(sys.executable)} -m uvicorn {name}:app --port {port}"]
        with (
            Process(command, self.directory / f"{name}.log", port=port, cwd=self.directory),
            httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
        ):
            yield client


def log_in(application, address, password="wrong"):
    form = {"name": "ann@example.org", "password": password}
    return application.post("/login", json=form, headers={"X-Forwarded-For": address}).status_code


@pytest.fixture
def reader(tmp_path):
    reader = Reader(tmp_path)
    with webhook() as (hook, reader.alerts):
        reader.write("throttlewatch.yaml", json.dumps({"receivers": {"soc": {"webhook": hook}}}))
        command = [*THROTTLEWATCH, "serve", "--port", reader.port]
        with Process(command, tmp_path / "serve.log", port=reader.port, cwd=tmp_path):
            token = (tmp_path / "throttlewatch-data/viewer.token").read_text().strip()
            with api(f"http://127.0.0.1:{reader.port}", token) as client:
                reader.refusals = lambda where: rows(client, f"SELECT count() FROM rejections WHERE {where}")[0][0]
                reader.newest_override = lambda: client.get("/api/overrides").json()[0]
                yield reader


@pytest.mark.long
@pytest.mark.timeout(600)
def test_from_the_first_refusal_to_a_backup(reader):
    require("curl")
    [watching], [limits, account] = examples("watch-your-limiter", "yaml"), examples("add-our-limiter", "yaml")
    limits = limits.replace("service: shop", "service: accounts") + account + MORE_POLICIES
    [handler] = [block for block in blocks(page("integration.md"), "python") if "password_is_right" in block]
    with (
        reader.application("shop", watching, SLOWAPI_SHOP + examples("watch-your-limiter", "python")[0]) as shop,
        reader.application("limits", limits, examples("add-our-limiter", "python")[0] + MORE_CODE + handler) as ours,
    ):
        watch_a_limiter(reader, shop)
        add_ours(reader, ours)
        answer_an_attack(reader, shop, ours)
        help_a_customer(reader, ours)
    fit_the_rules(reader)
    query(reader)
    go_to_production(reader)


def watch_a_limiter(reader, shop):
    assert [log_in(shop, CUSTOMER) for _ in range(13)] == [200] * 10 + [429] * 3
    wait_for(lambda: reader.refusals("policy = 'application'") == 3, "the refusals")
    assert reader.type(examples("watch-your-limiter", "sh")[2]).split()[-4:] == ["shop", "/login", CUSTOMER, "3"]


def add_ours(reader, ours):
    check, advise = examples("add-our-limiter", "sh")
    assert "login: 10/minute by ip, sliding_window, log_only" in reader.type(check)
    assert [log_in(ours, "192.0.2.2", "right") for _ in range(13)] == [200] * 13
    wait_for(lambda: reader.refusals("NOT enforced") == 3, "what would have been refused")
    assert "too little data" in reader.type(f"{advise.strip()} 2>&1").lower()
    reader.write("limits.yaml", (reader.directory / "limits.yaml").read_text().replace("log_only", "enforce"))
    wait_for(lambda: log_in(ours, "192.0.2.2", "right") == 429, "the edit")


def answer_an_attack(reader, shop, ours):
    assert [log_in(ours, ATTACKER) for _ in range(106)] == [401] * 5 + [429] * 101
    alert = wait_for(lambda: reader.alerts, "the page")[0]
    assert (alert["labels"]["alertname"], alert["labels"]["client"]) == ("client-throttles", ATTACKER)
    read, block, unlock, report = examples("answer-a-page", "sh")
    incident = alert["annotations"]["incident_id"]
    assert f"The incident {incident} is acknowledged" in reader.type(read, incident)
    assert "101 refusals, 5 failed logins, 0 successful logins" in reader.type(block, incident)
    wait_for(lambda: log_in(shop, ATTACKER) == log_in(ours, ATTACKER) == 403, "the block")
    assert log_in(ours, CUSTOMER, "right") == 429
    reader.type(unlock, incident)
    wait_for(lambda: reader.newest_override()["applied"] == 2, "the unlock")
    assert log_in(ours, CUSTOMER, "right") == 200
    reader.type(report, incident)
    story = (reader.directory / "incident.md").read_text()
    assert all(part in story for part in ("looking into it", "credential stuffing", "locked out by an attack"))


def help_a_customer(reader, ours):
    find, raise_limit, unlock, end_block = examples("help-a-customer", "sh")
    assert [ours.get("/api?client_id=acme").status_code for _ in range(3)] == [200, 200, 429]
    wait_for(lambda: reader.refusals("client = 'acme'"), "the refusal")
    assert reader.type(find).split()[-4:-1] == ["api", "/api", "1"]
    reader.type(raise_limit + unlock)
    wait_for(lambda: "q=5000" in ours.get("/api?client_id=acme").headers["ratelimit-policy"], "the raised limit")
    listed = json.loads(run("overrides", "list", "--format", "json", cwd=reader.directory).stdout)
    reader.type(end_block, *(each["id"] for each in listed if each["action"] == "block"))
    wait_for(lambda: log_in(ours, ATTACKER) != 403, "the end of the block")


def query(reader):
    top, script = examples("query", "sh")
    assert reader.type(top).splitlines()[2].split()[0] == ATTACKER
    assert json.loads(reader.type(script))["rows"][0][0] > 101


def fit_the_rules(reader):
    reader.write("rules.yaml", examples("get-paged", "yaml")[1])
    _, silence, backtest = examples("get-paged", "sh")
    reader.type(silence)
    assert "would have raised 0 alerts" in reader.type(f"{backtest.strip()} 2>&1")


def go_to_production(reader):
    _, token, backup = examples("go-to-production", "sh")
    assert reader.type(token).startswith("twt_")
    reader.type(backup)
    assert len(list(reader.directory.glob("backup-*.zip"))) == 1


def test_the_settings_of_the_how_tos_make_one_valid_file(tmp_path):
    receivers, _, watchdog = examples("get-paged", "yaml")
    [production] = examples("go-to-production", "yaml")
    reader = Reader(tmp_path)
    reader.write("throttlewatch.yaml", receivers + watchdog + production)
    assert "valid settings file" in reader.type(examples("go-to-production", "sh")[0])
    settings = load_settings(tmp_path / "throttlewatch.yaml")
    assert (list(settings.receivers), settings.public_url) == (["mail"], "https://throttlewatch.example")


def test_the_flask_example_records_a_refusal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [policies] = examples("watch-your-limiter", "yaml")
    (tmp_path / "limits.yaml").write_text(policies.replace("http://127.0.0.1:8429", "events.jsonl"))
    app = flask.Flask("shop")
    app.get("/")(lambda: ("slow down", 429))
    exec(examples("watch-your-limiter", "python")[1], {"app": app})
    with app.wsgi_app.limiter:
        assert app.test_client().get("/", buffered=True).status_code == 429
    events = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert [event["policy"] for event in events if event["type"] == "rejection"] == ["application"]


def test_the_example_that_names_customers_names_their_refusals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    [policies] = examples("watch-your-limiter", "yaml")
    (tmp_path / "limits.yaml").write_text(policies.replace("http://127.0.0.1:8429", "events.jsonl"))
    names = {"user_for": {"Bearer secret": "ann"}.get}
    exec(SLOWAPI_SHOP + examples("watch-your-limiter", "python")[2], names)
    with TestClient(names["app"], client=(CUSTOMER, 1)) as client:
        for headers in [{}] * 11 + [{"Authorization": "Bearer secret"}]:
            client.post("/login", headers=headers)
    events = map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines())
    assert [event["client"] for event in events if event["type"] == "rejection"] == [CUSTOMER, "ann"]
