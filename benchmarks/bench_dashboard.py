"""The pages, against those of release 0.1.0 on the same rows, in Chromium until the last panel is drawn.

The release fills a store, and this code upgrades a copy of it. Each page is loaded once by each, with callers, filters
and a range that are drawn by lot, so no answer is cached. The last hour is the median of several different hours.
Wherever the two ask the same question, the numbers on their pages must be identical.

THROTTLEWATCH_BENCH_RELEASE names a checkout of the release; otherwise it is taken from git.
THROTTLEWATCH_BENCH_STORES names a directory that keeps the two stores, as `release` and `upgraded`.
THROTTLEWATCH_BENCH_SEED repeats a draw, and THROTTLEWATCH_BENCH_PAGES is a regular expression for the pages to load.
"""

import os
import random
import re
import secrets
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

from playwright.sync_api import Browser, Page

from benchmarks.corpus import CACHE, END, ROUTES
from benchmarks.table import Row
from tests.support.browser import chromium, visit
from tests.support.services import THROTTLEWATCH, Process, free_port
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.server.people.credentials import login_url

RELEASE_COMMIT = "0a05aba"
ROOT = Path(__file__).parents[1]
DAYS, LAST_HOURS = 30, 5
TOKENS = {f"THROTTLEWATCH_{role}_TOKEN": secrets.token_hex(32) for role in ("INGEST", "VIEWER", "ADMIN")}

_FILL = """
import sys
from pathlib import Path
from benchmarks.corpus import fill
from throttlewatch.analytics.store import Store
with Store(Path(sys.argv[1])) as store:
    fill(store, *map(int, sys.argv[2:]))
"""
# The release chose the addresses of a deny list by other rules.
_FIGURES = """() => [...document.querySelectorAll("[data-panel]:not([data-panel*=deny-list]) :is(.value, td.number)")]
    .map((cell) => cell.textContent.trim())"""


class Case(NamedTuple):
    what: str
    path: str
    query: dict[str, str]
    target: float
    same_question: bool = True


def run(quick: bool) -> Iterator[Row]:
    rejections, clients = (2_000_000, 6_000) if quick else (100_000_000, 300_000)
    stores = Path(os.environ.get("THROTTLEWATCH_BENCH_STORES", CACHE / f"pages-{rejections}")).resolve()
    seed = int(os.environ.get("THROTTLEWATCH_BENCH_SEED", random.randrange(10**6)))
    print(f"dashboard: seed {seed}", file=sys.stderr)
    chance, wanted = random.Random(seed), re.compile(os.environ.get("THROTTLEWATCH_BENCH_PAGES", ""))
    release = _release()
    _prepare(stores, release, rejections, clients)
    with EventStore(stores / "upgraded") as store:
        rows, size = store.query(
            "SELECT sum(rows), sum(bytes_on_disk) FROM system.parts WHERE active AND table = 'rejections'"
        )[0]
        cases = [case for case in _cases(store, chance) if wanted.search(case.what)]
    label = f"{rows // 10**6}M rejections"
    yield Row(f"Disk with rollups, {label}", size / rows, 40, "B/event", "bound", 1)

    with (
        chromium() as browser,
        _served(browser, ROOT, stores / "upgraded") as ours,
        _served(browser, release, stores / "release") as theirs,
    ):
        if wanted.search("The last hour"):
            hours = [_range(timedelta(hours=1), timedelta(minutes=67 * number)) for number in range(LAST_HOURS)]
            times = [[_load(page, "/", hour)[0] for page in (ours, theirs)] for hour in hours]
            yield Row(f"The last hour, {label}", *map(statistics.median, zip(*times, strict=True)), "ms", "0.1.0", 1)
        for case in cases:
            query = case.query | _range(timedelta(days=DAYS, minutes=-chance.randrange(1, 600)))
            (our_ms, our_figures), (their_ms, their_figures) = (
                _load(page, case.path, query) for page in (ours, theirs)
            )
            if case.same_question and our_figures != their_figures:
                sys.exit(f"the two disagree on {case.path}?{urlencode(query)}:\n{our_figures}\n{their_figures}")
            yield Row(f"{case.what}, {label}", our_ms, their_ms, "ms", "0.1.0", None if quick else case.target)


