"""The manual's examples. `test_servers.py` runs those that need a server."""

import json
import math
import re
import runpy
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from starlette.testclient import TestClient

from tests.support.limiter import call, echo, write_manual_files
from tests.support.manual import LIMITER_PAGES, blocks, page
from tests.support.services import ROOT
from throttlewatch.config.yaml_file import parse_yaml
from throttlewatch.limiter import LimiterConfig, RateLimitMiddleware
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
