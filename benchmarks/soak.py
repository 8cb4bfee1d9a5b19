"""A soak: `python -m benchmarks.soak [MINUTES]`. It fails unless every count agrees.

wrk loads a FastAPI application (two uvicorn workers, Redis, events over HTTP) on loopback, with every second request
refused, while Chromium keeps the overview open. In its last two seconds wrk asks only for what is admitted, so no
refusal is in flight, unseen, when it stops.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from fastapi import FastAPI

from tests.support.browser import chromium, visit
from tests.support.pipeline import TOKENS, api, rows
from tests.support.services import ROOT, THROTTLEWATCH, Process, free_port, redis_server, wait_for
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.limiter import Limiter, RateLimitMiddleware

SCRIPT = """
local threads, count = {}, 0
refused, admitted = 0, 0
function setup(thread) table.insert(threads, thread) end
function init(arguments) last_refusal = os.time() + arguments[1] - 2 end
function request()
  count = count + 1
  local path = count % 2 == 0 and os.time() < last_refusal and "/closed" or "/open"
  return wrk.format("GET", path, {["X-Forwarded-For"] = string.format("2001:db8:%x::1", math.random(2000))})
end
function response(status)
  if status == 429 then refused = refused + 1 elseif status == 200 then admitted = admitted + 1 end
end
function done() print("counts", threads[1]:get("admitted"), threads[1]:get("refused")) end
"""


def application() -> FastAPI:
    app = FastAPI()
    app.add_middleware(RateLimitMiddleware, limiter=Limiter.from_file("limits.yaml"))

    @app.get("/open")
    @app.get("/closed")
    async def page() -> str:
        return "ok"

    return app


def usage(pid: int) -> tuple[int, int, int]:
    """Megabytes, threads and open files, of a process and its children."""
    process = Path("/proc", str(pid))
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    own = int(status["VmRSS"].split()[0]) // 1024, int(status["Threads"]), len(list((process / "fd").iterdir()))
    children = (process / "task" / str(pid) / "children").read_text().split()
    return tuple(map(sum, zip(own, *(usage(int(child)) for child in children), strict=True)))


def soak(minutes: int, directory: Path, running: ExitStack) -> None:
    port, app_port, seconds = free_port(), free_port(), 60 * minutes
    url, redis = f"http://127.0.0.1:{port}", running.enter_context(redis_server(directory))
    policies = {
        "open": {"match": {"path": "/open"}, "key": "ip", "algorithm": "token_bucket", "limit": "100000/second"},
        "closed": {"match": {"path": "/closed"}, "key": "ip", "algorithm": "fixed_window", "limit": "1/minute"},
    }
    limits = {"events": url, "store": redis.url, "trusted_proxies": ["127.0.0.1"], "policies": policies}
    (directory / "limits.yaml").write_text(json.dumps(limits))
    (directory / "load.lua").write_text(SCRIPT)

    def start(name: str, command: list[object], port: int) -> Process:
        env = {**TOKENS, "XDG_STATE_HOME": str(directory), "PYTHONPATH": str(ROOT)}
        process = Process([*command, "--port", port], directory / f"{name}.log", port=port, env=env, cwd=directory)
        return running.enter_context(process)

    server = start("serve", [*THROTTLEWATCH, "serve", "--data", "data"], port)
    client = running.enter_context(api(url))
    client.get("/healthz").raise_for_status()
    uvicorn = [sys.executable, "-m", "uvicorn", "--factory", "--workers", 2, "--no-access-log", "--no-proxy-headers"]
    app = start("app", [*uvicorn, "benchmarks.soak:application"], app_port)
    wait_for(lambda: app.output().count("startup complete") == 2, "the workers")
    store = running.enter_context(EventStore(directory / "data"))
    link = f"{url}/login#token={TOKENS['THROTTLEWATCH_VIEWER_TOKEN']}"
    page = running.enter_context(visit(running.enter_context(chromium()), link))

    options = ["-t1", "-c16", f"-d{seconds}s", "--timeout", "60s", "-s", directory / "load.lua"]
    command = ["wrk", *options, f"http://127.0.0.1:{app_port}", "--", str(seconds)]
    load, started = running.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True)), time.time()
    print(
        "| Minute | Rejections | serve: MB | threads | files | app: MB | threads | files | Parts |\n" + "|--:" * 9 + "|"
    )
    for minute in range(1, minutes + 1):
        page.wait_for_timeout(1000 * max(0, started + 60 * minute - 1 - time.time()))
        stored = store.value("SELECT count() FROM rejections")
        parts = store.value("SELECT count() FROM system.parts WHERE active")
        cells = (minute, stored, *usage(server.popen.pid), *usage(app.popen.pid), parts)
        print("".join(f"| {cell:,} " for cell in cells) + "|", flush=True)
    report = load.communicate()[0]
    admitted, refused = map(int, re.search(r"counts\t(\d+)\t(\d+)", report).groups())
    app.stop(60)
    wait_for(lambda: rows(client, "SELECT count() FROM heartbeats WHERE final") == [[2]], "the last events", 300)
    [counts] = rows(client, "SELECT (SELECT count() FROM rejections), (SELECT sum(rejected) FROM traffic)")
    print(report, server.output()[-2000:], app.output()[-2000:], file=sys.stderr)
    print(f"\nwrk saw {admitted:,} admitted and {refused:,} refused; rejections {counts[0]:,}; snapshots {counts[1]:,}")
    if counts != [refused, refused]:
        sys.exit("the counts differ")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        soak(int(sys.argv[1]) if sys.argv[1:] else 20, Path(scratch), stack)
