"""The manual's applications under real uvicorn and gunicorn."""

import os
import signal
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.limiter import ANN, BOB, Collector, write_manual_files
from tests.support.services import Process, free_port, wait_for
from throttlewatch.events import Heartbeat

DJANGO_SETTINGS = """
from pathlib import Path
BASE_DIR, SECRET_KEY, ALLOWED_HOSTS, ROOT_URLCONF = Path(__file__).parent, "test", ["*"], "urls"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes"]
SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
"""
DJANGO_URLS = """
import os
from django import http, urls
urlpatterns = [urls.path("pid", lambda request: http.HttpResponse(os.getpid()))]
"""
ROUTES = """
import os
app.get("/pid")(lambda: str(os.getpid()))
"""
WEBSOCKET = """
from fastapi import WebSocket
@app.websocket("/live")
async def live(socket: WebSocket):
    await socket.accept()
    await socket.send_text("hello")
"""
UVICORN = "uvicorn --port {port}"
UVICORN_IS_READY = "Application startup complete"
GUNICORN = "gunicorn --bind 127.0.0.1:{port} --preload"
DJANGO_WSGI = "django.core.wsgi:get_wsgi_application()"


@pytest.fixture
def serve(tmp_path):
    """Runs a server on the manual's files. Its `get` uses a new connection each time, so any worker may answer."""
    (tmp_path / "settings.py").write_text(DJANGO_SETTINGS)
    (tmp_path / "urls.py").write_text(DJANGO_URLS)
    write_manual_files(tmp_path)
    for name, more in {"main.py": ROUTES + WEBSOCKET, "shop.py": ROUTES}.items():
        append(tmp_path / name, more)

    @contextmanager
    def run(command, **overrides):
        port = free_port()
        overrides = {"STORE": "memory", "EVENTS": str(tmp_path / "events.jsonl"), "STORE_TIMEOUT": "30", **overrides}
        env = {f"THROTTLEWATCH_LIMITS__{key}": value for key, value in overrides.items()}
        env |= {"DJANGO_SETTINGS_MODULE": "settings", "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        command = [sys.executable, "-m", "tests.support.preloaded", *command.format(port=port).split()]
        options = {"headers": {"connection": "close"}, "timeout": 60, "trust_env": False}
        with (
            Process(command, tmp_path / "server.log", port=port, env=env, cwd=tmp_path) as server,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client,
        ):
            server.get = lambda headers=None: client.get("/pid", headers=headers)
            yield server
            server.stop(60)
            assert "Traceback" not in server.output()

    return run


def append(path, text):
    path.write_text(path.read_text() + text)


def logged(server, text, times):
    wait_for(lambda: server.output().count(text) >= times, f"{times} of {text!r} in {server.log}")


@pytest.mark.parametrize(
    ("command", "ready"),
    [
        pytest.param(f"{UVICORN} main:app", UVICORN_IS_READY, marks=pytest.mark.long),
        pytest.param(
            f"{UVICORN} --factory django.core.asgi:get_asgi_application", UVICORN_IS_READY, marks=pytest.mark.long
        ),
        (f"{GUNICORN} {DJANGO_WSGI}", "Booting worker"),
        pytest.param(f"{GUNICORN} shop:app", "Booting worker", marks=pytest.mark.long),
    ],
    ids=["fastapi", "django-asgi", "django", "flask"],
)
def test_four_workers_go_from_log_only_to_lockdown_with_exact_counts(serve, tmp_path, redis_url, command, ready):
    policies, limit = tmp_path / "limits.yaml", "POLICIES__EVERYONE__LIMIT"
    policies.write_text(policies.read_text().replace("/minute", "/hour"))
    with (
        serve(f"{command} --workers 4", STORE=redis_url, SERVICE=tmp_path.name, **{limit: "30/hour"}) as server,
        ThreadPoolExecutor(8) as pool,
    ):

        def burst(ip):
            return list(pool.map(server.get, [{"x-forwarded-for": ip}] * 50))

        def edit(text, number):
            policies.write_text(text)
            logged(server, "reloaded", 4 * number)

        logged(server, ready, 4)
        edit(policies.read_text().replace("trusted_proxies: []", "trusted_proxies: [127.0.0.1]"), 1)
        replies = burst("192.0.2.1")
        assert {reply.status_code for reply in replies} == {200}
        edit(policies.read_text().replace("mode: log_only", "mode: enforce"), 2)
        replies += burst(ANN)
        edit(policies.read_text() + "profile: lockdown\n", 3)
        replies += burst(BOB)
        assert Counter(reply.status_code for reply in replies) == {200: 50 + 30 + 10, 429: 20 + 40}
        assert "its own memory" not in server.output()

    stored = Collector(tmp_path / "events.jsonl")
    assert stored.counts()["*", "/pid"] == (150, 60, 20)
    assert Counter((event.ip, event.enforced) for event in stored.rejections) == {
        ("192.0.2.1", False): 20, (ANN, True): 20, (BOB, True): 40,
    }  # fmt: skip
    assert len({(event.source, event.seq) for event in stored.events}) == len(stored.events)
    last = {beat.source: beat for beat in stored.of(Heartbeat)}.values()
    assert all(beat.final for beat in last)
    assert {beat.pid for beat in last} >= {int(reply.text.strip('"')) for reply in replies if reply.is_success}
    assert server.popen.pid not in {beat.pid for beat in last}


@pytest.mark.parametrize("application", ["main:app", "--factory django.core.asgi:get_asgi_application"])
def test_an_asgi_application_limits_and_sends_its_last_events(serve, tmp_path, application):
    with serve(f"{UVICORN} {application}", PROFILE="lockdown", SNAPSHOT_SECONDS="60") as server:
        assert [server.get().status_code for _ in range(12)] == [200] * 10 + [429] * 2
    assert Collector(tmp_path / "events.jsonl").counts()["*", "/pid"] == (12, 2, 0)


WITHOUT_MIDDLEWARE = """
from fastapi import FastAPI
from throttlewatch.limiter import Limiter
app, limiter = FastAPI(), Limiter.from_file("limits.yaml")
app.get("/pid")(lambda: limiter.hit("everyone", "ann").allowed)
"""


@pytest.mark.parametrize("options", ["", pytest.param("--workers 2", marks=pytest.mark.long)])
def test_uvicorn_s_shutdown_loses_nothing_without_the_middleware(serve, tmp_path, options):
    (tmp_path / "bare.py").write_text(WITHOUT_MIDDLEWARE)
    with serve(f"{UVICORN} bare:app {options}", SNAPSHOT_SECONDS="60") as server:
        assert [server.get().json() for _ in range(5)] == [True] * 5
    assert Collector(tmp_path / "events.jsonl").counts()["everyone", "everyone"] == (5, 0, 0)


def test_a_replaced_worker_starts_on_the_edited_file(serve, tmp_path):
    with serve(f"{GUNICORN} shop:app --workers 1") as server:
        worker = int(server.get().text)
        append(tmp_path / "limits.yaml", "profile: lockdown\n")
        os.kill(worker, signal.SIGTERM)
        wait_for(lambda: not Path(f"/proc/{worker}").exists())
        assert server.get().headers["x-ratelimit-limit"] == "10"


def test_workers_on_the_memory_store_report_the_multiplied_limit(serve):
    with serve(f"{GUNICORN} shop:app --workers 2") as server:
        wait_for(lambda: server.get() and server.output().count("its own memory") == 2)
        logged(server, "N workers admit N times each limit. Leave `store` out", 2)


@pytest.mark.parametrize(
    ("option", "trusted", "client"),
    [
        ("", "", "10.0.0.2"),
        ("", "127.0.0.1,10.0.0.0/8", ANN),
        ("", "2", ANN),
        ("--forwarded-allow-ips=*", "127.0.0.1,10.0.0.0/8", ANN),
        ("--no-proxy-headers", "", "127.0.0.1"),
    ],
)
def test_uvicorn_s_proxy_setting_combines_with_ours(serve, tmp_path, option, trusted, client):
    with serve(f"{UVICORN} main:app {option}", PROFILE="lockdown", TRUSTED_PROXIES=trusted) as server:
        chains = [f"192.0.2.{number}, {ANN}:{5000 + number}, 10.0.0.2" for number in range(12)]
        assert [server.get({"x-forwarded-for": chain}).status_code for chain in chains] == [200] * 10 + [429] * 2
    named = client if trusted else ""  # With none listed, the budget is a proxy's, which no event blames.
    assert [(event.key, event.ip) for event in Collector(tmp_path / "events.jsonl").rejections] == [(client, named)] * 2


@pytest.mark.parametrize(("proxy", "believed"), [("127.0.0.1", True), ("10.0.0.0/8", False)])
def test_identity_headers_need_the_socket_s_peer_to_be_the_proxy(serve, proxy, believed):
    with serve(
        f"{UVICORN} main:app", PROFILE="lockdown", TRUSTED_PROXIES=proxy, IDENTITY__USER_HEADER="X-User"
    ) as server:
        replies = [server.get({"x-forwarded-for": "10.0.0.2", "x-user": user}) for user in ("ann", "bob")]
        assert [reply.headers["x-ratelimit-remaining"] for reply in replies] == ["9", "9" if believed else "8"]


def test_a_refused_websocket_gets_the_status_and_the_wait(serve):
    with serve(f"{UVICORN} main:app", MODE="enforce", POLICIES__EVERYONE__LIMIT="1/hour") as server:
        url = f"ws://127.0.0.1:{server.port}/live"
        with connect(url, proxy=None, open_timeout=60) as socket:
            assert socket.recv() == "hello"
        with pytest.raises(InvalidStatus) as refusal:
            connect(url, proxy=None, open_timeout=60)
        assert (refusal.value.response.status_code, "retry-after" in refusal.value.response.headers) == (429, True)
