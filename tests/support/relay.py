"""A TCP relay on loopback, which can be cut like a cable."""

import socket
import threading
from contextlib import suppress


class Relay:
    """After `cut`, connections stay open and carry nothing, for good. After `repair`, new ones work."""

    def __init__(self, target_port):
        self._target, self._listener = ("127.0.0.1", target_port), socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._cable, self._sockets = threading.Event(), [self._listener]  # The event is set once it is cut.
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._cable.set()

    def repair(self):
        self._cable = threading.Event()

    def reset(self):
        """Repair it, and end the connections that were cut, so that nobody waits for them to time out."""
        cut = self._sockets[1:]
        self.repair()
        for each in cut:
            _hang_up(each)

    def _accept(self):
        with suppress(OSError):
            while True:
                self._connect(self._listener.accept()[0])

    def _connect(self, near):
        try:
            far = socket.create_connection(self._target)
        except OSError:
            near.close()
            return
        self._sockets += [near, far]
        for source, sink in ((near, far), (far, near)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=_carry, args=(source, sink, self._cable), daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for each in self._sockets:
            _hang_up(each)
            each.close()


def _carry(source, sink, cut):
    with suppress(OSError):
        while (data := source.recv(65_536)) and not cut.is_set():
            sink.sendall(data)
    if not cut.is_set():
        _hang_up(sink)


def _hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
