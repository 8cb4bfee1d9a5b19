"""Work that is repeated on a thread of its own, so that whoever asks how it went never waits for it."""

import logging
import threading
import time
from collections.abc import Callable

from throttlewatch import ThrottlewatchError

log = logging.getLogger(__name__)

_RETRY_SECONDS, _UNSETTLED_SECONDS = 2, 0.5


class Check:
    """An attempt that fails, or that returns False, is repeated sooner. `asked` names what it may hang on."""

    def __init__(
        self, asked: str, attempt: Callable[[], bool | None], every_seconds: float, overdue_seconds: float
    ) -> None:
        self.has_run = False
        self._attempt, self._every_seconds, self._overdue_seconds = attempt, every_seconds, overdue_seconds
        self._asked, self._error = asked, ""
        self._began: float | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name=f"check {asked}", daemon=True)

    @property
    def error(self) -> str:
        """Why the last attempt failed, or that the present one hangs. Empty if all is well."""
        began = self._began
        if began is not None and (waited := time.monotonic() - began) > self._overdue_seconds:
            return self._error or f"no answer in {waited:.0f} s from {self._asked}"
        return self._error

    def start(self, *, once: bool = False) -> None:
        if once:
            self._stopping.set()
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()

    def wait_stopped(self, deadline: float) -> bool:
        if self._thread.is_alive():
            self._thread.join(max(0, deadline - time.monotonic()))
        return not self._thread.is_alive()

    def run_once(self) -> float:
        """Returns the seconds until the next attempt is due."""
        self._began = time.monotonic()
        try:
            is_settled, error = self._attempt() is not False, ""
        except Exception as cause:  # Whatever went wrong is the finding.
            is_settled = False
            error = str(cause) if isinstance(cause, ThrottlewatchError) else f"{type(cause).__name__}: {cause}"
            log.debug("%s failed", self._thread.name, exc_info=True)
        self._error, self._began, self.has_run = error, None, True
        if is_settled:
            return self._every_seconds
        return min(self._every_seconds, _RETRY_SECONDS if error else _UNSETTLED_SECONDS)

    def _run(self) -> None:
        while not self._stopping.wait(self.run_once()):
            pass
