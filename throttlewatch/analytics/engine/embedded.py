"""Shares the embedded engine, which only one process can open, among all that use a data directory.

The first process to come opens the engine and answers the others over loopback HTTP. It exits between their
statements, and the next process to make one takes its place.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.rows_file import remove_rows_files

if TYPE_CHECKING:
    from throttlewatch.analytics.engine.http_interface import HttpInterface

_GUEST_SECONDS = 20
_POLL_SECONDS = 0.002


class EmbeddedEngine:
    def __init__(self, data: Path) -> None:
        self.path = data.resolve() / "clickhouse"
        self._address = data / "engine.url"
        self._guests = data / "guests.lock"
        self._election = FileLock(data / "election.lock")
        self._ownership = FileLock(data / "engine.lock", thread_local=False)
        self._interface: HttpInterface | None = None

    @contextmanager
    def reach(self) -> Iterator[str | None]:
        """None if this process has the engine; otherwise the URL of its owner, which stays until the block ends."""
        with ExitStack() as visit:
            url = None
            if not self._interface:
                with self._election.acquire(poll_interval=_POLL_SECONDS):
                    if url := self._claim():
                        fcntl.flock(visit.enter_context(self._guests.open("a")), fcntl.LOCK_SH)
            yield url

    def release(self) -> None:
        if self._interface:
            with self._election:
                with suppress(Timeout):  # A guest that has been suspended must not keep us.
                    FileLock(self._guests).acquire(_GUEST_SECONDS, _POLL_SECONDS).lock.release()
                self._interface.close()
                self._interface = None
                self._address.unlink(missing_ok=True)
                self._ownership.release()

    def _claim(self) -> str | None:
        if self._interface:
            return None
        try:
            self._ownership.acquire(blocking=False)
        except Timeout:
            return self._address.read_text()
        with ExitStack() as undo:
            undo.callback(self._ownership.release)
            from throttlewatch.analytics.engine.http_interface import (
                HttpInterface,  # Loads the engine, which only its owner needs.
            )

            try:
                remove_rows_files(self.path)
                interface = HttpInterface(self.path)
                undo.callback(interface.close)
                with open(self._address, "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                    file.write(interface.url)
            except (RuntimeError, ValueError, OSError) as error:  # Which of the first two depends on chdb's version.
                cause = str(error).partition(", Stack trace")[0]
                raise ThrottlewatchError(f"cannot open the store in {self.path}: {cause}") from None
            undo.pop_all()
        self._interface = interface
        return None
