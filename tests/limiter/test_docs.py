"""The manual's examples. `test_servers.py` runs those that need a server."""

import json
import math
import re
import runpy
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from starlette.testclient import TestClient

from tests.support.limiter import admitted, call, echo, write_manual_files
from tests.support.manual import LIMITER_PAGES, blocks, page
from tests.support.services import ROOT
from throttlewatch.config.yaml_file import parse_yaml
from throttlewatch.events.delivery.sink import spool_root
from throttlewatch.limiter import Limiter, LimiterConfig, RateLimitMiddleware
from throttlewatch.limiter.coroutines import run_blocking
from throttlewatch.limiter.policies.schema import FIXED_AT_START, KEY_PARTS, PolicyConfig, json_schema, load_config
from throttlewatch.limiter.web.adapter import Adapter

PREFIXES = {"MatchConfig": "match.", "ExcludeConfig": "exclude.", "IdentityConfig": "identity."}


def section(title):
    return re.split(r"\n#+ ", LIMITER_PAGES.partition(f"# {title}\n")[2])[0]


def test_every_setting_has_a_row():
    for name, model in json_schema()["$defs"].items():
        text = section("A policy") if name == "PolicyConfig" else LIMITER_PAGES
        assert [key for key in model["properties"] if f"\n| `{PREFIXES.get(name, '')}{key}` |" not in text] == []
    assert [key for key in LimiterConfig.model_fields if f"\n| `{key}` |" not in section("The file")] == []
    assert [kind for kind in KEY_PARTS if f"`{kind}`" not in section("Keys")] == []
    assert [key for key in FIXED_AT_START if f"`{key}`" not in section("Profiles and reload")] == []


@pytest.mark.parametrize(
    ("title", "model", "required"),
    [("A policy", PolicyConfig, {"limit": "1/s"}), ("The file", LimiterConfig, {"policies": {}})],
)
def test_the_defaults_are_as_stated(title, model, required):
    rows = re.findall(r"^\| `(\w+)` \| `(.+?)` \|", section(title), re.MULTILINE)
    stated = parse_yaml("\n".join(f"{key}: {value}" for key, value in rows), "manual").data
    assert len(stated) > 5
    assert model(**required, **stated) == model(**required)


def test_the_policy_files_and_overrides_load():
    for block in blocks(LIMITER_PAGES, "yaml"):
        LimiterConfig.model_validate({"policies": {}, **parse_yaml(block, "manual").data})
    environ = dict(line.split("=") for line in blocks(LIMITER_PAGES, "sh")[0].splitlines())
    config = load_config(ROOT / "examples/login.yaml", environ)
    assert (str(config.policies["login"].limit), len(config.trusted_proxies)) == ("60/minute", 2)
    assert config.store.startswith("redis://")


@pytest.mark.parametrize("algorithm", json_schema()["$defs"]["PolicyConfig"]["properties"]["algorithm"]["enum"])
def test_the_worked_example(limited, clock, algorithm):
    heads, *rows = (
        line.strip("| ").split(" | ") for line in re.findall(r"^\| (?:Request at|\d+ s) .*", LIMITER_PAGES, re.M)
    )
    limit = 2 if algorithm == "concurrency" else "2/minute"
    limiter = limited({"p": {"algorithm": algorithm, "limit": limit}}, lease="1h")
    start, earlier, outcomes = clock(), {}, []
    for row in rows:
        clock.advance(start + int(row[0].split()[0]) - clock())
        for time, decision in earlier.items():
            if clock() - time >= 25:
                decision.release()
        earlier[clock()] = decision = limiter.hit("p", "k")
        outcomes.append("admitted" if decision else f"wait {math.ceil(decision.retry_after)} s")
    assert outcomes == [row[heads.index(f"`{algorithm}`")] for row in rows]


def test_the_responses(build, clock):
    policies = {"login": {"limit": "20/minute", "match": {"path": "/login", "methods": "POST"}}}
    app = RateLimitMiddleware(echo, build(policies, limits_endpoint="/limits"))
    for _ in range(20):
        call(app, "/login", "POST")
    clock.advance(48)
    refused, (head, body) = call(app, "/login", "POST"), blocks(LIMITER_PAGES, "http")[0].split("\n\n")
    assert refused.headers.items() >= {tuple(line.split(": ")) for line in head.splitlines()[1:]}
    assert refused.body.decode() == body.strip()
    assert json.loads(call(app, "/limits").body) == json.loads(blocks(LIMITER_PAGES, "json")[0])


