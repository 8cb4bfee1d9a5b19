"""A running `serve`: its start and stop, its endpoints and its pages."""

import re
import time
from collections.abc import Generator, Iterator
from datetime import UTC, datetime
from itertools import chain, islice, product
from pathlib import Path

import httpx

from benchmarks.event_stream import stream
from benchmarks.timings import QUERY, Timing, best, commands
from tests.support.browser import chromium, settled, visit
from tests.support.events import rejection
from tests.support.pipeline import TOKENS, api
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from tests.support.traces import CURRENT, JSON, PROTOBUF, encoded, span
from throttlewatch.alerts.evaluation.progress import load_progress
from throttlewatch.alerts.settings import AlertSettings
from throttlewatch.events import encode_lines
from throttlewatch.overrides.api import MOST_AT_ONCE

ADMIN_TOKEN, INGEST_TOKEN = TOKENS["THROTTLEWATCH_ADMIN_TOKEN"], TOKENS["THROTTLEWATCH_INGEST_TOKEN"]
READS = (
    "/healthz /readyz /metrics /api/alerts /api/alerts/{alert} /api/alerts/{alert}/report.md /api/silences "
    "/api/offenders.csv /api/deny-list.conf /api/overrides /api/blocks.txt /api/blocks.conf /api/tokens /api/sessions "
    "/api/panels/backtest /api/panels/deny-list /api/incidents /api/incidents/{incident} /api/changes /api/quotas.csv"
)
PAGES = (
    "/ /?service=shop /?target=account-7 /offenders /caller?name=client-1 /events /events?q=account-77 "
    "/customers?q=client-77 /customers /alerts /alerts/{alert} /overrides /rules /tuning /sql /health "
    "/audit /people /incidents /incidents/{incident}"
)
FORM = "/overrides/new?alert={alert}"


def _block(number: int) -> dict[str, str]:
    return {"action": "block", "ip": f"2001:db8:f:{number:x}::/64", "duration": "4h", "reason": "timing"}


def _has_caught_up(directory: Path) -> bool:
    with AlertSettings().open_state_in(directory / "throttlewatch-data") as state, state.reading() as db:
        progress = load_progress(db)
    time.sleep(0.5)
    return bool(progress.evaluated_at_ms) and not any(rule.backlog for rule in progress.rules.values())


def _make_work(admin: httpx.Client, sender: httpx.Client, blocks: int) -> dict[str, str]:
    """A firing alert on the worst client, a silence and many blocks. Returns an id of each kind."""
    now = datetime.now(UTC)
    attack = [rejection(ts=now, client="client-1", service="api") for _ in range(200)]
    sender.post("/api/events", content=encode_lines(attack)).raise_for_status()

    def firing() -> list[dict]:
        found = admin.get("/api/alerts?state=firing&client=client-1").raise_for_status().json()
        return [alert for alert in found if alert["labels"].get("client") == "client-1"]

    for first in range(0, blocks, MOST_AT_ONCE):
        orders = [_block(number) for number in range(first, min(blocks, first + MOST_AT_ONCE))]
        made = admin.post("/api/overrides", json=orders).raise_for_status().json()
    silence = admin.post("/api/silences", json={"matchers": {"client": "y"}, "duration": "1h", "reason": "timing"})
    alert = wait_for(firing)[0]
    return {
        "alert": alert["id"],
        "incident": alert["incident"],
        "silence": silence.json()["id"],
        "override": made[0]["id"],
    }


def _ranged(path: str, days: int, ids: dict[str, str]) -> tuple[str, str]:
    """As the table names it, and as it is asked for."""
    address = f"{path.format_map(ids)}{'&' if '?' in path else '?'}range={days}d&refresh=off"
    return path.format_map(dict.fromkeys(ids, "ID")), address


