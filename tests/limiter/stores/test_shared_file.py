"""The hash map that workers share: against a dict, with its writer stopped at any step, and damaged."""

import errno
import os
import random
import signal
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.forks import fork
from throttlewatch.limiter.stores.host import shared_file
from throttlewatch.limiter.stores.host.media import DamagedFile, MappedFile, PlainFile

DIGESTS = [bytes([number + 1]) * 16 for number in range(12)]
either_kind = pytest.mark.parametrize("kind", [MappedFile, PlainFile])


class View:
    """One worker's. The digests lie in three chains."""

    def __init__(self, kind, path):
        is_new, self.damage = not path.exists(), []
        self.file = kind(os.open(path, os.O_RDWR | os.O_CREAT))
        if is_new:
            shared_file.initialise(self.file, 1000)
        self.map = shared_file.SharedMap(self.file, lambda: self.damage.append(path))

    @contextmanager
    def locked(self):
        while not self.file.try_lock():
            os.sched_yield()
        try:
            yield
        finally:
            self.file.unlock()

    def get(self, digest):
        return self.map.get(digest, digest[0] % 3)

    def write(self, digest, value):
        """Values differ, so a sweep can know a key by its value."""
        with self.locked():
            old = self.get(digest)
            if value is None:
                self.map.sweep(1000, lambda values, _: [place for place, each in values.items() if each == old])
            else:
                assert self.map.put(value) == (old is None)

    def contents(self):
        with self.locked():
            return {digest: value for digest in DIGESTS if (value := self.get(digest))}


def changed(model, digest, value):
    return {key: each for key, each in {**model, digest: value}.items() if each is not None}


sizes = st.none() | st.integers(1, 200) | st.sampled_from([4068, 4069, 70_000])


@either_kind
@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(0, 1), st.sampled_from(DIGESTS), sizes), max_size=40))
def test_two_views_of_a_growing_file_agree_with_a_dict(kind, steps):
    model = {}
    with tempfile.TemporaryDirectory() as directory:
        views = [View(kind, Path(directory, "file")) for _ in range(2)]
        for number, (view, digest, size) in enumerate(steps):
            views[view].write(digest, value := size and bytes([number]) * size)
            model = changed(model, digest, value)
            assert views[1 - view].contents() == model
        assert not any(view.damage for view in views)


@either_kind
def test_freed_blocks_are_used_again(tmp_path, kind):
    view, sizes = View(kind, tmp_path / "file"), []
    for _ in range(2):
        for number in range(600):
            view.write(DIGESTS[number % 12], bytes(number * 15 + 1) if number % 50 else None)
        with view.locked():
            view.map.sweep(1000, lambda values, _: list(values))
        sizes.append((tmp_path / "file").stat().st_size)
    assert sizes[0] == sizes[1]


class Killed(BaseException):
    pass


@either_kind
def test_a_writer_stopped_before_any_line_leaves_the_old_value_or_the_new(tmp_path, kind):
    def trace(frame, event, _):
        nonlocal lines
        if event == "line" and (lines := lines - 1) < 0:
            raise Killed
        return trace if frame.f_code.co_name in ("put", "sweep", "_free", "_grow", "_count") else None

    chance, model, kills = random.Random(1), {}, 0
    views = [View(kind, tmp_path / "file") for _ in range(2)]
    for _ in range(400):
        digest, size = chance.choice(DIGESTS), chance.choice([None, 9, 9, 50, 300, 5000])
        value, lines, tracer = size and chance.randbytes(size), chance.randrange(30), sys.gettrace()
        lines = lines if value else 3080 + 5 * lines  # Past the empty buckets.
        with suppress(Killed):
            sys.settrace(trace)
            chance.choice(views).write(digest, value)
        sys.settrace(tracer)
        kills += lines < 0
        found = chance.choice(views).contents()
        assert found in (model, changed(model, digest, value))
        model = found
    assert 100 < kills < 350
    assert model
    assert not any(view.damage for view in views)


@either_kind
def test_four_processes_lose_no_update_and_one_that_is_killed_leaves_no_lock(tmp_path, kind):
    def add(times):
        view = View(kind, tmp_path / "file")
        for _ in range(times):
            with view.locked():
                total = int(view.get(DIGESTS[0]) or 0) + 1
                view.map.put(b"%d" % total)
        if times > 1:
            with view.locked():
                os.kill(os.getpid(), signal.SIGKILL)
        return total

    View(kind, tmp_path / "file")
    adders = [fork.Process(target=add, args=(3000,)) for _ in range(4)]
    for adder in adders:
        adder.start()
    for adder in adders:
        adder.join()
    assert add(1) == 12_001


def test_the_next_holder_finishes_the_write_of_one_that_died_within_it(tmp_path):
    class Dying:
        def __setitem__(self, place, content):
            is_in_header = place.start < 4096
            real[place] = content if is_in_header else content[:40] + bytes(real[place][40:])
            if not is_in_header:
                os._exit(0)

    def write_half():
        view.file.writing = Dying()
        view.write(DIGESTS[0], b"b" * 30)
        os._exit(1)

    view = View(MappedFile, tmp_path / "file")
    view.write(DIGESTS[0], b"a" * 30)
    real, writer = view.file.writing, fork.Process(target=write_half)
    writer.start()
    writer.join()
    assert (writer.exitcode, view.contents(), view.damage) == (0, {DIGESTS[0]: b"b" * 30}, [])


def test_an_exception_just_as_a_dead_holder_s_lock_is_taken_leaves_it_usable(tmp_path):
    def take_and_raise():
        assert take() == errno.EOWNERDEAD
        raise Killed

    view = View(MappedFile, tmp_path / "file")
    holder = fork.Process(target=lambda: view.file.try_lock() and os._exit(0))
    holder.start()
    holder.join()
    take, view.file._try_lock = view.file._try_lock, take_and_raise
    with pytest.raises(Killed):
        view.map.read(DIGESTS[0], 0)
    assert View(MappedFile, tmp_path / "file").contents() == {}


@either_kind
def test_damage_anywhere_gives_no_wrong_value_and_is_repaired_or_raised(tmp_path, kind):
    repaired = 0
    for seed in range(36):
        chance, view = random.Random(seed), View(kind, path := tmp_path / str(seed))
        model = {digest: chance.randbytes(chance.choice([9, 50, 300])) for digest in DIGESTS}
        for digest, value in model.items():
            view.write(digest, value)
        with path.open("r+b") as file:
            file.seek(chance.choice([0, 270, 4096, 8192, 8192 + 16_384, 8192 + 32_768]) + chance.choice([0, 70]))
            file.write(chance.randbytes(4096)) if seed % 3 else file.truncate()
        with suppress(DamagedFile):
            view = View(kind, path)
            assert view.contents().items() <= model.items()
            with view.locked():
                view.map.sweep(1000, lambda values, _: [])
            for digest, value in model.items():
                view.write(digest, value)
            assert View(kind, path).contents() == model
            repaired += bool(view.damage)
    assert repaired > 12
