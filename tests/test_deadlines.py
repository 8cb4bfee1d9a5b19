"""A deadline for a whole exchange, as code uses it that has the socket in hand."""

import http.client
import queue
import socket
import threading
from contextlib import closing

import pytest

from tests.support.trickle import Trickler
from throttlewatch import deadlines


def test_a_kept_connection_is_shut_down_at_the_deadline():
    def ask():
        deadlines.watch(connection.sock)
        connection.request("GET", "/")
        return connection.getresponse()

    with Trickler() as server, closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        connection.connect()
        with pytest.raises(TimeoutError):
            deadlines.within(0.1, ask)
        assert server.hung_up.wait(60)


def test_an_exchange_in_time_gives_its_result_or_its_error_and_keeps_its_connection():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        assert deadlines.within(60, lambda: deadlines.watch(ours) or ours.send(b"a")) == 1
        with pytest.raises(ZeroDivisionError):
            deadlines.within(60, lambda: deadlines.watch(ours) or 1 / 0)
        ours.sendall(b"b")
        ours.close()
        assert theirs.makefile("rb").read() == b"ab"


def test_an_exchange_whose_name_lookup_outlasts_the_deadline_connects_to_nothing():
    resolved, outcomes = threading.Event(), queue.Queue()

    def connect():
        resolved.wait(60)
        try:
            outcomes.put(socket.create_connection(("127.0.0.1", server.port)))
        except OSError as error:
            outcomes.put(error)

    deadlines.watch_new_connections()
    with Trickler() as server:
        with pytest.raises(TimeoutError):
            deadlines.within(0.01, connect)
        resolved.set()
        assert isinstance(outcomes.get(timeout=60), TimeoutError)
        assert not server.connected.is_set()
