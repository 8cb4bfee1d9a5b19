"""Stopping a command that runs until it is told to."""

import signal
import threading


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