def _cases(store: EventStore, chance: random.Random) -> list[Case]:
    """Callers are those of rejections drawn by lot, so a busy one is as likely here as it is on a page."""
    second = f"{END - timedelta(seconds=chance.randrange(3600, DAYS * 86_400)):%F %T}"
    seen = store.query(
        f"SELECT client, ip FROM rejections WHERE ts >= '{second}' AND ip LIKE '%.%' ORDER BY ts LIMIT 99"
    )
    (client, _), (_, address), (_, neighbour), (sought, _) = chance.sample(seen, 4)
    service, policy, endpoint = (chance.choice(ROUTES)[place] for place in range(3))
    name, value = chance.choice([("service", service), ("policy", policy)])
    target = f"account-{chance.randrange(500)}"
    return [
        Case("Overview", "/", {}, 4),
        Case("Offenders", "/offenders", {}, 4),
        Case(f"Overview of the {name} `{value}`", "/", {name: value}, 10),
        Case(f"Overview of the endpoint `{endpoint}`", "/", {"endpoint": endpoint}, 10),
        Case(f"Overview of the target `{target}`", "/", {"target": target}, 10),
        Case(f"The client `{client}`", "/offender", {"client": client}, 20, same_question=False),
        Case(f"The address `{address}`", "/offender", {"ip": address}, 20, same_question=False),
        Case(f"The network of `{neighbour}`", "/offender", {"network": f"{neighbour}/24"}, 20, same_question=False),
        Case(f"Search for `{sought}`", "/events", {"q": sought}, 20, same_question=False),
        Case("Search with no match", "/events", {"q": f"nowhere-{chance.randrange(1000)}"}, 20),
    ]


def _range(length: timedelta, ago: timedelta = timedelta()) -> dict[str, str]:
    return {"from": f"{END - ago - length:%FT%TZ}", "to": f"{END - ago:%FT%TZ}", "refresh": "off"}


def _load(page: Page, path: str, query: dict[str, str]) -> tuple[float, list[str]]:
    """The milliseconds that the page took, and the figures on it."""
    page.goto("about:blank")
    started = time.perf_counter()
    page.goto(f"{path}?{urlencode(query)}", wait_until="commit")
    page.wait_for_function(
        """() => document.readyState !== "loading" && !document.querySelector("[data-panel]:not([aria-busy=false])")"""
    )
    elapsed_ms = (time.perf_counter() - started) * 1000
    if failures := page.locator(".failure").all_inner_texts():
        sys.exit(f"{page.url}: {failures[0]}")
    return elapsed_ms, page.evaluate(_FIGURES)


@contextmanager
def _served(browser: Browser, code: Path, data: Path) -> Iterator[Page]:
    """A page that is logged in, and has drawn charts once so that the browser holds the scripts."""
    port = free_port()
    command = [*THROTTLEWATCH, "serve", "--port", port, "--only", "dashboard"]
    link = login_url(f"http://127.0.0.1:{port}", TOKENS["THROTTLEWATCH_VIEWER_TOKEN"], "/?range=1h")
    env = {"PYTHONPATH": str(code), "THROTTLEWATCH_DATA": str(data), **TOKENS}
    with (
        tempfile.TemporaryDirectory() as directory,
        Process(command, Path(directory, "serve.log"), port=port, env=env, cwd=directory) as server,
        visit(browser, link) as page,
    ):
        page.set_default_timeout(300_000)
        _load(page, "/", _range(timedelta(hours=1), timedelta(days=2)))
        yield page
        page.goto("about:blank")
        server.stop()


def _release() -> Path:
    if named := os.environ.get("THROTTLEWATCH_BENCH_RELEASE"):
        return Path(named).resolve()
    checkout = CACHE / RELEASE_COMMIT
    if not checkout.exists():
        archive = subprocess.check_output(["git", "archive", f"--prefix={RELEASE_COMMIT}/", RELEASE_COMMIT], cwd=ROOT)
        CACHE.mkdir(parents=True, exist_ok=True)
        subprocess.run(["tar", "-x", "-C", CACHE], input=archive, check=True)
    return checkout


def _prepare(stores: Path, release: Path, rejections: int, clients: int) -> None:
    """Make whichever of the two stores is missing, and wait for the upgrade to end."""
    unfinished = stores / "unfinished"
    shutil.rmtree(unfinished, ignore_errors=True)
    if not (stores / "release").exists():
        command = [sys.executable, "-c", _FILL, unfinished, *map(str, (rejections, DAYS, clients))]
        subprocess.run(command, cwd=release, env=os.environ | {"PYTHONPATH": str(release)}, check=True)
        unfinished.rename(stores / "release")
    if not (stores / "upgraded").exists():
        shutil.copytree(stores / "release", unfinished, symlinks=True).rename(stores / "upgraded")
    with EventStore(stores / "upgraded") as store:
        while store.value("SELECT count() FROM system.mutations WHERE NOT is_done"):
            time.sleep(1)
