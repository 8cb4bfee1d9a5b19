"""What 100,000 blocks cost a request that none of them names, and how soon a block is felt.

The cost is that of `check` with the blocks, less that without, each the best of many alternating rounds. Callers are
signed in, have a client id, and come from the same /16s as the blocked. The delay runs from the API's request until
all of four gunicorn workers answer 403, with 100,000 other blocks in force. The worst sample counts.
"""

import random
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.table import Row
from tests.support.pipeline import TOKENS, api
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from tests.support.workers import GUNICORN, Server
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.events.overrides import OverrideEntry
from throttlewatch.limiter import Limiter, Request
from throttlewatch.overrides.requests import OverrideRequest, to_override
from throttlewatch.state.tables import overrides

BLOCKS = 100_000
POLICIES = {"p": {"limit": "1000000000/hour", "key": "client"}}


def _address(n: int) -> str:
    return f"11.{n >> 14}.{n >> 6 & 255}.{n & 63}"


SUBJECTS: dict[str, Callable[[int], dict[str, str]]] = {
    "addresses": lambda n: {"ip": _address(n)},
    "networks of three sizes": lambda n: {"ip": f"11.{n >> 9}.{n >> 1 & 255}.{n % 2 * 64}/{26 + n % 3}"},
    "names": lambda n: {"client": f"blocked-{n}"},
    "addresses and names": lambda n: {"ip": _address(n)} if n % 2 else {"client": f"blocked-{n}"},
}


def run(quick: bool) -> Iterator[Row]:
    for name, subject in SUBJECTS.items():
        yield Row(f"What {BLOCKS:,} blocked {name} add to a request", _added_cost_us(subject), 1, "µs", "bound", 1)
    first, last, page = _delays_seconds(3 if quick else 10)
    yield Row("From saving a block to the first 403", first, 2, "s", "bound", 1)
    yield Row("From saving a block to 403 from all four workers", last, 2, "s", "bound", 1)
    yield Row(f"The slowest search of the Overrides page, among {BLOCKS:,}", page, 1, "s", "bound")


def _added_cost_us(subject: Callable[[int], dict[str, str]]) -> float:
    dice, config = random.Random(1), {"store": "memory", "trusted_proxies": [], "policies": POLICIES}
    requests = [
        Request("GET", "/", ip=f"11.{dice.randrange(6)}.{dice.randrange(256)}.200", client=f"app-{n}", user=f"user-{n}")
        for n in range(2000)
    ]
    with Limiter(config) as plain, Limiter(config) as blocking:
        engine = blocking.runtime.engine
        for n in range(BLOCKS):
            engine.overrides.add(OverrideEntry(str(n), "block", time.time() + 3600, **subject(n)))
        engine.policies.follow_overrides()
        assert all(map(blocking.check, requests))
        best = dict.fromkeys([plain, blocking], float("inf"))
        for limiter in [plain, blocking] * 40:
            began = time.thread_time()
            for request in requests:
                limiter.check(request)
            best[limiter] = min(best[limiter], time.thread_time() - began)
        return max(best[blocking] - best[plain], 1e-9) / len(requests) * 1e6


def _delays_seconds(samples: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        directory, url = Path(scratch), f"http://127.0.0.1:{(port := free_port())}"
        serve = Process(
            [*THROTTLEWATCH, "serve", "--port", port], directory / "log", port=port, env=TOKENS, cwd=scratch
        )
        shop = Server(GUNICORN, directory / "shop", env=TOKENS, events=url, policies=POLICIES)
        with serve, api(url, TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]) as admin:
            _store_blocks(directory / "throttlewatch-data")
            with shop, ThreadPoolExecutor(4) as pool:
                shop.workers(4)
                wait_for(lambda: len(admin.get("/api/overrides?limit=1").json()[0]["applied_by"]) == 4, "4 workers")
                firsts, lasts = [], []
                for n in range(samples):
                    time.sleep(random.random())
                    order = {"action": "block", "client": f"sample-{n}", "duration": "1h", "reason": "a benchmark"}
                    began, felt = time.monotonic(), {}
                    admin.post("/api/overrides", json=order).raise_for_status()
                    while len(felt) < 4:
                        for status, pid in pool.map(shop.get, [f"/hit/p/sample-{n}"] * 8):
                            if status == 403:
                                felt.setdefault(pid, time.monotonic() - began)
                        time.sleep(0.02)
                    firsts.append(min(felt.values()))
                    lasts.append(max(felt.values()))
                searches = ["", "page=1000", "q=11.3.2.1", "q=nobody", "caller_name=11.3.2.1"]
                pages = [admin.get(f"/panels/overrides?{each}").raise_for_status().elapsed for each in searches]
    return max(firsts), max(lasts), max(pages).total_seconds()


def _store_blocks(data: Path) -> None:
    now, state = datetime.now(UTC), AlertSettings().open_state_in(data)
    block = to_override(OverrideRequest("block", "a benchmark", ip=_address(0), duration="1h"), "admin", now)
    with state.writing() as db:
        overrides.add(db, [replace(block, id=f"{n:016x}", ip=_address(n)) for n in range(BLOCKS)], now)
    state.close()
