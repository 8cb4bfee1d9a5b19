"""`throttlewatch gate`: what it refuses to start with, its workers, and the how-to from end to end."""

import os
import signal
from contextlib import ExitStack

import psutil
import pytest
from click.testing import CliRunner

from tests.support import gated
from tests.support.limiter import Collector
from tests.support.manual import blocks, page
from tests.support.pipeline import TOKENS, api, rows
from tests.support.services import ROOT, THROTTLEWATCH, Process, free_port, listening, redis_server, require, wait_for
from throttlewatch.cli.main import main
from throttlewatch.events import Attempt, Heartbeat
from throttlewatch.gate import PROXIES
from throttlewatch.gate.policy_file import load_for_calls, load_for_proxies

ONE = "policies: {one: {limit: 1/hour%s}}\n"


@pytest.mark.parametrize(
    ("file", "options", "cause"),
    [
        (
            "policies:\n  one: {algorithm: concurrency, limit: 1}",
            "",
            "limits.yaml:2: policies.one.algorithm: a proxy never",
        ),
        (ONE % ", count: failures", "", "never reports the response, so no success would be refunded"),
        (ONE % ", unit: tokens", "", "no cost would be settled; set `manual: true`"),
        (ONE % ", max_body: 10", "", "does not send the body"),
        (ONE % ", key: client" + "identity: {client_from: form}", "", "cannot read a form"),
        (ONE % ", count: failures, mode: off" + "profiles: {a: {policies: {one: {mode: enforce}}}}", "", "one.count"),
        (ONE % "" + "limits_endpoint: /limits", "--print traefik", "cannot send it to the caller"),
        (ONE % "" + "store: memory", "--workers 2", "each worker would count by itself"),
        (ONE % "", "--host 0.0.0.0 --print nginx", "THROTTLEWATCH_GATE_TOKEN is needed on 0.0.0.0"),
    ],
)
def test_what_cannot_work_is_refused_at_start(tmp_path, file, options, cause):
    (tmp_path / "limits.yaml").write_text(file)
    result = CliRunner().invoke(main, ["gate", str(tmp_path / "limits.yaml"), *options.split()])
    assert (result.exit_code, cause in result.output) == (1, True), result.output


@pytest.mark.parametrize("load", [load_for_calls, load_for_proxies])
@pytest.mark.parametrize(("setting", "ignores_case"), [("", True), ("ignore_path_case: false", False)])
def test_the_gate_ignores_a_path_s_case_unless_the_file_says_otherwise(tmp_path, load, setting, ignores_case):
    (tmp_path / "limits.yaml").write_text(ONE % "" + setting)
    assert load(tmp_path / "limits.yaml").ignore_path_case == ignores_case


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_an_example_is_printed_or_refused_for_what_a_proxy_lacks(example):
    result = CliRunner().invoke(main, ["gate", str(example), "--print", "nginx"])
    assert "a proxy" in result.output if result.exit_code else "<" not in result.output


