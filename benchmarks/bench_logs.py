"""`import` against GoAccess, and `replay` against a plain script and the last release, on the same access log.

Each is a whole command in a process of its own, timed from start to exit, so ours includes starting ClickHouse and
storing everything durably in a new directory. The log is generated: 200 requests a second, slightly out of order, from
20,000 addresses of very unequal weight to 40 routes, most with an id or a query; 2% have status 429.

The smaller log is also imported as nginx's JSON, and wrapped by Docker, CRI and syslog.

GoAccess is told each format, must read every line, and writes a JSON report. The script uses `re`, `strptime` and
`limits`; it neither sorts the log nor stores anything. Memory is the peak resident size at the larger size, against a
quarter more than at the smaller. At two million combined lines each is the better of two runs.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import accumulate
from pathlib import Path

from benchmarks import release
from benchmarks.table import Row

START = datetime(2026, 3, 2, tzinfo=UTC).timestamp()
POLICY = "policies: {all: {algorithm: fixed_window, limit: 100/minute, key: ip}}"
AGENTS = (
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0.0.0 Safari/537.36",
    "Mozilla/5.0 (iPhone; CPU iPhone OS 18_5 like Mac OS X) AppleWebKit/605.1.15 (KHTML, like Gecko) Safari/604.1",
    "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "python-requests/2.32.3",
)
SCRIPT = r"""
import re, sys, types
from datetime import datetime
import limits, limits.storage.memory

line_format = re.compile(r'(\S+) \S+ (\S+) \[([^]]+)\] "(\S+) (\S+)[^"]*" (\d+) ')
now = refused = 0
limits.storage.memory.time = types.SimpleNamespace(time=lambda: now)
limiter = limits.strategies.FixedWindowRateLimiter(limits.storage.MemoryStorage())
limit = limits.parse("100/minute")
for line in open(sys.argv[1]):
    address, user, time, method, path, status = line_format.match(line).groups()
    now = datetime.strptime(time, "%d/%b/%Y:%H:%M:%S %z").timestamp()
    refused += not limiter.hit(limit, address)
print(refused)
"""


COMBINED = '%h %^[%d:%t %^] "%r" %s %b "%R" "%u"'
JSON_KEYS = {
    "remote_addr": "%h",
    "time_local": "%d:%t %^",
    "request": "%r",
    "status": "%s",
    "body_bytes_sent": "%b",
    "http_referer": "%R",
    "http_user_agent": "%u",
}
_parts = re.compile(r'(\S+) - - \[(.+?)\] "(.+?)" (\d+) (\d+) "(.*?)" "(.*)"').match
_json = json.JSONEncoder(separators=(",", ":")).encode
NOW = "2026-03-02T00:00:00.123456789Z"
FORMS = {
    "JSON": (lambda line: _json(dict(zip(JSON_KEYS, _parts(line).groups(), strict=True))) + "\n", _json(JSON_KEYS)),
    "Docker": (
        lambda line: _json({"log": line, "stream": "stdout", "time": NOW}) + "\n",
        _json({"log": COMBINED.replace('"', '\\"')}),
    ),
    "CRI": (lambda line: f"{NOW} stdout F {line}", f"%^ %^ %^ {COMBINED}"),
    "syslog": (lambda line: f"Mar 12 00:00:00 web1 nginx: {line}", f"%^ %^ %^ %^ %^ {COMBINED}"),
}
"""How each form writes a combined line, and GoAccess's format for it."""


