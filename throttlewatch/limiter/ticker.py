"""A background thread that does one thing at a steady pace."""

import logging
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

log = logging.getLogger("throttlewatch.limiter")


class Ticker:
    """It can be started again after a stop or a fork. An action that raises is logged, and runs again next time."""

    def __init__(self, name: str, seconds: float, action: Callable[[], object]) -> None:
        self._name, self._seconds, self._action = name, seconds, action
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()
        self._due: SimpleQueue[None] = SimpleQueue()  # An `Event` keeps its lock if a signal handler raises.
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        if self._thread is not None:
            return
        with self._lock:
            if self._thread is None:
                handled = sys.exception()
                try:
                    self._thread = thread = threading.Thread(target=self._run, name=self._name, daemon=True)
                    thread.start()
                except BaseException as error:
                    self._thread = None
                    if type(error) is not RuntimeError:
                        raise
                    if (cause := error.__context__) and cause is not handled:  # A signal handler's, in `start`.
                        raise cause from None
                    log.warning("Could not start the thread %s: %s", self._name, error)

    def hurry(self) -> None:
        """Act now, or again as soon as the action in progress has ended."""
        if self._due.empty():
            self._due.put(None)

    def stop(self) -> None:
        """Returns once the action in progress, if any, has ended."""
        with self._lock:
            thread, due, self._thread, self._due = self._thread, self._due, None, SimpleQueue()
        due.put(None)
        if thread is not None and thread is not threading.current_thread():
            thread.join()

    def _run(self) -> None:
        due, this = self._due, threading.current_thread()
        while self._thread is this:
            with suppress(Empty):
                due.get(timeout=self._seconds)
            try:
                if self._thread is this:
                    self._action()
            except Exception:
                log.exception("%s failed", self._name)
