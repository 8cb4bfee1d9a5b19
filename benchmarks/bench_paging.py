"""How long it takes from a client's 101st refusal to the webhook's call.

It crosses the real limiter, its emitter, HTTP intake, embedded ClickHouse and the scheduler, all with their default
settings: once in one `serve`, and once with ingest and alerts as two processes. Others are refused all the while,
so a breach finds the scheduler at any point of its cycle. The worst sample counts.

Then a month of late events is posted as fast as the server takes it, with alerts in every hour, while an overview is
asked for every second. Samples are taken until the rules have caught up.
"""

import itertools
import json
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from unittest import mock

import zstandard

from benchmarks.table import Row
from tests.support.alerting import Hook
from tests.support.pipeline import TOKENS, api, rows
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from throttlewatch.alerts.evaluation.progress import load_progress
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.events import Rejection, encode_lines
from throttlewatch.limiter import Limiter, Request

DAYS, EVENTS_IN_A_POST, SAMPLES = 30, 50_000, 5


def run(quick: bool) -> Iterator[Row]:
    late = _late_posts(1_000_000 if quick else 5_000_000)
    for layout, processes in [("one process", [[]]), ("ingest apart", [["ingest"], ["alerts", "dashboard"]])]:
        print(f"paging: {layout}", file=sys.stderr)
        with _Site.running(processes) as site:
            yield Row(f"From the 101st refusal to the webhook, {layout}", site.worst_when_calm(), 2, "s", "bound", 1)
        with _Site.running(processes) as site:  # A new one, since many alerts of one rule are gathered by design.
            paging, page = site.worst_while_catching_up(late)
        size = f"{len(late) * EVENTS_IN_A_POST // 10**6}M late events"
        yield Row(f"The same while a month of {size} is caught up, {layout}", paging, 3, "s", "bound", 1)
        yield Row(f"The slowest answer for the overview's totals meanwhile, {layout}", page, 3, "s", "bound")


def _late_posts(count: int) -> list[bytes]:
    """Oldest first. One in ten is refused to a client that breaches for an hour."""
    dice, start, step = random.Random(1), datetime.now(UTC) - timedelta(days=DAYS, hours=2), timedelta(DAYS) / count
    posts = []
    for first in range(0, count, EVENTS_IN_A_POST):
        events = []
        for seq in range(first, first + EVENTS_IN_A_POST):
            caller = seq * DAYS * 24 // count if seq % 10 == 0 else dice.randrange(1000, 60_000)
            common = (1, "late", seq, start + seq * step, "archive", "api", True, "/orders")
            events.append(Rejection(*common, f"client-{caller}", 429, ip=f"198.18.{caller >> 8}.{caller & 255}"))
        posts.append(zstandard.compress(encode_lines(events)))
    return posts


class _Site:
    def __init__(self, directory: Path, hook: Hook, urls: list[str], limiter: Limiter) -> None:
        self._directory, self._hook, self._urls, self._limiter = directory, hook, urls, limiter
        self._numbers = itertools.count()

    @classmethod
    @contextmanager
    def running(cls, processes: list[list[str]]) -> Iterator["_Site"]:
        with ExitStack() as stack:
            directory, hook = Path(stack.enter_context(tempfile.TemporaryDirectory())), stack.enter_context(Hook())
            stack.enter_context(mock.patch.dict(os.environ, TOKENS, THROTTLEWATCH_SPOOL_DIR=f"{directory}/spool"))
            (directory / "throttlewatch.yaml").write_text(json.dumps({"receivers": {"soc": {"webhook": hook.url}}}))
            urls = []
            for parts in processes:
                port = free_port()
                command = [*THROTTLEWATCH, "serve", "--port", port, *(f"--only={part}" for part in parts)]
                stack.enter_context(Process(command, directory / f"{port}.log", port=port, cwd=directory))
                urls.append(f"http://127.0.0.1:{port}")
                with api(urls[-1]) as client:
                    wait_for(lambda client=client: client.get("/readyz").is_success, "the server")
            config = {"service": "shop", "events": urls[0], "policies": {"api": {"limit": "1/hour", "key": "client"}}}
            site = cls(directory, hook, urls, stack.enter_context(Limiter(config)))
            stack.enter_context(_repeating(lambda: site._refuse(f"passer-by-{next(site._numbers)}", 1), 0.05))
            yield site

    def worst_when_calm(self) -> float:
        return max(self._sample() for _ in range(SAMPLES))

    def worst_while_catching_up(self, posts: list[bytes]) -> tuple[float, float]:
        paging, pages = [], []
        with api(self._urls[0], TOKENS["THROTTLEWATCH_INGEST_TOKEN"]) as sender, api(self._urls[-1]) as viewer:

            def post_all() -> None:
                for body in posts:
                    sender.post("/api/events", content=body, headers={"Content-Encoding": "zstd"}).raise_for_status()

            def ask_for_overview() -> None:
                pages.append(viewer.get("/api/panels/summary?range=1h").raise_for_status().elapsed.total_seconds())

            with ThreadPoolExecutor(1) as pool, _repeating(ask_for_overview, 1):
                began, posting = time.monotonic(), pool.submit(post_all)
                while not posting.done() or self._has_backlog():
                    paging.append(self._sample())
                    time.sleep(len(paging) if len(paging) < 9 else 60)  # Ten in five minutes would be gathered.
                posting.result()
            late = "SELECT count() FROM alerts WHERE late AND rule = 'client-throttles'"
            wait_for(lambda: rows(viewer, late)[0][0] >= DAYS * 24, "each late hour's alert")
        print(
            f"paging: caught up in {time.monotonic() - began:.0f} s; {[round(s, 2) for s in paging]}", file=sys.stderr
        )
        return max(paging), max(pages)

    def _has_backlog(self) -> bool:
        state = AlertSettings().open_state_in(self._directory / "throttlewatch-data")
        with state.reading() as db:
            rules = load_progress(db).rules
        state.close()
        return any(rule.backlog for rule in rules.values())

    def _refuse(self, client: str, times: int) -> None:
        for _ in range(1 + times):  # The first is admitted.
            self._limiter.check(Request("GET", "/orders", client=client))

    def _sample(self) -> float:
        client = f"sample-{next(self._numbers)}"
        time.sleep(random.random())
        self._refuse(client, 101)
        refused_at = time.monotonic()
        wait_for(lambda: any(f'"{client}"'.encode() in call.body for call in self._hook.calls), client, 120)
        return time.monotonic() - refused_at


@contextmanager
def _repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            action()

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        repeating.result()
