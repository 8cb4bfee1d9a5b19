"""The how-to on plans, under four real workers, through an upgrade of a plan and a restart, to Monday's report."""

import json
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from datetime import UTC, datetime

import httpx
import pytest
import yaml

from tests.alerts.conftest import inbox  # noqa: F401
from tests.reports.conftest import Scheduler
from tests.reports.test_delivery import attached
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


def test_usage_equals_the_application_s_own_tally(tmp_path, store, counters, inbox):  # noqa: F811
    how_to, events = page("how-to/plans-and-token-budgets.md"), tmp_path / "events.jsonl"
    files = {"limits.yaml": blocks(how_to, "yaml")[0], "main.py": blocks(how_to, "python")[0], "backend.py": BACKEND}
    for name, text in (
        files | {"ann": "free", "bob": "Pro", "cat": "enterprise", "dan": "free", "eve": "free"}
    ).items():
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
            assert (chat("dan", 500)[0], chat("eve", 799)[0]) == (200, 200)
            list(pool.map(chat, ["bob", "cat"] * 12, range(1, 25), ["end", "fail", "hang"] * 8))
        with serving():
            assert chat("ann", 1)[0] == 429
            (tmp_path / "ann").write_text("pro")
            assert chat("ann", 50) == (200, 100_000 - 1200 - 200)
            assert chat("dan", 300)[0] == 200
            assert chat("bob", 0) == (200, 100_000 - (tmp_path / "tally").read_text().count("bob") - 200)

    EventWriter(store).write_lines(events.read_bytes(), "live", "events")
    tally = Counter((tmp_path / "tally").read_text().split())
    assert set(store.query(blocks(how_to, "sql")[0])) == {
        ("ann", "pro", tally["ann"], 4),
        ("bob", "pro", tally["bob"], 0),
        ("cat", "enterprise", tally["cat"], 0),
        ("dan", "free", 800, 0),
        ("eve", "free", 799, 0),
    }

    # The same use on a fixed Friday, since the next Monday may be in another month.
    used = [event for event in map(json.loads, events.read_bytes().splitlines()) if event["type"] == "usage"]
    shift = datetime(2026, 6, 5, tzinfo=UTC) - datetime.fromisoformat(used[0]["ts"])
    for event in used:
        event.update(source=f"june-{event['source']}", ts=(datetime.fromisoformat(event["ts"]) + shift).isoformat())
    EventWriter(store).write_lines("\n".join(map(json.dumps, used)).encode(), "live", "June")
    server = yaml.safe_load(blocks(how_to, "yaml")[1]) | {"receivers": {"mail": {"apprise": inbox.url}}}
    scheduler = Scheduler(store, "", None)
    scheduler.start("2026-06-05T12:00Z", **server)
    scheduler.run("2026-06-08T06:59Z", "2026-06-08T07:00Z", "2026-06-08T07:01Z")
    scheduler.stop()
    [(_, message)] = inbox
    assert [row[:5] for row in attached(message)["weekly-2026-06-08-customers-near-their-quota.csv"][1:]] == [
        ["dan", "free", "assistant/tokens", "800", "1000"]
    ]
    assert ">dan<" in message.get_body().get_content()
