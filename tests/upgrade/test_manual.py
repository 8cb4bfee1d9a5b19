"""The examples of each release's manual work as they were written. Only ports and placeholders are filled in."""

import asyncio
import gzip
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from starlette.testclient import TestClient

from tests.support.commands import command
from tests.support.manual import SLOWAPI_SHOP
from tests.support.services import require
from tests.upgrade.release import FIRST, SECOND, read, serve, token
from throttlewatch.limiter import Limiter, Request

DJANGO_PROJECT = """
from pathlib import Path
BASE_DIR, SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = Path.cwd(), "test", ["*"], "urls"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
"""
DJANGO_URLS = """
from django import http, urls
urlpatterns = [urls.path("", lambda request: http.HttpResponse(request.limiter.hit("account", "ann").remaining))]
"""
DJANGO_VISITS = """
import django, django.test
django.setup()
client = django.test.Client()
replies = [client.get("/") for _ in range(11)]
print(replies[0].content.decode(), *(reply.status_code for reply in replies))
"""


@pytest.fixture
def integration_page(release, monkeypatch):
    """Saves each of the page's files under the name in its first line, to be run in lockdown and with no servers."""
    for example in release.examples("integration", "python", "yaml"):
        if name := re.match(r"# (\w+\.\w+)", example):
            with Path(name[1]).open("a") as file:
                file.write(example)
    for key, value in {"STORE": "memory", "EVENTS": "", "PROFILE": "lockdown"}.items():
        monkeypatch.setenv(f"THROTTLEWATCH_LIMITS__{key}", value)


def test_every_yaml_example_is_valid(release):
    for number, example in enumerate(release.examples("*", "yaml")):
        if example.startswith("trusted_proxies"):
            example += "policies: {all: {limit: 1/second}}\n"
        Path(f"{number}.yaml").write_text("policies:\n  " * example.lstrip().startswith("account:") + example.lstrip())
        command("check", f"{number}.yaml")
    command("check", *release.frozen.glob("examples/*.yaml"))


@pytest.mark.long
def test_the_example_of_rule_tests_passes():
    assert len({(each.frozen / "examples/alerts/rules-test.yaml").read_text() for each in (FIRST, SECOND)}) == 1
    command("alerts", "test", SECOND.frozen / "examples/alerts/rules-test.yaml")


def test_the_environment_overrides(release, monkeypatch):
    for line in release.examples("policies", "sh")[0].splitlines():
        monkeypatch.setenv(*line.split("="))
    assert "login: 60/minute" in command("check", release.frozen / "examples/login.yaml").stdout


def test_the_first_readme_s_application(monkeypatch):
    monkeypatch.setenv("THROTTLEWATCH_LIMITS__EVENTS", "")
    Path("limits.yaml").write_text(*FIRST.examples("README", "yaml"))
    Path("shop.py").write_text(*FIRST.examples("README", "python"))
    with TestClient(runpy.run_path("shop.py")["app"]) as client:
        replies = [client.post("/login") for _ in range(11)]
    assert [reply.status_code for reply in replies] == [404] * 10 + [429]
    assert replies[-1].json()["violated-policies"] == ["login"]
    assert {"retry-after", "ratelimit", "ratelimit-policy", "x-ratelimit-reset"} <= replies[-1].headers.keys()


@pytest.mark.parametrize(("page", "number"), [("README", 0), ("watch-your-limiter", 2)])
def test_watching_another_limiter(page, number, monkeypatch):
    monkeypatch.setenv("THROTTLEWATCH_LIMITS__EVENTS", "events.jsonl")
    Path("limits.yaml").write_text(*SECOND.examples(page, "yaml"))
    names = {"user_for": lambda _: "ann"}
    exec(SLOWAPI_SHOP + SECOND.examples(page, "python")[number], names)
    with TestClient(names["app"], client=("192.0.2.1", 1)) as client:
        assert [client.post("/login").status_code for _ in range(11)] == [200] * 10 + [429]
    events = map(json.loads, Path("events.jsonl").read_text().splitlines())
    assert [event["client"] for event in events if event["type"] == "rejection"] == ["ann" if number else "192.0.2.1"]


@pytest.mark.usefixtures("integration_page")
def test_fastapi_with_a_dependency_and_a_login_handler():
    names = {"password_is_right": lambda _, password: password == "right"}
    with TestClient(runpy.run_path("main.py", names)["app"]) as client:
        assert [client.get("/export").status_code for _ in range(2)] == [200, 200]
        passwords = ["right", *"abcde", "right"]
        replies = [client.post("/login", json={"name": "ann", "password": password}) for password in passwords]
    assert [reply.status_code for reply in replies] == [200, *[401] * 5, 429]


@pytest.mark.usefixtures("integration_page")
def test_flask():
    app = runpy.run_path("shop.py")["app"]
    app.secret_key = "test"
    app.get("/")(lambda: "hello")
    with app.wsgi_app.limiter:
        for user in ("ann", "bob"):
            client = app.test_client()
            with client.session_transaction() as session:
                session["user"] = user
            assert [client.get("/").status_code for _ in range(11)] == [200] * 10 + [429]


@pytest.mark.usefixtures("integration_page")
def test_django(monkeypatch):
    Path("settings.py").write_text(DJANGO_PROJECT + Path("settings.py").read_text())
    Path("urls.py").write_text(DJANGO_URLS)
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
    done = subprocess.run([sys.executable, "-c", DJANGO_VISITS], capture_output=True, text=True)
    assert done.stdout.split() == ["4", *["200"] * 10, "429"], done.stderr


