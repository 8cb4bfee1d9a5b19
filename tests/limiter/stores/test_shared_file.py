"""The hash map that workers share: against a dict, and with its writer killed at any point."""

import mmap
import multiprocessing
import os
import random
import signal
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from throttlewatch.limiter.stores.host import shared_file
from throttlewatch.limiter.stores.host.shared_file import SharedFile, SharedMap

fork = multiprocessing.get_context("fork")
DIGESTS = [bytes([number]) * 16 for number in range(12)]


@pytest.fixture(params=["this system's lock", "file lock"])
def either_lock(request, monkeypatch):
    if request.param == "file lock":
        monkeypatch.setattr(shared_file, "HAS_ROBUST_MUTEX", False)


def two_views(path):
    files = SharedFile(path), SharedFile(path)
    place = files[0].allocate(16)
    return [(file, SharedMap(file, place, 3)) for file in files]


def contents(file, shared):
    file.lock()
    found = {digest: shared.get(digest) for bucket in range(3) for digest in list(shared.digests_in(bucket))}
    file.unlock()
    return found


sizes = st.none() | st.integers(0, 80) | st.just(700_000)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from(DIGESTS), sizes), max_size=40))
def test_two_views_of_a_growing_file_agree_with_a_dict(steps):
    model = {}
    with tempfile.TemporaryDirectory() as directory:
        views = two_views(Path(directory, "file"))
        for number, (view, digest, size) in enumerate(steps):
            file, shared = views[view]
            file.lock()
            assert shared.get(digest) == model.get(digest)
            if size is None:
                shared.delete(digest)
                model.pop(digest, None)
            else:
                value = bytes([number]) * size
                assert shared.put(digest, value) == (digest not in model)
                model[digest] = value
            file.unlock()
        for file, shared in views:
            assert contents(file, shared) == model
            file.close()


def test_a_worker_that_opens_the_file_while_another_grows_it_sees_all_of_it(tmp_path, monkeypatch):
    first = SharedFile(tmp_path / "file")

    def map_then_let_the_other_write(*given):
        monkeypatch.undo()
        mapped = mmap.mmap(*given)
        SharedMap(first, shared_file.ROOT, 1).put(DIGESTS[0], b"value")
        return mapped

    monkeypatch.setattr(mmap, "mmap", map_then_let_the_other_write)
    second = SharedFile(tmp_path / "file")
    second.lock()
    assert SharedMap(second, shared_file.ROOT, 1).get(DIGESTS[0]) == b"value"
    second.unlock()


def test_freed_blocks_are_used_again(tmp_path):
    (_, shared), _ = two_views(tmp_path / "file")
    size = (tmp_path / "file").stat().st_size
    for number in range(20_000):
        shared.put(DIGESTS[number % 12], bytes(number % 3000))
    assert (tmp_path / "file").stat().st_size == size


def test_a_writer_killed_before_any_line_leaves_the_old_value_or_the_new_and_no_lock(tmp_path, either_lock):
    file = SharedFile(tmp_path / "file")
    chance, place = random.Random(1), file.allocate(16)
    shared, model, kills = SharedMap(file, place, 3), {}, 0

    def write(digest, value, lines):
        own = SharedFile(tmp_path / "file")
        own.lock()

        def trace(frame, event, _):
            nonlocal lines
            if event == "line" and frame.f_code.co_filename == shared_file.__file__ and (lines := lines - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)
            return trace

        mine = SharedMap(own, place, 3)
        mine.get(digest)
        sys.settrace(trace)
        mine.delete(digest) if value is None else mine.put(digest, value)
        own.unlock()

    for number in range(48):
        digest, value = chance.choice(DIGESTS[:5]), None if number % 7 == 6 else chance.randbytes(chance.randrange(60))
        writer = fork.Process(target=write, args=(digest, value, number % 24))
        writer.start()
        writer.join()
        kills += writer.exitcode == -signal.SIGKILL
        after, found = {**model, digest: value}, contents(file, shared)
        assert found in (model, {key: each for key, each in after.items() if each is not None})
        model = found
    assert 20 < kills < 48
    assert model


def test_four_processes_lose_no_update(tmp_path, either_lock):
    def add(times):
        file = SharedFile(tmp_path / "file")
        shared = SharedMap(file, shared_file.ROOT, 1)
        for _ in range(times):
            file.lock()
            total = int(shared.get(DIGESTS[0]) or 0) + 1
            shared.put(DIGESTS[0], b"%d" % total)
            file.unlock()
        return total

    adders = [fork.Process(target=add, args=(10_000,)) for _ in range(4)]
    for adder in adders:
        adder.start()
    for adder in adders:
        adder.join()
    assert add(1) == 40_001
