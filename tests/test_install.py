"""The package as users install it, outside the checkout."""

import re
import subprocess
import sys

import pytest

from tests.support.demo import check_demo
from tests.support.pipeline import api
from tests.support.services import ROOT, THROTTLEWATCH, Process, free_port, require

UV = [sys.executable, "-m", "uv", "--quiet"]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    subprocess.run([*UV, "build", "--wheel", "--out-dir", directory, ROOT], check=True)
    return next(directory.glob("*.whl")).as_uri()


def install(requirement, directory):
    subprocess.run([*UV, "venv", "--python", sys.executable, directory / "venv"], check=True, cwd=directory)
    options = ["--python", directory / "venv", "--constraint", ROOT / "constraints.txt"]
    subprocess.run([*UV, "pip", "install", *options, requirement], check=True, cwd=directory)
    return directory / "venv" / "bin"


def test_the_demo(tmp_path):
    check_demo(THROTTLEWATCH, tmp_path)


@pytest.mark.long
def test_a_wheel_runs_the_demo(wheel, tmp_path):
    check_demo([install(f"throttlewatch[server] @ {wheel}", tmp_path) / "throttlewatch"], tmp_path)


@pytest.mark.long
def test_a_git_url_runs_the_demo(tmp_path):
    require("git")
    check_demo([install(f"throttlewatch[server] @ git+{ROOT.as_uri()}", tmp_path) / "throttlewatch"], tmp_path)


@pytest.mark.long
def test_the_gate_installs_and_runs_without_the_server(wheel, tmp_path):
    programs, port = install(f"throttlewatch[gate] @ {wheel}", tmp_path), free_port()
    assert [
        path.name for path in programs.parent.glob("lib/*/site-packages/*") if re.search("chdb|clickhouse", path.name)
    ] == []
    (tmp_path / "limits.yaml").write_text("policies: {one: {limit: 1/hour}}")
    command = [programs / "throttlewatch", "gate", tmp_path / "limits.yaml", "--port", str(port)]
    assert b"auth_request" in subprocess.check_output([*command, "--print", "nginx"])
    with Process(command, tmp_path / "log", port=port), api(f"http://127.0.0.1:{port}") as gate:
        assert [gate.post("/v1/check", json={}).json()["allowed"] for _ in range(2)] == [True, False]


@pytest.mark.long
def test_the_base_install_limits_and_names_the_extra_that_a_command_needs(wheel, tmp_path):
    programs = install(f"throttlewatch @ {wheel}", tmp_path)
    (tmp_path / "limits.yaml").write_text("events: events.jsonl\npolicies: {one: {limit: 1/day}}")

    def run(program, *arguments):
        return subprocess.run([programs / program, *arguments], capture_output=True, text=True, cwd=tmp_path)

    script = """if True:
        from throttlewatch.limiter import Limiter
        limiter = Limiter.from_file("limits.yaml")
        print([limiter.hit("one", "ann").allowed for _ in range(2)])"""
    assert run("python", "-c", script).stdout == "[True, False]\n"
    assert (tmp_path / "events.jsonl").read_text().count('"type":"rejection"') == 1
    assert "a valid policy file" in run("throttlewatch", "check", "limits.yaml").stdout
    for command in (["serve"], ["demo"], ["sql", "SELECT 1"], ["advise"], ["import", "events.jsonl"]):
        refusal = run("throttlewatch", *command)
        assert (refusal.returncode, "[server]" in refusal.stderr, "Traceback" in refusal.stderr) == (1, True, False)
    assert "[gate]" in run("throttlewatch", "gate", "limits.yaml").stderr
