"""Noticing edits to a file that is in use."""

from pathlib import Path


class FileWatch:
    """Notices a change to a file, or to where a link points, once two looks in a row agree, so never in mid-write."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).absolute()
        self._reported = self._last_seen = self._look()

    def _look(self) -> tuple[int, ...]:
        try:
            status = self.path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    def changed(self) -> bool:
        before, self._last_seen = self._last_seen, self._look()
        if self._last_seen != before or before == self._reported:
            return False
        self._reported = before
        return True
