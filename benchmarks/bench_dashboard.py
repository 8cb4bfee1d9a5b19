"""The pages, against those of the last release on the same rows, in Chromium until the last panel is drawn.

The release fills a store, and this code upgrades a copy of it. Both get a month's alerts, and the copy also changes,
usage and demand. Each page is loaded once over each preset range, with callers and filters that are drawn by lot,
so no answer is cached. Wherever the two ask the same question, the numbers on their pages must be identical.

THROTTLEWATCH_BENCH_SEED repeats a draw, and THROTTLEWATCH_BENCH_PAGES is a regular expression for the rows to measure.
"""

import os
import random
import re
import secrets
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec
from playwright.sync_api import Browser, Page

from benchmarks import release, surroundings
from benchmarks.corpus import END, ROUTES
from benchmarks.table import Row
from tests.support.browser import chromium, visit
from tests.support.services import Process, free_port
from throttlewatch.alerts.evaluation.backtest import backtest
from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.config.durations import parse_seconds
from throttlewatch.server.people.credentials import login_url
from throttlewatch.state.records import Episode
from throttlewatch.times import to_milliseconds

PRESETS = ("15m", "1h", "6h", "24h", "7d", "30d")
EMPTY_LOADS = 5
TOKENS = {f"THROTTLEWATCH_{role}_TOKEN": secrets.token_hex(32) for role in ("INGEST", "VIEWER", "ADMIN")}

_ADD_ALERTS = """
import sys, msgspec
from pathlib import Path
from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.state.database import SQLITE_FILE, SqliteState
from throttlewatch.state.records import Episode
from throttlewatch.state.tables import alerts
found = msgspec.json.decode(sys.stdin.buffer.read(), type=list[Episode])
with SqliteState(Path(sys.argv[1], SQLITE_FILE)).writing() as db:
    for rule in load_rules():
        alerts.add(db, [one for one in found if one.rule == rule.name], rule.model_dump_json())
    alerts.mark_settled(db, [one.id for one in found if one.resolved])
"""
# The release ranked each IPv6 address by itself, and listed alerts in place of incidents.
_FIGURES = """() => [...document.querySelectorAll(
    "[data-panel]:not([data-panel*=addresses], [data-panel*=alerts]) :is(.value, td.number)"
)].map((cell) => cell.textContent.trim())"""


class Case(NamedTuple):
    what: str
    path: str
    query: dict[str, str]
    is_compared: bool = False


def run(quick: bool) -> Iterator[Row]:
    rejections = 2_000_000 if quick else 100_000_000
    seed = int(os.environ.get("THROTTLEWATCH_BENCH_SEED", random.randrange(10**6)))
    print(f"dashboard: seed {seed}", file=sys.stderr)
    chance, wanted = random.Random(seed), re.compile(os.environ.get("THROTTLEWATCH_BENCH_PAGES", ""))
    upgraded, released = release.stores(rejections)
    if not (upgraded / "surrounded").exists():
        with EventStore(upgraded) as store:
            found = backtest(store, load_rules(), to_milliseconds(END))
        surround(upgraded, released, found, release.clients(rejections))
    with EventStore(upgraded) as store:
        rows, size = store.query(
            "SELECT sum(rows), sum(bytes_on_disk) FROM system.parts WHERE active AND table = 'rejections'"
        )[0]
        cases = [(case, length) for length in PRESETS for case in _cases(store, chance, length)]
    label = f"{rows // 10**6}M rejections"
    yield Row(f"Disk with rollups, {label}", size / rows, 40, "B/event", "bound", 1)

    with (
        chromium() as browser,
        _served(browser, release.ROOT, upgraded) as ours,
        _served(browser, release.checkout(), released) as theirs,
    ):
        for kind, seconds in (("an empty", 7200), ("an almost empty", 3595)):
            if not wanted.search(what := f"Overview of {kind} hour, {label}"):
                continue
            hours = [_range("1h", -timedelta(seconds=seconds + number)) for number in range(EMPTY_LOADS)]
            times = [[_load(page, "/", hour)[0] for page in (ours, theirs)] for hour in hours]
            our_ms, their_ms = map(statistics.median, zip(*times, strict=True))
            yield Row(what, our_ms, 250, "ms", "bound", 1)
            yield Row(what, our_ms, their_ms, "ms", release.NAME)
        for case, length in cases:
            query = case.query | _range(length)
            if not wanted.search(what := f"{case.what}, {length}, {label}"):
                continue
            our_ms, our_figures = _load(ours, case.path, query)
            yield Row(what, our_ms, 1000, "ms", "bound", 1)
            if case.is_compared:
                their_ms, their_figures = _load(theirs, case.path, query)
                if our_figures != their_figures:
                    sys.exit(f"the two disagree on {case.path}?{urlencode(query)}:\n{our_figures}\n{their_figures}")
                yield Row(what, our_ms, their_ms, "ms", release.NAME, None if quick else 2)


