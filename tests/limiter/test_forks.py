"""A process that forks while it serves, as a handler's process pool makes it do."""

import asyncio
import gc
import socket
from concurrent.futures import ThreadPoolExecutor
from time import time

from tests.support.forks import in_child
from tests.support.limiter import ANN, BOB, call, echo
from tests.support.services import wait_for
from throttlewatch.limiter import RateLimitMiddleware, Request


def test_a_child_is_no_part_of_the_request_that_forked_it(build, sink):
    limiter, seen = build({"p": {"limit": "2/hour", "key": "ip"}}, sink=sink, store="memory"), []

    def work():
        allowed = [limiter.check(Request(ip=BOB)).allowed for _ in range(3)] + [limiter.hit("p", BOB).allowed]
        limiter.close()
        return allowed, [event.ip for event in sink.rejections], sink.counts()["*", "/"]

    async def app(scope, receive, send):
        seen.append(in_child(work))
        await echo(scope, receive, send)

    assert call(RateLimitMiddleware(app, limiter), ip=ANN).status == 200
    assert seen == [([True, True, False, False], [BOB, BOB], (3, 1, 0))]


def test_a_child_leaves_its_parent_s_event_loop_connected_to_redis(build, redis_url):
    limiter = build({"p": {"limit": "9/hour"}}, store=redis_url, store_timeout=3, clock=time)

    async def serve():
        await limiter.ahit("p", "k")
        in_child(gc.collect)
        return (await limiter.ahit("p", "k")).remaining

    assert asyncio.run(serve()) == 7
    assert not limiter.engine.store.faults()


def test_a_child_starts_while_its_parent_is_reading_overrides(build):
    with socket.create_server(("127.0.0.1", 0)) as server:
        limiter = build({"p": {"limit": "9/hour"}}, overrides=f"http://127.0.0.1:{server.getsockname()[1]}")
        limiter.hit("p", "k")
        with server.accept()[0] as connection, ThreadPoolExecutor() as threads:
            connection.recv(4096)
            # More than a socket holds, so that it has been sent only once the body is being read.
            answer = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (2**24 + 1, bytes(2**24))
            sent = threads.submit(connection.sendall, answer)
            wait_for(sent.done, "the limiter to read")
            assert in_child(lambda: limiter.hit("p", "k").allowed)
