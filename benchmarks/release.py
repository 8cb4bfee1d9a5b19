"""The last release, and a pair of stores on which to compare it with this code.

THROTTLEWATCH_BENCH_RELEASE names a checkout of the release; otherwise it is taken from git.
THROTTLEWATCH_BENCH_STORES names a directory that keeps the two stores, as `release` and `upgraded`.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import corpus
from throttlewatch.analytics.engine.store import EventStore

COMMIT, NAME = "f55424f", "0.2.0"
ROOT = Path(__file__).parents[1]
DAYS = 30

_FILL = """
import sys
from pathlib import Path
from benchmarks.bench_alerts import _ATTEMPTS, END
from benchmarks.corpus import EventStore, fill
rejections, days, clients = map(int, sys.argv[2:])
with EventStore(Path(sys.argv[1])) as store:
    fill(store, rejections, days, clients)
    sizes = {"end": END, "rows": rejections // 10, "span": days * 86_400_000}
    store.command(_ATTEMPTS, sizes, {"insert_allow_materialized_columns": 1})
    store.command("OPTIMIZE TABLE attempts FINAL")
"""


def checkout() -> Path:
    if named := os.environ.get("THROTTLEWATCH_BENCH_RELEASE"):
        return Path(named).resolve()
    if not (tree := corpus.CACHE / COMMIT).exists():
        archive = subprocess.check_output(["git", "archive", f"--prefix={COMMIT}/", COMMIT], cwd=ROOT)
        corpus.CACHE.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", corpus.CACHE], input=archive, check=True)
    return tree


def python(tree: Path, script: str, *arguments: object, given: bytes = b"") -> str:
    """What a script prints when it runs on the code in `tree`."""
    command, env = [sys.executable, "-c", script, *map(str, arguments)], os.environ | {"PYTHONPATH": str(tree)}
    return subprocess.check_output(command, input=given, cwd=tree, env=env).decode()


def trees() -> tuple[Path, Path]:
    """This code's, and the release's."""
    return ROOT, checkout()


def command(tree: Path, *arguments: object) -> tuple[float, str]:
    """The seconds that a `throttlewatch` command takes on the code in `tree`, and what it prints."""
    os.sync()
    started = time.perf_counter()
    printed = python(tree, "import runpy; runpy.run_module('throttlewatch', run_name='__main__')", *arguments)
    return time.perf_counter() - started, printed


def clients(rejections: int) -> int:
    return rejections * 3 // 1000


def stores(rejections: int, directory: Path | None = None) -> tuple[Path, Path]:
    """An upgraded copy of a store that the release has filled, and that store. Either is made if it is missing."""
    kept = os.environ.get("THROTTLEWATCH_BENCH_STORES", corpus.CACHE / f"{COMMIT}-{rejections}")
    both = Path(directory or kept).resolve()
    ours, theirs, unfinished = both / "upgraded", both / "release", both / "unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    if not theirs.exists():
        python(checkout(), _FILL, unfinished, rejections, DAYS, clients(rejections))
        unfinished.rename(theirs)
    if not ours.exists():
        corpus.copy(theirs, unfinished).rename(ours)
    with EventStore(ours) as store:
        while store.value("SELECT count() FROM system.mutations WHERE NOT is_done"):
            time.sleep(1)
    return ours, theirs
