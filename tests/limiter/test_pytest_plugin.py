"""An application's own pytest run, with the how-to's tests in it."""

import os
import select
import socket
import sys
import tomllib

from tests.support.limiter import write_manual_files
from tests.support.manual import blocks, page
from tests.support.services import ROOT, Process

MORE_TESTS = """
import os, pathlib, pytest
from throttlewatch.limiter import Limiter

quotas = Limiter.from_file("quotas.yaml")


def test_without_the_fixture_counters_last_but_not_from_the_machine_or_an_earlier_run():
    assert [quotas.hit("p", "ann").allowed for _ in range(3)] == [True, True, False]
    assert [log_in("wrong") for _ in range(6)] == [401] * 5 + [429]


@pytest.mark.parametrize("again", range(2))
def test_with_it_each_test_starts_empty_also_with_a_limiter_of_its_own(rate_limits, again):
    rate_limits.now = 1_801_439_999  # The last second of January 2027.
    for each in (quotas, Limiter.from_file("quotas.yaml")):
        assert [each.hit("p", "ann").retry_after for _ in range(3)] == [0, 0, 1]
    assert log_in("right") == 200
    rate_limits.advance(1)
    assert quotas.hit("p", "ann")
    assert (len(rate_limits.rejections), [each.target for each in rate_limits.attempts]) == (2, ["ann"])


def test_afterwards_the_counters_are_as_before():
    assert not quotas.hit("p", "ann")


def test_what_a_test_chooses_stays(tmp_path, monkeypatch):
    (tmp_path / "own.yaml").write_text(f"{{events: {tmp_path}/file.jsonl, policies: {{p: {{limit: 1/day}}}}}}")
    made = [Limiter.from_file(tmp_path / "own.yaml")]
    made.append(Limiter({"events": f"{tmp_path}/dict.jsonl", "policies": {"p": {"limit": "1/day"}}}))
    monkeypatch.setenv("THROTTLEWATCH_LIMITS__EVENTS", f"{tmp_path}/variable.jsonl")
    for each in [*made, Limiter.from_file("quotas.yaml")]:
        with each:
            each.hit("p", "ann")
    assert {path.stem for path in tmp_path.glob("*.jsonl")} == {"file", "dict", "variable"}
"""


def test_a_run_needs_no_setting_to_stay_apart_from_the_machine(tmp_path):
    write_manual_files(tmp_path)
    (tests,) = blocks(page("how-to/test-your-limits.md"), "python")
    (tmp_path / "test_login.py").write_text(tests + MORE_TESTS)
    with (tmp_path / "main.py").open("a") as file:
        file.write("password_is_right = lambda _, password: password == 'right'\n")
    (tmp_path / "quotas.yaml").write_text("{service: shop, policies: {p: {limit: 2/month}}}")
    (tmp_path / "pytest.ini").touch()
    for path in tmp_path.iterdir():
        os.utime(path, (0, 1))
    plugin = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"][
        "throttlewatch"
    ]
    command = [sys.executable, "-m", "tests.support.preloaded", "pytest", "-p", plugin, "--assert=plain"]
    with socket.create_server(("127.0.0.1", 0)) as live:
        address = f"127.0.0.1:{live.getsockname()[1]}"
        settings = {"MODE": "enforce", "EVENTS": f"http://{address}", "STORE": f"redis://{address}"}
        env = {f"THROTTLEWATCH_LIMITS__{key}": value for key, value in settings.items()}
        env |= {"THROTTLEWATCH_SPOOL_DIR": tmp_path / "spool", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        with Process([*command, f"--basetemp={tmp_path}/temp"], tmp_path / "log", env=env, cwd=tmp_path) as run:
            assert (run.popen.wait(120), "7 passed" in run.output()) == (0, True), run.output()
        assert not select.select([live], [], [], 0)[0]
    assert not (tmp_path / "spool").exists()