@pytest.mark.parametrize("store", ["host", pytest.param("redis", marks=pytest.mark.long)])
def test_any_worker_finishes_a_decision_once_and_a_killed_one_is_replaced(tmp_path, store):
    [policies] = blocks(page("gate.md"), "yaml")
    with ExitStack() as stack:
        store = stack.enter_context(redis_server(tmp_path)).url if store == "redis" else store
        (tmp_path / "limits.yaml").write_text(f"{policies}events: events.jsonl\nstore: {store}\nstore_timeout: 30")
        gate = stack.enter_context(gated.gate(tmp_path, "--workers", 2, "--api-only"))
        parent, events = psutil.Process(gate.popen.pid), tmp_path / "events.jsonl"
        wait_for(
            lambda: events.exists() and len({beat.pid for beat in Collector(events).of(Heartbeat)}) == 2, "heartbeats"
        )
        workers, clients = parent.children(), []
        for other in workers:  # A connection stays with the worker that accepts it.
            other.suspend()
            wait_for(lambda: other.status() == "stopped")  # noqa: B023
            clients.append(stack.enter_context(api(f"http://127.0.0.1:{gate.port}")))
            clients[-1].get("/healthz")
            other.resume()

        def call(worker, name, **body):
            return clients[worker].post(f"/v1/{name}", json=body).raise_for_status().json()

        for policy, cost, step, left in [
            ("tokens", 500, {"cost": 700}, 9300),
            ("account", 1, {}, 5),
            ("export", 1, {}, 1),
        ]:
            name = {"tokens": "settle", "account": "refund", "export": "release"}[policy]
            handle = call(0, "hit", policy=policy, key="ann", cost=cost)["handle"]
            assert [call(worker, name, handle=handle, **step)["done"] for worker in (1, 0)] == [True, False]
            assert call(0, "peek", policy=policy, key="ann")["remaining"] == left
        wait_for(lambda: Collector(events).of(Attempt), "the attempt")
        for worker in workers:
            worker.kill()
        with api(f"http://127.0.0.1:{gate.port}") as client:
            assert client.post("/v1/peek", json={"policy": "tokens", "key": "ann"}).json()["remaining"] == 9300
        os.kill(parent.pid, signal.SIGKILL)
        wait_for(lambda: not listening(gate.port), "the orphans to stop")
    assert [attempt.refunded for attempt in Collector(events).of(Attempt)] == [True]
    assert all(event.source.startswith("gate:") for event in Collector(events).events), "or a proxy's log doubles them"
    assert "Traceback" not in gate.output()


@pytest.mark.long
def test_the_how_to_behind_each_proxy(tmp_path):
    port, node_port, callers = free_port(), free_port(), {name: f"127.0.2.{n}" for n, name in enumerate(PROXIES, 1)}
    (tmp_path / "limits.yaml").write_text(
        blocks(gated.HOW_TO, "yaml")[0].replace("8429", str(port)) + "snapshot_seconds: 1"
    )
    with ExitStack() as stack:
        stack.enter_context(
            Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "log", port=port, env=TOKENS, cwd=tmp_path)
        )
        gate = stack.enter_context(gated.gate(tmp_path, env=TOKENS))
        (tmp_path / "shop.mjs").write_text(
            blocks(gated.HOW_TO, "js")[0]
            .replace("3000", str(node_port))
            .replace("8431", str(gate.port))
            .replace("1000", "60000")
        )
        stack.enter_context(Process([require("node"), "shop.mjs"], tmp_path / "node.log", port=node_port, cwd=tmp_path))
        admin = stack.enter_context(api(f"http://127.0.0.1:{port}", TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]))
        ports = {name: stack.enter_context(gated.proxy(name, gate, node_port)) for name in PROXIES}

        def log_in(name, account, password="wrong", caller=None):
            body = f'{{"name": "{account}", "password": "{password}"}}'.encode()
            return gated.send(
                ports[name],
                "/login",
                "X-Forwarded-For: 192.0.2.1",
                method="POST",
                caller=caller or callers[name],
                body=body,
            ).status

        for name in PROXIES:
            assert [log_in(name, f"{name}{n}") for n in range(120)] == [401] * 100 + [429] * 20
        counted = "SELECT sum(requests), sum(rejected) FROM snapshots WHERE policy = '*' AND endpoint = '/login'"
        wait_for(lambda: rows(admin, counted) == [[480, 80]], "exact counts")
        for table, count in (("rejections", 20), ("attempts", 100)):
            assert dict(rows(admin, f"SELECT ip, count() FROM {table} GROUP BY ip")) == dict.fromkeys(
                callers.values(), count
            )
        wait_for(lambda: "attack" in [each["cause"] for each in admin.get("/api/incidents").json()], "an incident", 120)
        for name, caller in callers.items():
            admin.post(
                "/api/overrides", json={"action": "block", "ip": caller, "duration": "1h", "reason": "a test"}
            ).raise_for_status()
            wait_for(lambda: log_in(name, "ann") == 403, "the block")  # noqa: B023
        gate.kill()
        assert [log_in(name, "ann", "right") for name in PROXIES] == [200] * 4