def _endpoints(
    admin: httpx.Client, sender: httpx.Client, days: int, ids: dict[str, str]
) -> Iterator[tuple[str, float]]:
    def timed(method: str, path: str, client: httpx.Client = admin, runs: int = 3, **body: object) -> float:
        return best(lambda: client.request(method, path, **body).raise_for_status(), runs)

    for path in READS.split():
        name, address = _ranged(path, days, ids)
        yield f"`GET {name}`", timed("GET", address)
    yield "`GET /api/overrides/feed`, all of it", timed("GET", "/api/overrides/feed?service=api", sender, 1)
    yield "`POST /api/sql`, top clients", timed("POST", "/api/sql", content=QUERY)
    yield "`POST /clickhouse`, top clients", timed("POST", "/clickhouse", auth=("default", ADMIN_TOKEN), content=QUERY)
    network = _block(0) | {"ip": "198.18.7.0/24"}
    yield "`POST /api/overrides/preview`, a /24", timed("POST", "/api/overrides/preview", json=network)
    yield "`POST /api/overrides`, a /24", timed("POST", "/api/overrides", runs=1, json=network)
    events = encode_lines(islice(stream("post", 3), 1000))
    yield "`POST /api/events`, 1,000 events", timed("POST", "/api/events", sender, 1, content=events)
    yield "`POST /api/changes`", timed("POST", "/api/changes", runs=1, json={"text": "deployed"})
    key = {"X-Api-Key": admin.post("/api/tokens", json={"name": "edge", "role": "bouncer"}).json()["token"]}
    for query in ("?startup=true", ""):
        yield f"`GET /v1/decisions/stream{query}`", timed("GET", f"/v1/decisions/stream{query}", headers=key)
    for kind, count in product((PROTOBUF, JSON), (500, 5000)):
        statuses = ({"http.response.status_code": 200 if number % 50 else 429} for number in range(count))
        body = encoded([span(CURRENT | status, startTimeUnixNano=time.time_ns()) for status in statuses], kind)
        seconds = timed("POST", "/v1/traces", sender, 1, content=body, headers={"Content-Type": kind})
        yield f"`POST /v1/traces`, {count:,} spans as {kind}", seconds


def _pages(url: str, days: int, ids: dict[str, str]) -> Iterator[tuple[str, float]]:
    with chromium() as browser, visit(browser, f"{url}/login#token={ADMIN_TOKEN}") as page:
        page.set_default_timeout(120_000)
        for path in PAGES.split():
            name, address = _ranged(path, days, ids)
            yield f"Page `{name}`", best(lambda address=address: (page.goto(address), settled(page)))
        name, address = _ranged(FORM, days, ids)
        yield f"Page `{name}`", best(lambda: page.goto(address))


def _peak_megabytes(server: Process) -> float:
    """Since the last call."""
    process = Path("/proc", str(server.popen.pid))
    kilobytes = int(re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0])
    (process / "clear_refs").write_text("5")
    return kilobytes / 1024


def served(directory: Path, days: int, blocks: int) -> Generator[Timing, None, dict[str, str]]:
    """Returns the ids of `_make_work`."""
    port, started = free_port(), time.perf_counter()
    url, command = f"http://127.0.0.1:{port}", [*THROTTLEWATCH, "serve", "--port", port]
    with (
        Process(command, directory / "serve.log", port=port, env=TOKENS, cwd=directory) as server,
        api(url, ADMIN_TOKEN) as admin,
        api(url, INGEST_TOKEN) as sender,
    ):
        wait_for(lambda: admin.get("/readyz").is_success)
        yield "`serve`, until it is ready", time.perf_counter() - started, _peak_megabytes(server)
        wait_for(lambda: _has_caught_up(directory), "the rules to be evaluated", 1800)
        yield "`serve`, until it has judged all that is stored", time.perf_counter() - started, _peak_megabytes(server)
        ids = _make_work(admin, sender, blocks)
        for what, seconds in chain(_endpoints(admin, sender, days, ids), _pages(url, days, ids)):
            yield what, seconds, _peak_megabytes(server)
        yield from commands.beside_serve(directory, ids)
        megabytes = _peak_megabytes(server)
        yield "`serve`, from SIGTERM to exit", best(server.stop, 1), megabytes
    return ids
