"""The data directory, which holds tokens and callers' names, and which no other user may read."""

import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from throttlewatch import ThrottlewatchError

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_OUR_ENTRIES = ("clickhouse", "*.token", "*.sqlite*", "*.url", "import-*")


def prepare_data_directory(data: Path) -> None:
    """Create it, or close an existing one to other users.

    One that is not ours to close, such as a mounted volume or /tmp, stays open, and what we keep in it is closed.
    """
    try:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=data).close()
        if data.stat().st_mode & stat.S_ISVTX or not _close(data):
            for pattern in _OUR_ENTRIES:
                for entry in data.glob(pattern):
                    _close(entry)
    except OSError as error:
        raise ThrottlewatchError(f"cannot use the data directory {data}: {error.strerror}") from None


def _close(path: Path) -> bool:
    with suppress(PermissionError, FileNotFoundError):
        if (mode := stat.S_IMODE(path.stat().st_mode)) & _OTHERS:
            path.chmod(mode & ~_OTHERS)
        return True
    return False
