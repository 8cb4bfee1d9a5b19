"""A deadline for a whole exchange over the network. It needs only the standard library.

A socket's timeout starts again with each read, so a peer that sends a byte at a time could hold its caller for ever.
"""

import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar

Result = TypeVar("Result")


class _Connections:
    """Duplicates of an exchange's sockets, since TLS takes over the originals and libraries close them at will."""

    def __init__(self) -> None:
        self._duplicates: list[socket.socket] = []
        self._is_late = False
        self._changing = threading.Lock()

    def add(self, connection: socket.socket) -> None:
        with self._changing:
            if self._is_late:
                raise TimeoutError("timed out")
            self._duplicates.append(socket.fromfd(connection.fileno(), connection.family, connection.type))
            self._duplicates[-1].settimeout(connection.gettimeout())  # The two share their blocking mode.

    def release(self, *, is_late: bool) -> None:
        with self._changing:
            self._is_late = is_late
            while self._duplicates:
                with suppress(OSError), self._duplicates.pop() as duplicate:
                    if is_late:
                        duplicate.shutdown(socket.SHUT_RDWR)


_connections: ContextVar[_Connections | None] = ContextVar("connections", default=None)


def within(seconds: float, exchange: Callable[[], Result]) -> Result:
    """Run `exchange` on a thread of its own, and raise `TimeoutError` if it takes longer, name lookups included.

    The sockets that it had watched are then shut down, which ends that thread, and it can watch no more.
    """
    connections, outcome = _Connections(), Future[Result]()

    def run() -> None:
        _connections.set(connections)
        try:
            outcome.set_result(exchange())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=copy_context().run, args=[run], name="exchange", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # An interpreter that is exiting starts no thread, and last events must still go out.
        return exchange()
    try:
        thread.join(seconds)
    finally:
        connections.release(is_late=(is_late := not outcome.done()))
    if is_late:
        raise TimeoutError("timed out")
    return outcome.result()


def watch(connection: socket.socket) -> None:
    """Inside an exchange, before each use of a new or a kept connection. Raises `TimeoutError` if it is too late."""
    if connections := _connections.get():
        connections.add(connection)


@cache
def watch_new_connections() -> None:
    """From now on, `watch` whatever any library connects inside an exchange.

    An audit hook stays for the life of the process, so this is for our own processes and not for an application's.
    """

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "socket.connect":
            watch(arguments[0])

    sys.addaudithook(on_event)
