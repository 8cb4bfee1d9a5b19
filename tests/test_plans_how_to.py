"""The how-to on plans, under four real workers, through an upgrade of a plan and a restart."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import httpx
import pytest

from tests.support.manual import blocks, page
from tests.support.services import Process, free_port, redis_server
from tests.support.variants import long
from throttlewatch.analytics.writing.writer import EventWriter

BACKEND = """
import asyncio, pathlib, types

async def find_customer(key):
    return types.SimpleNamespace(name=key, plan=pathlib.Path(key).read_text(), limits=None)

async def generate(prompt):
    name, words, ending = prompt.split()
    for _ in range(int(words)):
        with open("tally", "a") as tally:
            tally.write(name + " ")
        yield "word "
    if ending == "fail":
        raise ConnectionError
    if ending == "hang":
        await asyncio.sleep(600)
"""


@pytest.fixture(params=["host", *long("redis")])
def counters(request, tmp_path):
    with redis_server(tmp_path) if request.param == "redis" else nullcontext() as server:
        yield server and server.url


def test_usage_equals_the_application_s_own_tally(tmp_path, store, counters):
    how_to, events = page("how-to/plans-and-token-budgets.md"), tmp_path / "events.jsonl"
    files = {"limits.yaml": blocks(how_to, "yaml")[0], "main.py": blocks(how_to, "python")[0], "backend.py": BACKEND}
    for name, text in (files | {"ann": "free", "bob": "Pro", "cat": "enterprise"}).items():
        (tmp_path / name).write_text(text)
    settings = {"EVENTS": str(events), "STORE_TIMEOUT": "30"}
    settings |= {"STORE": counters} if counters else {}
    env = {f"THROTTLEWATCH_LIMITS__{key}": value for key, value in settings.items()}

    @contextmanager
    def serving():
        command = f"-m tests.support.preloaded gunicorn -k uvicorn.workers.UvicornWorker --preload -b 127.0.0.1:{port}"
        if counters:  # Its workers each take a second to start.
            command = f"-m tests.support.preloaded uvicorn --port {port}"
        command = [sys.executable, *command.split(), "--workers", 4, "main:app"]
        with Process(command, tmp_path / "server.log", port=port, env=env, cwd=tmp_path) as server:
            yield
            server.stop(60)

    def chat(name, words, ending="end"):
        with client.stream("GET", f"/chat?prompt={name} {words} {ending}", headers={"x-api-key": name}) as reply:
            if ending == "end":
                reply.read()
            else:
                next(reply.iter_raw())
            return reply.status_code, int(
                reply.headers.get("ratelimit", "").partition('"tokens";r=')[2].partition(";")[0] or -1
            )

    port, options = free_port(), {"headers": {"connection": "close"}, "timeout": 60, "trust_env": False}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as client, ThreadPoolExecutor(6) as pool:
        with serving():
            assert [chat("ann", 600)[0] for _ in range(5)] == [200, 200, 429, 429, 429]
            list(pool.map(chat, ["bob", "cat"] * 12, range(1, 25), ["end", "fail", "hang"] * 8))
        with serving():
            assert chat("ann", 1)[0] == 429
            (tmp_path / "ann").write_text("pro")
            assert chat("ann", 50) == (200, 100_000 - 1200 - 200)
            assert chat("bob", 0) == (200, 100_000 - (tmp_path / "tally").read_text().count("bob") - 200)

    EventWriter(store).write_lines(events.read_bytes(), "live", "events")
    tally = Counter((tmp_path / "tally").read_text().split())
    assert set(store.query(blocks(how_to, "sql")[0])) == {
        ("ann", "pro", tally["ann"], 4),
        ("bob", "pro", tally["bob"], 0),
        ("cat", "enterprise", tally["cat"], 0),
    }
