"""Children that end without running `atexit` still report all that they decided."""

import subprocess
import sys

import pytest

from tests.support.limiter import Collector
from tests.support.services import Process, wait_for
from throttlewatch.events import Heartbeat

TASKS = """
from throttlewatch.limiter import Limiter

limiter = Limiter({"events": "events.jsonl", "policies": {"p": {"limit": "1/day"}}})

def work(key):
    for _ in range(3):
        limiter.hit("p", key)
"""
CELERY = """
from celery import Celery, signals

app = Celery(broker={broker!r})
task = app.task(work)

@signals.worker_ready.connect
def begin(**_):
    for key in "ab":
        task.delay(key)
"""
CHILDREN = {
    "Pool": """
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(work, "ab")
    pool.close()
    pool.join()
""",
    "ProcessPoolExecutor": """
with concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
    list(pool.map(work, "ab"))
""",
    "os._exit": """
for key in "ab":
    if not (pid := os.fork()):
        with limiter:
            work(key)
        os._exit(0)
    os.waitpid(pid, 0)
""",
}


def assert_all_was_reported(directory):
    stored = Collector(directory / "events.jsonl")
    assert sorted(event.key for event in stored.rejections) == ["a", "a", "b", "b"]
    assert stored.counts().get(("p", "p")) == (6, 4, 0)
    assert {event.source for event in stored.rejections} <= {beat.source for beat in stored.of(Heartbeat) if beat.final}


@pytest.mark.parametrize("children", CHILDREN.values(), ids=CHILDREN)
def test_a_child_that_ends_as_the_manual_says_loses_nothing(tmp_path, children):
    script = f"import concurrent.futures, multiprocessing, os\n{TASKS}{children}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_all_was_reported(tmp_path)


@pytest.mark.long
def test_celery_s_children_lose_nothing_when_they_are_recycled(tmp_path, redis_url):
    (tmp_path / "tasks.py").write_text(TASKS + CELERY.format(broker=f"{redis_url}/1"))
    options = ["--concurrency=2", "--max-tasks-per-child=1", "--loglevel=info", "--without-mingle", "--without-gossip"]
    with Process(
        [sys.executable, "-m", "celery", "-A", "tasks", "worker", *options], tmp_path / "log", cwd=tmp_path
    ) as worker:
        wait_for(lambda: worker.output().count("succeeded") == 2, "both tasks", timeout=120)
        assert worker.stop(timeout=120) == 0
    assert_all_was_reported(tmp_path)
