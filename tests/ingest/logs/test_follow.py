import gzip
import os
import shutil
import time
from contextlib import closing, suppress
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from tests.support.logs import START, access, append, error, import_log, text, totals, write
from tests.support.variants import long
from throttlewatch.analytics.engine.store import EventStore, StoreUnavailable
from throttlewatch.analytics.writing.reconciler import Reconciler
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.cli.log_reports import FollowReport
from throttlewatch.events import decoder
from throttlewatch.ingest.logs.destinations import RemoteDestination, StoreDestination
from throttlewatch.ingest.logs.entries import LogError
from throttlewatch.ingest.logs.follow import LogFollower
from throttlewatch.ingest.logs.importer import Importer
from throttlewatch.ingest.logs.rejections import ImportOptions
from throttlewatch.ingest.logs.tail import LINGER_SECONDS

LIVE = "origin = 'live'"


class Following:
    """A follower on a clock that the test moves."""

    def __init__(self, store, *paths, destination=None, zone=UTC, **options):
        self.now = time.time()
        importer = Importer(store, ImportOptions(zone=zone, **options), destination)
        self.follower = LogFollower(importer, paths, FollowReport(importer), lambda: self.now)

    def poll(self, after=1):
        self.now += after
        while not self.follower.poll():
            pass

    def __enter__(self):
        self.poll()
        return self

    def __exit__(self, *_):
        self.follower.close()


def refusals(start, end):
    return [access(second, 429) for second in range(start, end)]