def surround(upgraded: Path, released: Path, found: list[Episode], clients: int) -> None:
    with EventStore(upgraded) as store:
        surroundings.fill(store, release.DAYS, clients)
        stored = msgspec.json.encode(surroundings.explained(store, found))
    for tree, data in ((release.ROOT, upgraded), (release.checkout(), released)):
        release.python(tree, _ADD_ALERTS, data, given=stored)
    (upgraded / "surrounded").touch()


def _cases(store: EventStore, chance: random.Random, length: str) -> list[Case]:
    """Callers are those of rejections drawn by lot, so a busy one is as likely here as it is on a page."""
    second = f"{END - timedelta(seconds=chance.randrange(600, int(parse_seconds(length)))):%F %T}"
    seen = store.query(
        f"SELECT client, ip FROM rejections WHERE ts >= '{second}' AND ip LIKE '%.%' ORDER BY ts LIMIT 99"
    )
    (client, _), (_, address), (_, neighbour), (sought, _) = chance.sample(seen, 4)
    service, policy, endpoint = (chance.choice(ROUTES)[place] for place in range(3))
    name, value = chance.choice([("service", service), ("policy", policy), ("endpoint", endpoint)])
    target = f"account-{chance.randrange(500)}"
    plain = ("Offenders", "Customers", "Events", "Incidents", "Alerts", "Overrides", "Rules", "Tuning", "Health")
    return [
        Case("Overview", "/", {}, is_compared=True),
        Case(f"Overview of the {name} `{value}`", "/", {name: value}),
        Case(f"Overview of the target `{target}`", "/", {"target": target}),
        *(Case(page, f"/{page.lower()}", {}) for page in plain),
        Case(f"The client `{client}`", "/caller", {"name": client}),
        Case(f"The address `{address}`", "/caller", {"ip": address}),
        Case(f"The network of `{neighbour}`", "/caller", {"network": f"{neighbour}/24"}),
        Case(f"Search for `{sought}`", "/events", {"q": sought}),
        Case("Search with no match", "/events", {"q": f"nowhere-{chance.randrange(1000)}"}),
    ]


def _range(length: str, ago: timedelta = timedelta()) -> dict[str, str]:
    start = END - ago - timedelta(seconds=parse_seconds(length))
    return {"from": f"{start:%FT%TZ}", "to": f"{END - ago:%FT%TZ}", "refresh": "off"}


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
    command = [sys.executable, "-m", "throttlewatch", "serve", "--port", port, "--only", "dashboard"]
    link = login_url(f"http://127.0.0.1:{port}", TOKENS["THROTTLEWATCH_VIEWER_TOKEN"], "/?range=1h")
    env = {"PYTHONPATH": str(code), "THROTTLEWATCH_DATA": str(data), **TOKENS}
    with (
        tempfile.TemporaryDirectory() as directory,
        Process(command, Path(directory, "serve.log"), port=port, env=env, cwd=directory) as server,
        visit(browser, link) as page,
    ):
        page.set_default_timeout(300_000)
        _load(page, "/", _range("1h", timedelta(days=2)))
        yield page
        page.goto("about:blank")
        server.stop()
