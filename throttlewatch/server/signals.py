"""Stopping a command by a signal."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("throttlewatch")


def stop_on_signal(*, second_kills: bool = False) -> threading.Event:
    """An event that SIGINT or SIGTERM sets."""
    stop = threading.Event()

    def ask_to_stop(number: int, frame: object) -> None:
        if second_kills:
            signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=stop.set).start()  # The interrupted thread may hold the event's lock.

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, ask_to_stop)
    return stop


def exit_after(seconds: float) -> threading.Timer:
    """Unless it is cancelled, end the process, whatever its threads are waiting for."""

    def give_up() -> None:
        log.error("stopping took over %g s, so the work in hand is abandoned; does a database not answer?", seconds)
        os._exit(1)

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    return timer


@contextmanager
def interrupted_by_sigterm() -> Iterator[None]:
    """SIGTERM raises KeyboardInterrupt, so that work under way is undone as after Ctrl-C."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