def test_an_adapter_is_one_class(build, sink):
    names = {"Adapter": Adapter}
    exec(next(block for block in blocks(page("architecture.md"), "py") if "(Adapter)" in block), names)
    limiter = build({"p": {"limit": "1/hour", "key": "client"}}, sink, identity={"client_from": "query"})
    adapter = names["HandlerAdapter"](None, limiter, None, None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            verdict = run_blocking(adapter.admit(self, "GET", "/", self.client_address[0], self, self, None))
            self.send_response(verdict.response.status if verdict.response else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server, httpx.Client(trust_env=False, verify=False) as client:
        threading.Thread(target=lambda: [server.handle_request() for _ in range(3)], daemon=True).start()
        replies = [client.get(f"http://127.0.0.1:{server.server_port}/?client_id={name}") for name in "aba"]
    limiter.close()
    assert ([reply.status_code for reply in replies], sink.rejections[0].client) == ([200, 200, 429], "a")


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Runs one of the manual's files, in lockdown, in memory and with no events."""
    write_manual_files(tmp_path)
    monkeypatch.chdir(tmp_path)
    for key, value in {"STORE": "memory", "EVENTS": "", "PROFILE": "lockdown"}.items():
        monkeypatch.setenv(f"THROTTLEWATCH_LIMITS__{key}", value)
    return lambda name, **names: runpy.run_path(name, names)["app"]


def test_the_login_handler(load):
    with TestClient(load("main.py", password_is_right=lambda _, password: password == "right")) as client:
        passwords = ["right", *"abcde", "right"]
        replies = [client.post("/login", json={"name": "ann", "password": password}) for password in passwords]
    assert [reply.status_code for reply in replies] == [200, *[401] * 5, 429]


def test_flask_knows_the_session_s_user(load):
    app = load("shop.py")
    app.secret_key = "test"
    app.get("/")(lambda: "hello")
    with app.wsgi_app.limiter:
        for user in ("ann", "bob", None):
            client = app.test_client()
            with client.session_transaction() as session:
                session["user"] = user
            assert [client.get("/").status_code for _ in range(11)] == [200] * 10 + [429]


LOCKOUTS = {
    path.name: policy
    for path in [*ROOT.glob("examples/*.yaml"), ROOT / "throttlewatch/demo/limits.yaml"]
    for policy in parse_yaml(path.read_text(), path.name).data.get("policies", {}).values()
    if policy.get("count") == "failures"
} | {
    f"{path.name}-{number}": parse_yaml(text, path.name).data
    for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
    for number, text in enumerate(re.findall(r"^ +[\w-]+: (\{.*count: failures.*\})$", path.read_text(), re.MULTILINE))
}


@pytest.mark.parametrize("policy", LOCKOUTS.values(), ids=LOCKOUTS)
def test_every_lockout_holds_at_a_window_s_edge(build, clock, policy):
    limiter = build({"p": {**policy, "mode": "enforce"}})
    limit = limiter.config.policies["p"].limit
    limiter.hit("p", "ann")
    clock.advance(limit.period - 1)
    before = admitted(lambda: limiter.hit("p", "ann"), 20)
    clock.advance(2)
    assert (before, admitted(lambda: limiter.hit("p", "ann"), 20)) == (limit.amount - 1, 1)


ADMIN = """
import django
from django.conf import settings

apps = [f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes", "sessions", "messages")]
settings.configure(
    SECRET_KEY="test", ALLOWED_HOSTS=["*"], ROOT_URLCONF="__main__", INSTALLED_APPS=apps, STATIC_URL="/static/",
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}},
    MIGRATION_MODULES={app.rpartition(".")[2]: None for app in apps},
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
    TEMPLATES=[{"BACKEND": "django.template.backends.django.DjangoTemplates", "APP_DIRS": True}],
    MIDDLEWARE=[
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
        "throttlewatch.limiter.django.RateLimitMiddleware",
    ],
    THROTTLEWATCH_LIMITER="admin.yaml", THROTTLEWATCH_IDENTIFY="admin_limits.identify",
)
django.setup()
from django import test, urls
from django.contrib import admin, auth
from django.core.management import call_command

call_command("migrate", run_syncdb=True, verbosity=0)
urlpatterns = [urls.path("admin/", admin.site.urls)]
for name in ("ann", "bob"):
    auth.get_user_model().objects.create_superuser(name, password="right")
tries = [("ann", "right")] * 6 + [("ann", "wrong")] * 5 + [(" \\uff41nn", "wrong"), ("ann", "right"), ("bob", "right")]
client = test.Client()
print([client.post("/admin/login/", {"username": n, "password": p}).status_code for n, p in tries])
"""


def test_django_s_admin_login(tmp_path):
    write_manual_files(tmp_path)
    run = subprocess.run([sys.executable, "-c", ADMIN], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout == f"{[302] * 6 + [200] * 5 + [429, 429, 302]}\n", run.stderr


@pytest.mark.parametrize("word", ["off", "OFF"])
def test_the_settings_for_other_test_runners_send_and_keep_nothing(tmp_path, monkeypatch, word):
    (line,) = blocks(page("how-to/test-your-limits.md"), "sh")
    for pair in line.replace("=off", f"={word}").split()[1:]:
        monkeypatch.setenv(*pair.split("="))
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "limits.yaml").write_text("{events: events.jsonl, policies: {p: {limit: 1/month}}}")
    with Limiter.from_file(path) as limiter:
        assert admitted(lambda: limiter.hit("p", "k"), 2) == 1
        assert (limiter.config.events, limiter.config.overrides_url) == (None, None)
    assert (list(tmp_path.iterdir()), spool_root().exists()) == ([path], False)