@pytest.mark.usefixtures("integration_page")
def test_the_limiter_s_calls():
    limiter = Limiter.from_file("limits.yaml", clock=lambda: 1_800_000_000.0)
    assert limiter.hit("account", "ann", cost=4).remaining == 1
    assert asyncio.run(limiter.ahit("account", "ann")).allowed
    refused = limiter.hit("account", "ann")
    assert (bool(refused), refused.policy, refused.status, refused.retry_after) == (False, "account", 429, 900)
    body, status, headers = refused.response()
    assert (b"account" in body, status, dict(headers)["retry-after"]) == (True, 429, "900")

    with limiter.hit("export", "ann"):
        assert not limiter.hit("export", "ann")
    limiter.hit("export", "ann").release()
    assert limiter.hit("export", "ann")

    request = Request(method="GET", path="/", ip="203.0.113.7", user="ann")
    assert (limiter.check(request).remaining, asyncio.run(limiter.acheck(request)).remaining) == (9, 8)
    limiter.close()


def test_a_test_alert_passes_the_signature_check(release):
    Path("check.py").write_text(*release.examples("receivers", "python"))
    is_genuine, verdicts = runpy.run_path("check.py")["is_genuine"], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, header = (
                self.rfile.read(int(self.headers["Content-Length"])),
                self.headers["X-Throttlewatch-Signature"],
            )
            verdicts.extend(is_genuine(secret, header, body) for secret in (b"right", b"wrong"))
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        receiver = f"{{webhook: 'http://127.0.0.1:{server.server_port}', secret: right}}"
        Path("throttlewatch.yaml").write_text(f"receivers: {{mail: {receiver}}}")
        command(*FIRST.examples("alerts", "sh")[0].split()[1:])
    assert verdicts == [True, False]


def shell_lines(release):
    text = "".join(release.examples("*", "sh", "console")).replace("\\\n", "")
    return [line.removeprefix("$ ") for line in text.splitlines()]


def write_access_log(name, day):
    lines = (
        f'192.0.2.{n % 20} - - [{day:02}/Jul/2025:10:{n // 4:02}:00 +0000] "GET /{day} HTTP/1.1" 200 5 "-" "-"\n'
        for n in range(200)
    )
    text = "".join(lines).encode()
    Path(name).write_bytes(gzip.compress(text) if name.endswith(".gz") else text)


def test_every_command_keeps_its_options(release):
    lines = [line.partition(" > ")[0] for line in shell_lines(release) if line.startswith("throttlewatch ")]
    assert len(lines) > 10
    for line in lines:
        command(*shlex.split(line, comments=True)[1:], "--help")


@pytest.mark.long
def test_the_commands_queries_and_api_calls(release):
    require("curl")
    release.unpack()
    Path("events.jsonl").write_text(*release.examples("events-and-sql", "json"))
    rules = FIRST.examples("alerts", "yaml")[1] if release is FIRST else SECOND.examples("rules", "yaml")[0]
    Path("candidate.yaml").write_text(rules)
    Path("rules.yaml").write_text(SECOND.examples("get-paged", "yaml")[1])
    Path("throttlewatch.yaml").write_text("retention_days: 7300")
    Path("limits.yaml").write_text(*FIRST.examples("README", "yaml"))
    for name in ("strict.yaml", "stricter.yaml"):
        Path(name).write_text("policies: {all: {limit: 1/hour, key: ip}}")
    write_access_log("access.log", 1)
    write_access_log("access.log.2.gz", 2)
    Path("app.json").write_text('{"at": 1751364000, "peer": {"ip": "192.0.2.1"}, "http": {"url": "/", "code": 200}}\n')
    alert = next(alert["id"] for alert in release.expected["alerts"] if alert["labels"] == {"client": "unsent"})
    tokens = {f"THROTTLEWATCH_{role.upper()}_TOKEN": token(role) for role in ("ingest", "viewer")}

    with serve() as url:
        calls = "\n".join(line for line in shell_lines(release) if line.startswith(("AUTH=", "curl ")))
        calls = re.sub(r"(http://127.0.0.1|localhost):8429", url, calls).replace("/ID/", f"/{alert}/")
        script = f'curl() {{ command curl --silent --show-error --fail-with-body --noproxy "*" "$@"; }}\n{calls}'
        environment = os.environ | tokens | {"TOKEN": token("viewer")}
        done = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, env=environment)
        assert done.returncode == 0, done.stdout + done.stderr
        assert read("alerts", "show", alert)["acknowledged_by"] == "soc"
        assert {"client": "acme"} in [silence["matchers"] for silence in read("alerts", "silences")]
        assert read("sql", "SELECT key FROM rejections WHERE source = '7f3a9c'") == [{"key": "acme|203.0.113.7"}]

        queries = [query for query in release.examples("*", "sql") if not query.startswith("CREATE ")]
        assert [{"policy": "api", "client": "trial", "n": 1}] in [read("sql", f"\n{query}") for query in queries]

        for line in dict.fromkeys(shell_lines(release)):
            if line.startswith("throttlewatch "):
                line, _, output = line.partition(" > ")
                an_id = read("overrides", "list")[0]["id"] if "overrides end" in line else alert
                arguments = shlex.split(re.sub(r"\bID\b", an_id, line), comments=True)[1:]
                if {"serve", "--follow", "send-test", "move-state"} & {*arguments}:
                    arguments.append("--help")  # These would not end, or need a receiver or PostgreSQL.
                result = command(*arguments)
                if output:
                    Path(output).write_text(result.stdout)
        assert read("sql", "SELECT count() AS n FROM rejections WHERE ip = '203.0.113.7'") == [{"n": 0}]
    assert read("sql", "SELECT sum(requests) AS n FROM traffic", "--data", "trial") == [{"n": 200}]
