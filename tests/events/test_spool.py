"""The spool's bound, its order of dropping, and sharing it."""

import random
import resource
import threading
from contextlib import contextmanager

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.events import rejection, snapshot
from throttlewatch.events import decoder, encode_lines
from throttlewatch.events.delivery.spool import OTHERS_SUFFIX, REJECTIONS_SUFFIX, Spool

BOUND = 20_000


def add(spool, make, seqs, source="test"):
    """About 130 bytes an event, compressed."""
    events = [make(source=source, seq=seq, endpoint=random.Random(seq).randbytes(100).hex()) for seq in seqs]
    spool.add(REJECTIONS_SUFFIX if make is rejection else OTHERS_SUFFIX, source, encode_lines(events))


def drain(spool):
    events = []
    for own in (False, True):
        while spool.deliver_next(lambda batch: events.extend(decoder.decode_lines(batch.lines)), own=own):
            pass
    return events


def seqs(events, make=None):
    return [event.seq for event in events if make is None or type(event).__name__.lower() == make.__name__]


def size(directory):
    return sum(path.stat().st_size for path in directory.iterdir())


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_it_is_private_to_the_user(tmp_path):
    add(Spool(tmp_path / "spool" / "one", BOUND), rejection, [1])
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))] == [0o700, 0o700, 0o600]


def test_a_batch_stays_until_it_is_delivered(tmp_path):
    def refuse(batch):
        raise OSError

    spool = Spool(tmp_path, BOUND)
    add(spool, rejection, [1, 2])
    with pytest.raises(OSError):  # noqa: PT011
        spool.deliver_next(refuse, own=True)
    assert spool.holds_own()
    assert seqs(drain(spool)) == [1, 2]
    assert (spool.holds_own(), size(tmp_path)) == (False, 0)


@pytest.mark.parametrize("has_disk", [True, False])
def test_past_the_bound_the_newest_rejections_go_before_any_snapshot(tmp_path, has_disk):
    (tmp_path / "file").touch()
    spool = Spool(tmp_path / ("spool" if has_disk else "file/spool"), BOUND)
    for start in range(0, 400, 10):
        add(spool, rejection, range(start, start + 9))
        add(spool, snapshot, [start + 9])
    events = drain(spool)
    kept = seqs(events, rejection)
    assert seqs(events, snapshot) == list(range(9, 400, 10))
    assert kept[:45] == [seq for seq in range(50) if seq % 10 != 9]
    assert (spool.dropped_rejections, spool.dropped_snapshots) == (360 - len(kept), 0)
    assert len(kept) < 200


def test_when_only_snapshots_are_left_the_oldest_go_but_for_the_first_batch(tmp_path):
    spool = Spool(tmp_path, BOUND)
    for seq in range(200):
        add(spool, snapshot, [seq])
    kept = seqs(drain(spool))
    first_batch = next(place for place, seq in enumerate(kept) if seq != place)
    assert 0 < first_batch < 10
    assert kept[first_batch:] == list(range(first_batch + spool.dropped_snapshots, 200))


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.sampled_from([rejection, snapshot, "deliver"]), st.integers(1, 60)), max_size=40
    )
)
def test_workers_keep_the_bound_and_each_event_is_delivered_once_or_counted(tmp_path_factory, steps):
    directory = tmp_path_factory.mktemp("spool")
    spools, delivered, sent = [Spool(directory, BOUND) for _ in range(3)], [], {rejection: [], snapshot: []}
    for number, (worker, step, count) in enumerate(steps):
        if step == "deliver":
            spools[worker].deliver_next(
                lambda batch: delivered.extend(decoder.decode_lines(batch.lines)), own=count > 30
            )
        else:
            add(spools[worker], step, numbers := range(number * 100, number * 100 + count), f"worker-{worker}")
            sent[step] += numbers
        assert size(directory) <= BOUND * 1.02
    delivered += drain(Spool(directory, BOUND))
    for make in sent:
        dropped = sum(getattr(spool, f"dropped_{make.__name__}s") for spool in spools)
        assert len(seqs(delivered, make)) == len(set(seqs(delivered, make))) == len(sent[make]) - dropped
        for worker in range(3):
            own = seqs([event for event in delivered if event.source == f"worker-{worker}"], make)
            assert own == sorted(own)


def test_a_file_that_one_worker_is_sending_is_not_sent_overtaken_or_added_to(tmp_path):
    first, second, sending, finish = (
        Spool(tmp_path, BOUND),
        Spool(tmp_path, BOUND),
        threading.Event(),
        threading.Event(),
    )
    add(first, rejection, [1])
    thread = threading.Thread(
        target=second.deliver_next, args=[lambda batch: (sending.set(), finish.wait())], kwargs={"own": False}
    )
    thread.start()
    sending.wait()
    add(first, rejection, [2])
    meanwhile = drain(first)
    finish.set()
    thread.join()
    assert (meanwhile, seqs(drain(first))) == ([], [2])


