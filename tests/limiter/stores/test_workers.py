"""With no `store`, the workers of a real server count together."""

import os
import signal
import sys

import httpx
import pytest

from tests.support.limiter import Collector
from tests.support.services import ROOT, Process, wait_for
from tests.support.workers import GUNICORN, UVICORN, UWSGI, Server, flood
from throttlewatch.events import Heartbeat
from throttlewatch.limiter.stores.host.directory import server_directory

POLICIES = {"p": {"limit": "10/hour"}, "slots": {"algorithm": "concurrency", "limit": 1}}
SERVERS = {
    "gunicorn": GUNICORN,
    "gunicorn-preload-threads": pytest.param(f"{GUNICORN} --preload --threads 4", marks=pytest.mark.long),
    "uvicorn": UVICORN,
    "uwsgi": pytest.param(f"{UWSGI} --master --threads 2", marks=pytest.mark.long),
    "uwsgi-lazy-apps": pytest.param(f"{UWSGI} --master --lazy-apps", marks=pytest.mark.long),
}


@pytest.mark.parametrize("command", SERVERS.values(), ids=SERVERS)
def test_the_limit_holds_across_workers_a_kill_and_a_hup_and_ends_with_the_server(tmp_path, command):
    with Server(command, tmp_path, workers=2, policies=POLICIES) as server:
        assert server.statuses("/hit/p/ann", workers=2)[200] == 10
        counters = server.counters_directory()

        (status, holder), refused = server.get("/hold/slots/k"), server.statuses("/hold/slots/k", workers=2)
        assert (status, set(refused)) == (200, {429})
        os.kill(holder, signal.SIGKILL)
        wait_for(lambda: server.answers("/hold/slots/k")[0] == 200, "the dead worker's slot")

        before = server.workers(2)
        os.kill(server.popen.pid, signal.SIGHUP)
        wait_for(lambda: server.answers("/pid")[1] not in {*before, None}, "a new worker")
        assert {server.answers("/hit/p/ann")[0] for _ in range(20)} - {None} == {429}
        assert "Traceback" not in server.output()
        assert "its own memory" not in server.output()
    wait_for(lambda: server_directory(os.getpid()) and not counters.exists(), "the next server to remove the counters")


@pytest.mark.parametrize("options", ["--master", pytest.param("", marks=pytest.mark.long)], ids=["master", "no-master"])
def test_each_uwsgi_worker_reports_as_a_source_of_its_own(tmp_path, options):
    events = tmp_path / "events.jsonl"
    settings = {"policies": POLICIES, "events": str(events), "snapshot_seconds": 1}
    with Server(f"{UWSGI} {options}", tmp_path, workers=2, **settings) as server:
        statuses, workers = server.statuses("/hit/p/ann", workers=2), server.workers(2)
        wait_for(lambda: events.exists() and Collector(events).counts().get(("p", "p"), [0])[0] == statuses.total())
        stored = Collector(events)
    assert (statuses[200], len(stored.rejections)) == (10, statuses[429])
    assert {(beat.pid, beat.store) for beat in stored.of(Heartbeat)} == {(pid, "host") for pid in workers}
    assert len({(event.source, event.seq) for event in stored.events}) == len(stored.events)


def test_two_servers_in_one_directory_share_nothing(tmp_path):
    with Server(GUNICORN, tmp_path, workers=1, policies=POLICIES) as one:
        assert one.statuses("/hit/p/ann", workers=1)[200] == 10
        with Server(f"{GUNICORN} --preload", tmp_path, workers=1, policies=POLICIES) as other:
            assert other.statuses("/hit/p/ann", workers=1)[200] == 10


IN_CHILDREN = """
import multiprocessing, sys, uvicorn
from tests.support.worker_app import asgi, limiter

def serve(port):
    uvicorn.Server(uvicorn.Config(asgi, port=port)).run()

limiter.hit("p", "ann")
for port in sys.argv[1:]:
    multiprocessing.get_context("fork").Process(target=serve, args=(int(port),)).start()
"""


def test_servers_that_a_test_run_starts_as_its_children_each_start_empty(tmp_path):
    servers = [Server(UVICORN, tmp_path, policies=POLICIES) for _ in range(2)]
    command = [sys.executable, "-c", IN_CHILDREN, *(server.port for server in servers)]
    with Process(command, tmp_path / "log", env={"PYTHONPATH": str(ROOT)}, cwd=tmp_path):
        for server in servers:
            wait_for(lambda server=server: server.answers("/pid")[0])
            assert server.statuses("/hit/p/ann", workers=1)[200] == 10


@pytest.mark.long
def test_wrk_is_admitted_exactly_the_limit_while_workers_are_killed_and_recycled(tmp_path):
    run = flood(tmp_path, 1200, kills=4, at_any_moment=False, options="--preload")
    assert (run.admitted, run.spent_twice) == (1200, 0)
    assert run.workers > 8
    assert run.recycled > 3


FORK_FOR_EACH_REQUEST = """
import sys, flask
from throttlewatch.limiter import Limiter, WSGIRateLimitMiddleware
app = flask.Flask("shop")
app.get("/")(lambda: "1")
app.wsgi_app = WSGIRateLimitMiddleware(app.wsgi_app, Limiter.from_file("limits.yaml"))
app.run(port=int(sys.argv[1]), processes=4, threaded=False)
"""


def test_flask_s_own_server_with_several_processes(tmp_path):
    (tmp_path / "shop.py").write_text(FORK_FOR_EACH_REQUEST)
    events = tmp_path / "events.jsonl"
    with Server("shop.py {port}", tmp_path, policies={"p": {"limit": "3/hour"}}, events=str(events)) as server:
        url = f"http://127.0.0.1:{server.port}/"
        assert [httpx.get(url, trust_env=False, verify=False).status_code for _ in range(5)] == [200] * 3 + [429] * 2
        wait_for(lambda: Collector(events).counts().get(("*", "/")) == (5, 2, 0), "each child's events")
    assert len(Collector(events).rejections) == 2
