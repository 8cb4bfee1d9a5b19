"""With no Redis, the counters of a day or more outlast their process."""

import os
import signal
import time
from pathlib import Path

import pytest

from tests.support.forks import fork, in_child
from tests.support.limiter import Clock, admitted
from tests.support.workers import GUNICORN, Server
from throttlewatch.events import Heartbeat
from throttlewatch.events.delivery.sink import spool_root
from throttlewatch.limiter import Limiter
from throttlewatch.limiter.stores.host import server


def policy_file(directory, text="", limit="10/month"):
    directory.mkdir(exist_ok=True)
    (directory / "limits.yaml").write_text(f"{text}\npolicies: {{p: {{limit: {limit}}}}}")
    return directory / "limits.yaml"


def run(make, *, is_killed=False):
    """How many of seven requests an application admits, in a process of its own that is nobody's worker."""

    def serve():
        server.may_be_worker = lambda: False
        limiter = make()
        results.put(admitted(lambda: limiter.hit("p", "ann"), 7))
        os.kill(os.getpid(), signal.SIGKILL) if is_killed else limiter.close()

    results, child = fork.SimpleQueue(), fork.Process(target=serve)
    child.start()
    child.join()
    assert child.exitcode == (-signal.SIGKILL if is_killed else 0)
    return results.get()


@pytest.mark.parametrize(
    ("limit", "is_killed"),
    [
        ("10/month", False),
        ("10/month", True),
        ("10/day, algorithm: sliding_window", True),
        ("10/30d, algorithm: token_bucket", False),
    ],
)
def test_a_quota_outlasts_a_restart_and_a_kill(tmp_path, limit, is_killed):
    path = policy_file(tmp_path, limit=limit)
    assert [run(lambda: Limiter.from_file(path), is_killed=is_killed) for _ in range(3)] == [7, 3, 0]


def test_a_quota_outlasts_a_real_server(tmp_path):
    statuses = []
    for options in ("--preload", ""):
        with Server(f"{GUNICORN} {options}", tmp_path, workers=2, policies={"p": {"limit": "10/month"}}) as running:
            statuses.append([running.get("/hit/p/ann")[0] for _ in range(7)].count(200))
            os.killpg(running.popen.pid, signal.SIGKILL)
    assert statuses == [7, 3]


@pytest.mark.parametrize(
    ("text", "limit", "clock"),
    [("store: memory", "10/month", time.time), ("", "10/month", Clock()), ("", "10/23h", time.time)],
    ids=["memory", "own clock", "less than a day"],
)
def test_what_keeps_nothing(tmp_path, text, limit, clock):
    path = policy_file(tmp_path, text, limit)
    assert [run(lambda: Limiter.from_file(path, clock=clock)) for _ in range(2)] == [7, 7]
    assert not spool_root().exists()


@pytest.mark.parametrize(
    ("first", "second", "admits"),
    [("", "", 7), ("service: shop", "service: blog", 7), ("service: shop", "service: shop", 3)],
)
def test_applications_share_a_quota_only_under_one_name(tmp_path, first, second, admits):
    paths = policy_file(tmp_path / "one", first), policy_file(tmp_path / "other", second)
    assert [run(lambda path=path: Limiter.from_file(path)) for path in paths] == [7, admits]


def test_an_unnamed_application_with_a_dict_is_known_by_its_module_and_directory(tmp_path):
    def make(module, directory):
        os.chdir(directory)
        return eval(compile("Limiter({'policies': {'p': {'limit': '10/month'}}})", module, "eval"))

    starts = [("shop.py", tmp_path), ("blog.py", tmp_path), ("shop.py", tmp_path.parent), ("shop.py", tmp_path)]
    assert [run(lambda start=start: make(*start)) for start in starts] == [7, 7, 7, 3]


def test_a_release_behind_a_link_keeps_its_quota(tmp_path):
    def deploy(release):
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(policy_file(tmp_path / release).parent)
        return run(lambda: Limiter.from_file(tmp_path / "current/limits.yaml"))

    assert [deploy("first"), deploy("second")] == [7, 3]


@pytest.mark.parametrize("is_worker", [False, True])
@pytest.mark.parametrize("limits", [("10/hour", "10/day"), ("10/day", "10/hour")])
def test_counts_follow_a_policy_that_becomes_a_quota_or_ceases_to_be_one(request, tmp_path, is_worker, limits):
    if is_worker:
        request.getfixturevalue("as_worker")
    remaining = []
    with Limiter.from_file(policy_file(tmp_path)) as limiter:
        for limit in limits:
            policy_file(tmp_path, limit=limit)
            limiter.reload()
            remaining += [limiter.hit("p", "ann").remaining for _ in range(2)]
    assert remaining == [9, 8, 7, 6]


def test_heartbeats_say_since_when_the_quotas_have_been_kept(tmp_path, sink, monkeypatch):
    def since_ms(limit="10/month"):
        with Limiter.from_file(policy_file(tmp_path, limit=limit), sink=sink) as limiter:
            limiter.hit("p", "ann")
        return sink.of(Heartbeat)[-1].quotas_since

    first, second = in_child(since_ms), in_child(since_ms)
    monkeypatch.setenv("THROTTLEWATCH_SPOOL_DIR", str(tmp_path / "another container"))
    assert 0 < first == second < in_child(since_ms)
    assert in_child(lambda: since_ms("10/hour")) == 0


def test_with_no_usable_directory_a_quota_holds_in_memory_and_the_log_says_so(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("THROTTLEWATCH_SPOOL_DIR", str(tmp_path / "file/spool"))
    with Limiter.from_file(policy_file(tmp_path)) as limiter:
        assert admitted(lambda: limiter.hit("p", "ann"), 12) == 10
    assert caplog.text.count("Quotas will not outlast a restart") == 1


def test_files_that_no_period_can_need_are_removed(tmp_path):
    old, recent = policy_file(tmp_path / "old"), policy_file(tmp_path / "recent")
    for path, days in ((old, 401), (recent, 399)):
        before = set(spool_root().glob("quotas-*/*-[0-9]"))
        run(lambda path=path: Limiter.from_file(path))
        for file in set(spool_root().glob("quotas-*/*-[0-9]")) - before:
            os.utime(Path(file), (0, time.time() - days * 86_400))
    assert [run(lambda path=path: Limiter.from_file(path)) for path in (recent, old)] == [3, 7]
