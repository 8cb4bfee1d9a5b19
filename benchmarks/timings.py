"""Times every command, endpoint and page on a small and a large input: `python -m benchmarks.timings [small]`.

A command is a whole process, and a page is loaded in Chromium until every panel is drawn. Pages and endpoints cover
all the stored time. Each figure is the best of three, or the only run of what takes over three seconds or writes.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from benchmarks.bench_logs import write_log
from benchmarks.corpus import fill
from benchmarks.event_stream import stream
from tests.support.browser import chromium, settled, visit
from tests.support.pipeline import TOKENS, api, webhook
from tests.support.services import ROOT, THROTTLEWATCH, Process, free_port, wait_for
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.events import encode_lines

# Rejections, days, clients, and lines in a file.
SIZES = {"small": (30_000, 2, 400, 4_000), "large": (15_000_000, 45, 350_000, 1_500_000)}
QUERY = "SELECT client, count() AS n FROM rejections GROUP BY client ORDER BY n DESC LIMIT 20"
BARE_ENGINE = "import chdb; chdb.connect('bare').query('SELECT 1')"
# Each minute, two workers report on three policies.
DEMAND = """
INSERT INTO demand (source, seq, ts, service, seconds, policy, algorithm, `limit`, period, burst, key_kind, enforced,
    requests, keys, peaks, asked)
WITH arrayDistinct(arrayMap(n -> toUInt64(pow({clients:UInt64}, cityHash64(number, n) / pow(2, 64))),
    range({listed:UInt64}))) AS ranks,
    arrayMap(rank -> 1 + cityHash64(number, rank) % (5 + intDiv(300, rank)), ranks) AS n
SELECT toString(number % 2), number, toStartOfMinute(now()) - 60 * intDiv(number, 6), 'api', 60,
    ['api', 'login', 'search'][1 + number % 3], 'sliding_window', 100, 60, 100, 'client', true, arraySum(n),
    arrayMap(rank -> concat('client-', toString(rank)), ranks), n, n
