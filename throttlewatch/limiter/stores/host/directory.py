"""A server's private directory, from its first request to its end."""

import errno
import fcntl
import logging
import os
import shutil
import stat
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from throttlewatch.limiter.stores.host.server import is_running

log = logging.getLogger("throttlewatch.limiter")

# No worker can do this: the last one cannot tell a stop from a restart, and the master may never have imported us.
_REMOVE_AFTER_EXIT = """(
trap '' HUP INT TERM
while case $(kill -0 "$1" 2>&1) in *"o such process"*) false; esac; do sleep 1; done
rm -rf "$2"
) &"""


@cache
def open_directory(server_pid: int) -> Path:
    """Make the directory or join it. It is safe from other servers' tidying for as long as this process lives."""
    path = _base() / _name(server_pid)
    try:
        path.mkdir(mode=0o700)
        is_new = True
    except FileExistsError:
        is_new = False
    descriptor = _open_private(path)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    if is_new:
        _remove_after_exit(server_pid, path, descriptor)
        for other in path.parent.glob(f"{_prefix()}*"):
            with suppress(OSError, ValueError):
                _remove_if_abandoned(other)
    return path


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
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or stat.S_IMODE(status.st_mode) & 0o077:
        os.close(descriptor)
        raise PermissionError(errno.EACCES, "another user has access to it", str(path))
    return descriptor


def _remove_after_exit(server_pid: int, path: Path, descriptor: int) -> None:
    if server_pid == 1:  # Every other process of the container ends with it.
        return
    try:
        subprocess.run(
            ["/bin/sh", "-c", _REMOVE_AFTER_EXIT, "throttlewatch-cleanup", str(server_pid), path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={"LC_ALL": "C", "PATH": os.defpath},
            pass_fds=[descriptor],
            start_new_session=True,
        )
    except (OSError, TypeError) as error:  # gevent raises TypeError outside its main thread.
        log.info("%s will stay until the next server starts: %s", path, error)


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
