"""`advise` and the Tuning page against the last release on the same store: `python -m benchmarks.bench_tuning [DAYS]`.

The release fills the store with the demand of `timings`, sums it up as `serve` does in the background, and is timed on
it. Then this tree opens it, and is timed in turn. Each time is a first run in a new process, and both must give the
same numbers. The page is loaded in Chromium until its charts are drawn. A week takes about two minutes.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

from benchmarks import release
from benchmarks.table import Row, print_table
from tests.support.browser import chromium, settled, visit
from tests.support.pipeline import TOKENS
from tests.support.services import ROOT, Process, free_port, wait_for
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand.summaries import summarise

COMMAND = [sys.executable, "-m", "throttlewatch"]
FILL = """
import pathlib, sys, time
from benchmarks.timings.__main__ import DEMAND, EventStore
from throttlewatch.analytics.queries.demand.summaries import summarise
with EventStore(pathlib.Path(sys.argv[1])) as store:
    store.command(DEMAND, {"minutes": int(sys.argv[2]) * 1440, "clients": 350_000, "listed": 500})
    store.command("OPTIMIZE TABLE demand FINAL")
    summarise(store, time.time())
"""
NUMBERS = ("coverage", "keys", "steps", "ordinary_peak", "recommended", "verdict", "changes")


def time_advise(tree: Path, data: Path, start: str) -> tuple[float, list[object]]:
    command, started = [*COMMAND, "advise", "--json", "--from", start, "--data", str(data)], time.perf_counter()
    printed = subprocess.check_output(command, cwd=tree, env=os.environ | {"PYTHONPATH": str(tree)})
    seconds = time.perf_counter() - started
    return seconds, [[advice[name] for name in NUMBERS] for advice in json.loads(printed)["policies"]]


def time_page(tree: Path, data: Path, days: int) -> float:
    port, env = free_port(), TOKENS | {"PYTHONPATH": str(tree)}
    command = [*COMMAND, "serve", "--port", port, "--only", "dashboard", "--data", data]
    with Process(command, data.with_suffix(".log"), port=port, env=env, cwd=tree) as server, chromium() as browser:
        wait_for(lambda: "is running" in server.output())
        with visit(browser, f"http://127.0.0.1:{port}/login#token={TOKENS['THROTTLEWATCH_VIEWER_TOKEN']}") as page:
            page.set_default_timeout(600_000)
            started = time.perf_counter()
            page.goto(f"/tuning?range={days}d&refresh=off")
            assert settled(page).get_by_role("slider").count() == 3
            return time.perf_counter() - started


def compare(days: int) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        tree, data = release.checkout(), Path(scratch, "data")
        release.python(tree, FILL, data, days)
        start = f"{datetime.now(UTC) - timedelta(days=days, minutes=-17):%FT%H:%M:00Z}"
        (their_advise, expected), their_page = time_advise(tree, data, start), time_page(tree, data, days)
        with EventStore(data) as store:
            started = time.perf_counter()
            summarise(store, time.time())
            print(f"tuning: {days} days were summed up in {time.perf_counter() - started:.0f} s", file=sys.stderr)
            wait_for(lambda: not store.value("SELECT count() FROM system.merges"))
        (our_advise, numbers), our_page = time_advise(ROOT, data, start), time_page(ROOT, data, days)
        assert len(numbers) == 3
        assert numbers == expected
        yield Row(f"`advise`, {days} days of demand", our_advise, their_advise, "s", release.NAME)
        yield Row(f"Tuning page, {days} days of demand", our_page, their_page, "s", release.NAME)


def run(quick: bool) -> Iterator[Row]:
    for days in (2,) if quick else (7, 30):
        yield from compare(days)


if __name__ == "__main__":
    print_table(compare(int(sys.argv[1]) if sys.argv[1:] else 7))