FROM numbers({minutes:UInt64} * 6)
"""
READING = (
    "--help",
    "import --help",
    "check limits.yaml",
    "advise",
    "advise access.log",
    "alerts backtest",
    "alerts list",
    "alerts rules",
    "alerts silences",
    "alerts test timelines.yaml",
    "alerts send-test soc",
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
PANELS = (
    "summary timeline breakdown offenders addresses waits notices choices deny-list events alerts firing silences "
    "rules backtest schema examples pipeline lag dead-letters storage tuning"
)
PAGES = "/ /offenders /offender?client=client-1 /events /events?q=account-77 /alerts /rules /tuning /sql /health"

Timing = tuple[str, float]


def best(work: Callable[[], object], runs: int = 3) -> float:
    seconds: list[float] = []
    while len(seconds) < runs and sum(seconds) < 3:
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return min(seconds)


def commands(directory: Path) -> Iterator[Timing]:
    def timed(*command: object, runs: int = 3) -> float:
        return best(lambda: subprocess.run(list(command), cwd=directory, check=True, capture_output=True), runs)

    yield "Floor: Python starts", timed(sys.executable, "-c", "")
    yield "Floor: Python starts, and bare chDB answers", timed(sys.executable, "-c", BARE_ENGINE)
    yield "`sql`, top clients", timed(*THROTTLEWATCH, "sql", QUERY)
    for line in READING:
        yield f"`{line}`", timed(*THROTTLEWATCH, *line.split())
    for line in WRITING:
        yield f"`{line.partition(' --data')[0]}`", timed(*THROTTLEWATCH, *line.split(), runs=1)
    port, started = free_port(), time.perf_counter()
    command = [*THROTTLEWATCH, "serve", "--port", port, "--data", "a"]
    with Process(command, directory / "a.log", port=port, env=TOKENS, cwd=directory) as server:
        wait_for(lambda: "is running" in server.output())
        yield "`serve`, until it is running", time.perf_counter() - started
        wait_for((directory / "a" / "alerts.sqlite").exists)
        silence = ["alerts", "silence", "client=x", "--for", "1h", "--reason", "x", "--data", "a"]
        yield "`alerts silence`, beside `serve`", timed(*THROTTLEWATCH, *silence)
        yield "`serve`, from SIGTERM to exit", best(server.stop, 1)


def served(directory: Path, days: int) -> Iterator[Timing]:
    """The scheduler is left out: it would take the whole corpus for news, and catch up on it meanwhile."""
    port = free_port()
    url, span = f"http://127.0.0.1:{port}", f"range={days}d"
    command = [*THROTTLEWATCH, "serve", "--port", port, "--only", "ingest", "--only", "dashboard"]
    with (
        Process(command, directory / "serve.log", port=port, env=TOKENS, cwd=directory),
        api(url, TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]) as client,
    ):
        wait_for(lambda: client.get("/healthz").is_success)

        def timed(method: str, path: str, body: str | bytes = b"", runs: int = 3) -> float:
            return best(lambda: client.request(method, path, content=body).raise_for_status(), runs)

        yield (
            "`sql`, top clients, beside `serve`",
            best(lambda: subprocess.check_output([*THROTTLEWATCH, "sql", QUERY], cwd=directory)),
        )
        yield "`POST /api/sql`, top clients", timed("POST", "/api/sql", QUERY)
        for path in (
            "/healthz",
            "/metrics",
            "/api/alerts",
            "/api/silences",
            "/api/offenders.csv",
            "/api/deny-list.conf",
        ):
            yield f"`GET {path}`", timed("GET", f"{path}?{span}")
        for panel in PANELS.split():
            yield f"Panel `{panel}`", timed("GET", f"/api/panels/{panel}?{span}")
        for panel in ("profile", "facet"):
            yield (
                f"Panel `{panel}`, of the worst client",
                timed("GET", f"/api/panels/{panel}?{span}&client=client-1&by=ip"),
            )
        with chromium() as browser, visit(browser, f"{url}/login#token={TOKENS['THROTTLEWATCH_VIEWER_TOKEN']}") as page:
            page.set_default_timeout(120_000)
            for path in PAGES.split():
                address = f"{path}{'&' if '?' in path else '?'}{span}&refresh=off"
                yield f"Page `{path}`", best(lambda address=address: (page.goto(address), settled(page)))
        yield (
            "`POST /api/events`, 1,000 events",
            timed("POST", "/api/events", encode_lines(islice(stream("post", 3), 1000)), 1),
        )


def measure(rejections: int, days: int, clients: int, lines: int) -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as scratch, webhook() as (hook, _):
        directory = Path(scratch)
        with EventStore(directory / "throttlewatch-data") as store:
            fill(store, rejections, days, clients, datetime.now(UTC))
            store.command(
                DEMAND, {"minutes": min(days, 7) * 1440, "clients": clients, "listed": min(500, clients // 20)}
            )
        write_log(directory / "access.log", lines, seed=2, per_second=lines // 40_000 + 1)
        (directory / "events.jsonl").write_bytes(encode_lines(islice(stream("file", 2), lines)))
        for name, source in (("limits", "web-app"), ("strict", "public-api"), ("timelines", "alerts/shipped-test")):
            (directory / f"{name}.yaml").write_bytes((ROOT / "examples" / f"{source}.yaml").read_bytes())
        (directory / "throttlewatch.yaml").write_text(json.dumps({"receivers": {"soc": {"webhook": hook}}}))
        yield from commands(directory)
        yield from served(directory, days)


if __name__ == "__main__":
    sizes, table = sys.argv[1:] or list(SIZES), {}
    for size in sizes:
        for what, seconds in measure(*SIZES[size]):
            print(f"{size}: {what}: {seconds:.3f} s", file=sys.stderr)
            table.setdefault(what, []).append(f"{seconds * 1000:,.0f}")
    print(f"| Milliseconds | {' | '.join(sizes)} |\n|---{'|--:' * len(sizes)}|")
    for what, cells in table.items():
        print(f"| {what} | {' | '.join(cells)} |")