def write_log(path: Path, lines: int, seed: int = 1, per_second: int = 200) -> None:
    chance = random.Random(seed)
    addresses = [f"198.18.{number >> 8}.{number & 255}" for number in range(20_000)]
    callers = chance.choices(addresses, cum_weights=_unequal(len(addresses), 0.8), k=200_000)
    routes = [f"/shop/part{number}{('', '/{}', '/{}/reviews', '?page={}')[number % 4]}" for number in range(40)]
    ids = chance.choices(range(5_000), cum_weights=_unequal(5_000, 1), k=200_000)
    requests = [
        f'"{chance.choice(("GET", "GET", "GET", "POST"))} {route.format(number)} HTTP/1.1" '
        f"{chance.choices((200, 304, 404, 429), (88, 7, 3, 2))[0]} {chance.randrange(200, 90_000)} "
        f'"https://shop.example/" "{chance.choice(AGENTS)}"\n'
        for route, number in zip(chance.choices(routes, cum_weights=_unequal(40, 1), k=len(ids)), ids, strict=True)
    ]
    with path.open("w") as file:
        for second in range(lines // per_second):
            times = [f"{datetime.fromtimestamp(START + second - late, UTC):%d/%b/%Y:%T %z}" for late in (0, 0, 0, 2)]
            parts = (chance.choices(choices, k=per_second) for choices in (callers, times, requests))
            file.writelines([f"{who} - - [{when}] {what}" for who, when, what in zip(*parts, strict=True)])


def _unequal(count: int, steepness: float) -> list[float]:
    return list(accumulate(rank**-steepness for rank in range(1, count + 1)))


def measure(*command: object) -> tuple[float, float]:
    """Seconds and peak megabytes."""
    os.sync()  # Or our first flush would wait for the log that was just generated.
    started = time.perf_counter()
    with subprocess.Popen([str(part) for part in command], stdin=subprocess.DEVNULL, stdout=sys.stderr) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command[:4]} failed")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def goaccess(log: Path, format: str) -> tuple[object, ...]:
    formats = f"--log-format={format}", "--date-format=%d/%b/%Y", "--time-format=%T"
    return "goaccess", "-f", log, *formats, "--no-progress", "-o", log.with_name("report.json")


def other_forms(log: Path, lines: int, size: str) -> Iterator[Row]:
    rewritten, data = log.with_name("rewritten.log"), log.with_name("other-data")
    for form, (rewrite, format) in FORMS.items():
        with log.open() as source, rewritten.open("w") as target:
            target.writelines(map(rewrite, source))
        ours, _ = measure(sys.executable, "-m", "throttlewatch", "import", rewritten, "--data", data)
        shutil.rmtree(data)
        theirs, _ = measure(*goaccess(rewritten, format))
        if json.loads(log.with_name("report.json").read_text())["general"]["valid_requests"] != lines:
            raise SystemExit(f"GoAccess did not read the whole {form} log")
        yield Row(f"`import`, {form}, {size}", ours, theirs, "s", "GoAccess", 2)


def run(quick: bool) -> Iterator[Row]:
    if not shutil.which("goaccess"):
        sys.exit("the logs suite needs GoAccess: apt-get install goaccess")
    sizes = (600_000,) if quick else (2_000_000, 10_000_000)
    ours = sys.executable, "-m", "throttlewatch"
    memory_bounds = {}
    for lines in sizes:
        with tempfile.TemporaryDirectory() as name:
            log, policy, size = Path(name, "access.log"), Path(name, "limits.yaml"), f"{lines / 1e6:g}M lines"
            write_log(log, lines)
            policy.write_text(POLICY)
            runs, data = 2 if lines == 2_000_000 else 1, Path(name, "data")

            def best(*command: object, runs: int = runs, data: Path = data) -> tuple[float, float]:
                return min(shutil.rmtree(data, ignore_errors=True) or measure(*command) for _ in range(runs))

            imported = best(*ours, "import", log, "--data", data)
            theirs, _ = best(*goaccess(log, COMBINED))
            yield Row(f"`import`, {size}", imported[0], theirs, "s", "GoAccess", None if quick else 6)
            if lines == sizes[0]:
                yield from other_forms(log, lines, size)

            replayed = best(*ours, "replay", log, "--policy", policy, "--data", data)
            script, _ = best(sys.executable, "-c", SCRIPT, log)
            yield Row(f"`replay`, {size}", replayed[0], script, "s", "`re`, `strptime` and `limits`", 2)
            released, _ = release.command(release.checkout(), "replay", log, "--policy", policy, "--data", data)
            yield Row(f"`replay`, {size}", replayed[0], released, "s", release.NAME, 3)

        for command, (_, megabytes) in ("import", imported), ("replay", replayed):
            if command in memory_bounds:
                yield Row(f"`{command}` memory, {size}", megabytes, memory_bounds[command], "MB", "bound", 1)
            memory_bounds[command] = megabytes * 1.25
