"""The compose file is validated by Compose, and its services' commands run as plain processes. No container runs."""

import json
import shutil
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.pipeline import api, rows, run
from tests.support.services import ROOT, THROTTLEWATCH, Process, free_port, redis_server, require, unavailable, wait_for

OURS = ("ingest", "alerts", "dashboard", "shop", "gate")


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and subprocess.run([*command, "version"], capture_output=True).returncode == 0:
            break
    else:
        unavailable("needs Docker Compose: micromamba install -c conda-forge docker-compose")
    directory = tmp_path_factory.mktemp("compose")
    for name in ("docker-compose.yml", "Dockerfile", "Makefile"):
        shutil.copy(ROOT / name, directory)

    def config():
        return subprocess.run([*command, "config", "--format", "json"], capture_output=True, text=True, cwd=directory)

    without_secrets = config()
    subprocess.run([require("make"), ".env"], check=True, cwd=directory)
    secrets = (directory / ".env").read_text() + "THROTTLEWATCH_NEVER_BLOCK='[\"198.51.100.0/24\"]'"
    (directory / ".env").write_text(secrets)
    (directory / "config/throttlewatch.yaml").write_text("public_url: https://throttlewatch.example")
    subprocess.run([require("make"), ".env"], check=True, cwd=directory)
    assert (directory / ".env").read_text().strip() == secrets.strip()
    return without_secrets, json.loads(config().stdout)["services"]


def test_there_are_no_default_secrets(compose):
    assert compose[0].returncode != 0
    assert "make .env" in compose[0].stderr


def test_services_are_pinned_checked_kept_and_on_loopback(compose):
    services = compose[1]
    assert services.keys() == {"kafka", "clickhouse", "postgres", "redis", *OURS}
    for name, service in services.items():
        assert service["healthcheck"]["test"]
        assert service["volumes"]
        assert name in OURS or service["image"].partition(":")[2][0].isdigit()
        assert {port["host_ip"] for port in service.get("ports", [])} <= {"127.0.0.1"}


@pytest.mark.long
def test_the_services_commands_work_together(compose, tmp_path, kafka_url, clickhouse_url, postgres_url):
    services, ports = compose[1], {name: free_port() for name in OURS}
    with ExitStack() as stack:
        redis = stack.enter_context(redis_server(tmp_path))
        dashboard = f"http://127.0.0.1:{ports['dashboard']}"
        here = {"kafka": kafka_url, "http": clickhouse_url, "redis": redis.url, "postgresql": postgres_url}
        processes = []
        for name in OURS:
            service = services[name]
            changes = {"0.0.0.0": "127.0.0.1", "8429": ports[name]}
            command = [*THROTTLEWATCH, *(changes.get(part, part) for part in service["command"])]
            environment = {key: here.get(value.split("://")[0], value) for key, value in service["environment"].items()}
            volume = str(tmp_path / service["volumes"][0]["source"])
            environment |= {"THROTTLEWATCH_DATA": volume, "XDG_STATE_HOME": volume}
            if "THROTTLEWATCH_LIMITS__OVERRIDES" in environment:
                environment["THROTTLEWATCH_LIMITS__OVERRIDES"] = dashboard
            mounted = {volume["target"]: volume["source"] for volume in service["volumes"]}
            directory = mounted.get(service.get("working_dir"), tmp_path)
            process = Process(command, tmp_path / f"{name}.log", port=ports[name], env=environment, cwd=directory)
            processes.append(stack.enter_context(process))
        for name in OURS:
            probe = services[name]["healthcheck"]["test"][-1].replace("8429", str(ports[name]))
            subprocess.run([THROTTLEWATCH[0], "-c", probe], check=True)

        token = services["dashboard"]["environment"]["THROTTLEWATCH_VIEWER_TOKEN"]
        with api(dashboard, token) as client:
            refused = "SELECT DISTINCT client FROM rejections WHERE policy = 'login'"
            assert wait_for(lambda: rows(client, refused), "a rejection") == [["203.0.113.66"]]
            sources = "SELECT DISTINCT store, gate FROM heartbeats ORDER BY gate"
            wait_for(lambda: rows(client, sources) == [["redis", False], ["none", True]], "the heartbeats")
        with api(dashboard, services["dashboard"]["environment"]["THROTTLEWATCH_ADMIN_TOKEN"]) as admin:
            block = {"action": "block", "duration": "1h", "reason": "a test"}
            assert "never_block" in admin.post("/api/overrides", json=block | {"ip": "198.51.100.9"}).text
            admin.post("/api/overrides", json=block | {"ip": "203.0.113.66"}).raise_for_status()
            wait_for(lambda: admin.get("/api/overrides").json()[0]["applied_by"], "the shop to apply the block")
        with api(
            f"http://127.0.0.1:{ports['gate']}", services["gate"]["environment"]["THROTTLEWATCH_GATE_TOKEN"]
        ) as gate:
            wait_for(lambda: gate.post("/v1/check", json={"ip": "203.0.113.66"}).json()["status"] == 403, "the gate")
        link = run("login", env=processes[2].env, cwd=processes[2].cwd).stdout
        assert link.startswith("https://throttlewatch.example/login")
        for process in reversed(processes):
            assert process.stop() == 0
            assert token not in process.output()
            assert "Traceback" not in process.output()
