"""Sole use of a file among processes, which ends with its holder."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path

try:
    import fcntl
except ImportError:  # Windows
    import filelock

    _HAS_FLOCK = False
else:
    _HAS_FLOCK = True


@contextmanager
def claim(path: Path, mode: str) -> Iterator[FileIO | None]:
    """The file, locked; or None if someone else has it or has removed it. To append, it may raise `OSError`."""
    with ExitStack() as stack:
        try:
            file: FileIO | None = _open_locked(path, mode, stack)
        except (BlockingIOError, TimeoutError):
            file = None
        except OSError:
            if mode == "ab":
                raise
            file = None
        yield file if file and os.fstat(file.fileno()).st_nlink else None


def remove(claimed: FileIO) -> None:
    if not _HAS_FLOCK:
        claimed.close()  # Windows removes no open file.
    Path(claimed.name).unlink(missing_ok=True)


def _open_locked(path: Path, mode: str, stack: ExitStack) -> FileIO:
    if not _HAS_FLOCK:
        stack.enter_context(filelock.FileLock(f"{path}.lock", timeout=0))
    file = stack.enter_context(FileIO(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600)))
    if _HAS_FLOCK:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # Closing is not enough: a fork may have the descriptor.
    return file