def compress(path):
    packed = path.with_name(f"{path.name}.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    shutil.copystat(path, packed)
    path.unlink()
    return packed


def test_what_a_log_held_is_history_and_what_it_gains_is_live(store, tmp_path):
    log = write(tmp_path / "access.log", refusals(0, 3))
    with Following(store, log) as following:
        line = text(refusals(3, 4))
        append(log, line[:-12])
        following.poll()
        assert totals(store) == (3, 3)
        append(log, line[-12:])
        following.poll()
    assert (totals(store), totals(store, LIVE)) == ((4, 4), (1, 1))
    assert import_log(store, compress(log)).known == 4
    assert totals(store) == (4, 4)


def test_a_quiet_log_gets_heartbeats_that_end_with_a_final_one(store, tmp_path):
    store.command("TRUNCATE TABLE heartbeats")
    with Following(store, write(tmp_path / "access.log", [])) as following:
        following.poll(after=10)
    beats = store.query("SELECT toUnixTimestamp(complete_until), final, origin FROM heartbeats ORDER BY seq")
    until = int(following.now) - 1
    assert beats == [(until - 10, False, "live"), (until, False, "live"), (until, True, "live")]


def test_a_renamed_log_is_read_until_its_writers_have_left(store, tmp_path):
    log = write(tmp_path / "access.log", refusals(0, 2))
    with Following(store, log) as following:
        append(log, refusals(2, 4))
        old = log.rename(tmp_path / "access.log.1")
        following.poll()
        write(log, refusals(4, 6))
        following.poll()
        append(old, access(6, 429))
        following.poll()
        following.poll(after=LINGER_SECONDS + 1)
        assert totals(store, LIVE) == (5, 5)
    for path in (compress(old), log):
        import_log(store, path)
    assert totals(store) == (7, 7)


def test_two_rotations_between_polls_lose_nothing(store, tmp_path):
    log = write(tmp_path / "access.log", refusals(0, 2))
    with Following(store, log) as following:
        append(log, refusals(2, 4))
        compress(log.rename(tmp_path / "access.log.2"))
        write(tmp_path / "access.log.1", refusals(4, 6))
        write(log, refusals(6, 8))
        following.poll()
    assert (totals(store), totals(store, LIVE)) == ((8, 8), (6, 6))


@pytest.mark.parametrize("regrown", [2, *long(1, 9)])
def test_copy_and_truncate_loses_nothing_that_reached_the_copy(store, tmp_path, regrown):
    log = write(tmp_path / "access.log", refusals(0, 2))
    with Following(store, log) as following:
        append(log, refusals(2, 4))
        shutil.copy(log, tmp_path / "access.log.1")
        write(log, refusals(4, 4 + regrown))
        following.poll()
    assert totals(store, LIVE) == (2 + regrown, 2 + regrown)


def test_a_restart_catches_up_through_rotations_and_leaves_older_copies_alone(store, tmp_path):
    os.utime(write(tmp_path / "access.log.3.gz", refusals(-9, 0)), (START, START))
    log = write(tmp_path / "access.log", refusals(0, 2))
    with Following(store, log):
        append(log, refusals(2, 3))
    with Following(store, log):
        append(log, refusals(3, 4))
    compress(log.rename(tmp_path / "access.log.2"))
    write(tmp_path / "access.log.1", refusals(4, 6))
    write(log, refusals(6, 8))
    for _ in range(2):
        with Following(store, log):
            assert (totals(store), totals(store, LIVE)) == ((8, 8), (6, 6))


def test_a_log_that_was_empty_is_caught_up_with_after_a_restart(store, tmp_path):
    os.utime(write(tmp_path / "access.log.2.gz", refusals(-9, 0)), (START, START))
    log = write(tmp_path / "access.log", [])
    with Following(store, log):
        pass
    os.utime(write(tmp_path / "access.log.1", refusals(0, 2)), (time.time() + 1,) * 2)
    append(log, refusals(2, 3))
    with Following(store, log):
        assert (totals(store), totals(store, LIVE)) == ((3, 3), (3, 3))


def test_an_import_beside_a_follower_counts_nothing_twice(store, tmp_path):
    log = write(tmp_path / "access.log", refusals(0, 2))
    with Following(store, log) as following:
        append(log, refusals(2, 4))
        import_log(store, log)
        append(log, refusals(4, 5))
        following.poll()
    assert totals(store) == (5, 5)


def test_lines_wait_in_the_log_while_the_store_is_unavailable(store, tmp_path, monkeypatch):
    def fail(*_):
        raise StoreUnavailable("away")

    log = write(tmp_path / "access.log", refusals(0, 2))
    with Following(store, log) as following:
        with monkeypatch.context() as patch:
            patch.setattr(EventWriter, "write_events", fail)
            for second in (2, 3):
                append(log, refusals(second, second + 1))
                with pytest.raises(StoreUnavailable):
                    following.poll()
        following.poll()
    assert totals(store, LIVE) == (2, 2)


class Killed(BaseException):
    pass


@pytest.mark.long
@pytest.mark.parametrize("remote", [False, *long(True)])
def test_a_follower_killed_at_each_write_in_turn_ends_exact(store, tmp_path, monkeypatch, remote):
    logs = write(tmp_path / "access.log", []), write(tmp_path / "error.log", [])
    sent, left = tmp_path / "sent.jsonl", 0

    def dying(step):
        def run(*arguments, **options):
            nonlocal left
            step(*arguments, **options)
            left -= 1
            if not left:
                raise Killed

        return run

    for owner, name in (
        (EventStore, "insert"),
        (EventStore, "insert_arrow"),
        (Reconciler, "retract"),
        (RemoteDestination, "write"),
    ):
        monkeypatch.setattr(owner, name, dying(getattr(owner, name)))
    for turn in range(1, 13):
        append(logs[1], [error(turn)])
        append(logs[0], [access(turn), access(turn, 429 if turn % 2 else 503)])
        left = turn if turn < 12 else -1
        destination = RemoteDestination(str(sent)) if remote else StoreDestination(store)
        with closing(destination), closing((following := Following(store, *logs, destination=destination)).follower):
            with suppress(Killed):
                following.poll()
            left = -1
        if turn % 4 == 0:
            for log in logs:
                compress(log.rename(f"{log}-{turn:02}"))
                log.touch()
    if remote:
        EventWriter(store).write_events(list(map(decoder.decode, sent.read_bytes().splitlines())), "live")
    assert totals(store) == (24, 12)


def test_a_followed_line_in_the_repeated_hour_is_placed_by_the_clock(store, tmp_path):
    log, moment = write(tmp_path / "error.log", []), datetime(2026, 10, 25, 1, 30, tzinfo=UTC)
    with closing((following := Following(store, log, zone=ZoneInfo("Europe/Berlin"))).follower):
        following.now = moment.timestamp() - 2
        following.poll()
        append(log, [error().replace("2026/03/02 10:00", "2026/10/25 02:30")])
        following.poll()
    assert store.query("SELECT ts FROM rejections") == [(moment,)]


@pytest.mark.parametrize("status", [503, *long(429)])
def test_both_of_nginxs_logs_reach_a_remote_destination_counted_once(store, tmp_path, status):
    logs = write(tmp_path / "access.log", []), write(tmp_path / "error.log", [])
    destination = RemoteDestination(str(tmp_path / "sent.jsonl"))
    with Following(store, *logs, destination=destination) as following:
        for second in range(3):
            append(logs[1], [error(second)])
            following.poll()
            append(logs[0], [access(second), access(second, status)])
        following.poll()
    destination.close()
    assert totals(store) == (0, 0)
    lines = (tmp_path / "sent.jsonl").read_bytes().splitlines()
    EventWriter(store).write_events([decoder.decode(line) for line in lines], "live")
    assert totals(store, LIVE) == (6, 3)


@pytest.mark.parametrize(("name", "message"), [("a.gz", "compressed"), ("a", "no readable line"), ("", "regular file")])
def test_what_cannot_be_followed_is_refused(store, tmp_path, name, message):
    path = write(tmp_path / name, ["noise"]) if name else tmp_path
    with pytest.raises(LogError, match=message):
        Following(store, path).poll()