def test_a_file_that_a_crash_cut_off_gives_its_whole_frames(tmp_path):
    spool = Spool(tmp_path, 10**6)
    for seq in range(3):
        add(spool, rejection, [seq])
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-20])
    assert seqs(drain(Spool(tmp_path, 10**6))) == [0, 1]


def test_what_a_full_disk_refuses_waits_in_memory_and_keeps_its_order(tmp_path):
    spool = Spool(tmp_path, 10**6)
    add(spool, rejection, [0])
    with files_limited_to(size(tmp_path) + 50):
        add(spool, rejection, range(1, 10))
        is_safe = spool.sync()
    assert not is_safe
    add(spool, rejection, [10])
    assert spool.sync()
    assert seqs(drain(Spool(tmp_path, 10**6))) == list(range(11))


@pytest.mark.parametrize("has_disk", [True, False])
@pytest.mark.parametrize("make", [rejection, snapshot])
def test_a_batch_that_may_have_arrived_is_never_counted_as_dropped(tmp_path, make, has_disk):
    def lose_the_answer(batch):
        raise TimeoutError

    (tmp_path / "file").touch()
    spool = Spool(tmp_path / ("spool" if has_disk else "file/spool"), BOUND)
    add(spool, make, range(3))
    with pytest.raises(TimeoutError):
        spool.deliver_next(lose_the_answer, own=True)
    for seq in range(100, 500, 2):
        add(spool, rejection, [seq])
        add(spool, snapshot, [seq + 1])
    kept = seqs(drain(spool))
    assert {0, 1, 2} <= set(kept)
    assert spool.dropped_snapshots > 0
    assert len(kept) + spool.dropped_rejections + spool.dropped_snapshots == 403


def test_a_caller_s_text_does_not_change_the_count_of_drops(tmp_path):
    spool = Spool(tmp_path, 10)
    spool.add(REJECTIONS_SUFFIX, "test", encode_lines([rejection(client='"type":"snapshot" "type":"rejection"')]))
    assert (spool.dropped_rejections, spool.dropped_snapshots) == (1, 0)


def test_what_the_directory_refuses_goes_to_a_fallback_in_order_and_outlasts_the_process(tmp_path):
    directory, fallbacks = tmp_path / "spool", [tmp_path / "absent" / "fallback", tmp_path / "fallback"]
    spool = Spool(directory, BOUND, fallbacks)
    add(spool, rejection, range(3))
    directory.rename(tmp_path / "away")
    directory.touch()
    add(spool, rejection, range(3, 6))
    directory.unlink()
    (tmp_path / "away").rename(directory)
    add(spool, rejection, range(6, 9))
    assert (spool.sync(), size(fallbacks[1]) > 0) == (True, True)
    assert seqs(drain(Spool(directory, BOUND, fallbacks))) == list(range(9))


def test_past_a_fallbacks_own_bound_events_are_counted_as_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr("throttlewatch.events.delivery.spool.FALLBACK_BYTES", BOUND // 4)
    (tmp_path / "spool").touch()
    spool = Spool(tmp_path / "spool", BOUND, [tmp_path / "fallback"])
    for start in range(0, 100, 5):
        add(spool, rejection, range(start, start + 5))
    assert size(tmp_path / "fallback") <= BOUND // 4
    assert 0 < spool.dropped_rejections == 100 - len(drain(spool))


@pytest.mark.parametrize("kind", ["open to all", "a link"])
def test_a_fallback_that_is_not_private_is_neither_read_nor_written(tmp_path, kind):
    add(Spool(planted := tmp_path / "planted", BOUND), rejection, [99])
    before, fallback = size(planted), planted if kind == "open to all" else tmp_path / "link"
    fallback.chmod(0o777) if fallback is planted else fallback.symlink_to(planted)
    (tmp_path / "spool").touch()
    add(spool := Spool(tmp_path / "spool", BOUND, [fallback]), rejection, [1])
    assert (size(planted), seqs(drain(spool))) == (before, [1])


def test_a_file_that_cannot_be_removed_is_sent_once_and_holds_up_nothing(tmp_path, monkeypatch):
    def read_only(_):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr("throttlewatch.events.delivery.spool.remove", read_only)
    spool = Spool(tmp_path, BOUND)
    for seq in (1, 2):
        add(spool, rejection, [seq])
        assert seqs(drain(spool)) == [seq]
