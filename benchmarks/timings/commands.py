"""The command line."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.timings import QUERY, Timing, best
from tests.support.postgres import Postgres
from tests.support.services import THROTTLEWATCH

BARE_ENGINE = "import chdb; chdb.connect('bare').query('SELECT 1')"
# A process starts with its parent's peak memory, so a small one stands between.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""
READING = (
    "--help",
    "check limits.yaml",
    "advise",
    "advise access.log",
    "alerts backtest",
    "alerts backtest --incidents",
    "alerts list",
    "alerts show {alert}",
    "alerts report {alert}",
    "alerts actions",
    "alerts rules",
    "alerts silences",
    "alerts test timelines.yaml",
    "alerts send-test soc",
    "overrides list",
    "overrides block --client client-2 --for 1h --preview",
    "tokens list",
    "audit",
    "reports preview weekly",
    "gate gate.yaml --print nginx",
    "replay access.log --policy limits.yaml --compare strict.yaml",
)
WRITING = (
    "import access.log --data a",
    "import events.jsonl --data b",
    "replay access.log --policy limits.yaml --data c",
    "backup copy",
    "restore copy --data d",
    "forget --client client-9 --data d",
)
BESIDE_SERVE = (
    "login",
    "mark deployed",
    "alerts acknowledge {alert}",
    "alerts unacknowledge {alert}",
    "alerts silence client=x --for 1h --reason x",
    "alerts expire {silence}",
    "overrides block --client client-3 --for 1h --reason x",
    "overrides limit 5/minute --client client-4 --policy api --for 1h --reason x",
    "overrides reset --target account-5 --reason x",
    "overrides end {override}",
    "tokens create script --role viewer",
    "tokens revoke script",
)


def _timed(directory: Path, *command: object, runs: int = 3) -> tuple[float, float]:
    peaks = []

    def run() -> None:
        done = subprocess.run([sys.executable, "-c", PEAK, *command], cwd=directory, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        peaks.append(float(done.stdout))

    return best(run, runs), max(peaks)


def _lines(directory: Path, lines: tuple[str, ...], ids: dict[str, str], runs: int) -> Iterator[Timing]:
    for line in lines:
        name = line.format_map(dict.fromkeys(ids, "ID")).partition(" --data")[0].removesuffix(" --reason x")
        yield f"`{name}`", *_timed(directory, *THROTTLEWATCH, *line.format_map(ids).split(), runs=runs)


def beside_serve(directory: Path, ids: dict[str, str]) -> Iterator[Timing]:
    """`ids` has an alert, a silence and an override."""
    yield "`sql`, top clients, beside `serve`", *_timed(directory, *THROTTLEWATCH, "sql", QUERY)
    yield from _lines(directory, BESIDE_SERVE, ids, 1)


def alone(directory: Path, ids: dict[str, str]) -> Iterator[Timing]:
    yield "Floor: Python starts, and bare chDB answers", *_timed(directory, sys.executable, "-c", BARE_ENGINE)
    yield "`sql`, top clients", *_timed(directory, *THROTTLEWATCH, "sql", QUERY)
    yield from _lines(directory, READING, ids, 3)
    yield from _lines(directory, WRITING, ids, 1)
    with Postgres() as postgres:
        (directory / "shared.yaml").write_text(f"state: {postgres.new_url()}")
        yield "`move-state`", *_timed(directory, *THROTTLEWATCH, "move-state", "--config", "shared.yaml", runs=1)
