"""The private directories that hold counters."""

import errno
import fcntl
import os
import shutil
import stat
import sys
import tempfile
import time
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from throttlewatch.events.delivery.spool import is_private
from throttlewatch.limiter.stores.degradation import LOSS_SECONDS, Degradation, StoreFault
from throttlewatch.limiter.stores.host.media import DamagedFile, MappedFile, PlainFile
from throttlewatch.limiter.stores.host.server import is_running
from throttlewatch.limiter.stores.host.shared_file import SharedMap, initialise

IN_MEMORY: type[PlainFile] = MappedFile if sys.platform == "linux" else PlainFile

_DAMAGED = StoreFault(
    "The counters in {} were damaged or removed, so some keys have started from zero",
    "exclude that directory from cleanup jobs; under systemd, set `RemoveIPC=no`",
    LOSS_SECONDS,
)


class CounterDirectory:
    """One limiter's files, whose names begin with `stem`. While it uses them, no other server removes the directory."""

    def __init__(self, path: Path, stem: str, kind: type[PlainFile], degradation: Degradation) -> None:
        self.path, self._stem, self._kind, self._degradation = path, stem, kind, degradation
        self._let_go: Any = int

    def open(self, name: str, max_keys: int) -> SharedMap:
        """Makes the file, or replaces a damaged one. Raises `OSError`."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory = _open_private(self.path) if self.path.parent == _base() else os.open(self.path, os.O_RDONLY)
        let_go, self._let_go = self._let_go, weakref.finalize(self, os.close, directory)
        fcntl.flock(directory, fcntl.LOCK_SH | fcntl.LOCK_NB)
        let_go()
        for _ in range(3):
            try:
                file = self._kind(os.open(f"{self._stem}-{name}", os.O_RDWR, dir_fd=directory))
                return SharedMap(file, partial(self._report, name))
            except FileNotFoundError:
                self._make(f"{self._stem}-{name}", directory, max_keys)
            except DamagedFile:
                self.discard(name, file.descriptor)
        raise OSError(errno.EBUSY, "a damaged file cannot be replaced", str(self._path_of(name)))

    def _make(self, name: str, directory: int, max_keys: int) -> None:
        """It gets its name once it is whole, so no worker waits for another to make it."""
        draft = f"{name}.{os.urandom(6).hex()}"
        try:
            initialise(self._kind(os.open(draft, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=directory)), max_keys)
            with suppress(FileExistsError):
                os.link(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=directory)

    def discard(self, name: str, descriptor: int) -> None:
        """Of the workers that find a file damaged, one removes it, and none its replacement."""
        self._report(name)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self.is_current(name, descriptor):
                self._path_of(name).unlink()

    def is_current(self, name: str, descriptor: int) -> bool:
        """Whether a new worker would open the same file. If not, that is reported, unless `remove` did it."""
        status = os.fstat(descriptor)
        with suppress(OSError):
            if os.path.samestat(status, self._path_of(name).stat()):
                return True
        if stat.S_IMODE(status.st_mode):
            self._report(name)
        return False

    def remove(self, name: str) -> None:
        with suppress(OSError):
            self._path_of(name).chmod(0)
            self._path_of(name).unlink()

    def since_ms(self) -> int:
        """When it was first used, which a symbolic link holds, since one is made whole or not at all."""
        with suppress(OSError, ValueError):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            with suppress(FileExistsError):
                self._path_of("since").symlink_to(str(round(time.time() * 1000)))
            return int(str(self._path_of("since").readlink()))
        return 0

    def _path_of(self, name: str) -> Path:
        return self.path / f"{self._stem}-{name}"

    def _report(self, name: str) -> None:
        self._degradation.report(_DAMAGED, self.path)


def server_directory(pid: int) -> Path:
    """Where that server's counters are. Those of servers that have stopped are removed first."""
    for other in _base().glob(f"{_prefix()}*"):
        with suppress(OSError, ValueError):
            _remove_if_abandoned(other)
    return _base() / _name(pid)


def _base() -> Path:
    in_memory = Path("/dev/shm")
    return in_memory if os.access(in_memory, os.W_OK | os.X_OK) else Path(tempfile.gettempdir())


def _prefix() -> str:
    return f"throttlewatch-counters-{os.geteuid()}-"


def _name(pid: int) -> str:
    """Process ids come round again, and containers that share a directory each have their own."""
    namespace = started = "0"
    with suppress(OSError):
        namespace = str(Path("/proc/self/ns/pid").stat().st_ino)
    with suppress(OSError):
        started = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    return f"{_prefix()}{namespace}-{started}-{pid}"


def _open_private(path: Path) -> int:
    if not is_private(path):
        raise PermissionError(errno.EACCES, "another user has access to it", str(path))
    return os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


def _remove_if_abandoned(path: Path) -> None:
    pid = int(path.name.rpartition("-")[2])
    if is_running(pid) and path.name == _name(pid):
        return
    descriptor = _open_private(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(path)
    finally:
        os.close(descriptor)
