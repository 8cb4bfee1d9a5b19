"""A background thread that does one thing at a steady pace."""

import logging
import threading
from collections.abc import Callable

log = logging.getLogger("throttlewatch.limiter")


class Ticker:
    """It can be started again after a stop or a fork. An action that raises is logged, and runs again next time."""

    def __init__(self, name: str, seconds: float, action: Callable[[], object]) -> None:
        self._name, self._seconds, self._action = name, seconds, action
        self._lock = threading.Lock()
        self._due = threading.Event()
        self._running: tuple[threading.Thread, threading.Event] | None = None

    def start(self) -> None:
        if self._running is not None:
            return
        with self._lock:
            if self._running is None:
                stop = threading.Event()
                thread = threading.Thread(target=self._run, args=(stop,), name=self._name, daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    log.warning("Could not start the thread %s: %s", self._name, error)
                else:
                    self._running = thread, stop

    def hurry(self) -> None:
        """Act now, or again as soon as the action in progress has ended."""
        self._due.set()

    def stop(self) -> None:
        """Returns once the action in progress, if any, has ended."""
        with self._lock:
            running, self._running = self._running, None
        if running is not None:
            thread, stop = running
            stop.set()
            self._due.set()
            if thread is not threading.current_thread():
                thread.join()

    def after_fork(self) -> None:
        self._lock, self._due, self._running = threading.Lock(), threading.Event(), None

    def _run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            self._due.wait(self._seconds)
            self._due.clear()
            if stop.is_set():
                return
            try:
                self._action()
            except Exception:
                log.exception("%s failed", self._name)
