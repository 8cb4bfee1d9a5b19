"""A server on loopback that never finishes its answer."""

import socket
import threading
from contextlib import suppress


class Trickler:
    """It sends one caller `start`, and then a byte every 20 ms. `hung_up` is set once that caller has gone."""

    def __init__(self, start=b"HTTP/1.1 200 OK\r\nX-Slow: ", context=None):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self.hung_up, self._closed = self._listener.getsockname()[1], threading.Event(), threading.Event()
        self.connected = threading.Event()
        threading.Thread(target=self._serve, args=[start, context], daemon=True).start()

    def _serve(self, start, context):
        with suppress(OSError), self._listener.accept()[0] as plain:
            self.connected.set()
            with context.wrap_socket(plain, server_side=True) if context else plain as connection:
                connection.sendall(start)
                while not self._closed.wait(0.02):
                    connection.sendall(b"a")
        self.hung_up.set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closed.set()
        self._listener.close()
