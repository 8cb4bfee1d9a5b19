"""Runs the limits script on one Redis server, from threads or event loops, with a short timeout and no backing off.

It uses redis-py's connections without its client, whose pool and retry layers cost more than the round trip.
"""

import asyncio
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from importlib.resources import files
from math import inf
from typing import Any

import redis
import redis.asyncio
from redis.exceptions import NoScriptError, ResponseError

from throttlewatch.limiter import lifecycle

SCRIPT = files(__package__).joinpath("limits.lua").read_bytes()

FAILURES = (redis.RedisError, OSError)

Call = Sequence[bytes | int]
"""The number of keys, the keys, then the arguments."""

_TICKS = 10
_WORTH_OF_A_LATE_TICK = 0.2


def connection_options(timeout_seconds: float | None) -> dict[str, Any]:
    return {"socket_timeout": timeout_seconds, "socket_connect_timeout": timeout_seconds, "protocol": 2}


class Link:
    """Every call raises one of `FAILURES` when Redis cannot answer."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        """It connects at the first call. Raises `ValueError` or `TypeError` for a URL's unknown options."""
        self.url, self._timeout_seconds = url, timeout_seconds
        self._pool = redis.ConnectionPool.from_url(url, **connection_options(timeout_seconds))
        self._async_pool = redis.asyncio.ConnectionPool.from_url(url, **connection_options(None))
        _connection(self._pool)
        self._idle: list[Any] = []
        self._by_loop: dict[asyncio.AbstractEventLoop, _LoopConnection] = {}
        self._script = SCRIPT
        self._digest = hashlib.sha1(SCRIPT, usedforsecurity=False).hexdigest().encode()

    def call(self, call: Call) -> bytes:
        try:
            connection, was_open = self._idle.pop(), True
        except IndexError:
            connection, was_open = _connection(self._pool), False
        try:
            reply = self._exchange(connection, call)
        except redis.ConnectionError:
            if not was_open:
                raise
            reply = self._exchange(connection, call)  # The server closed it while it was idle, as a restart does.
        self._idle.append(connection)  # Not after an exception, which may have left its reply unread.
        return reply

    def _exchange(self, connection: Any, call: Call) -> bytes:
        try:
            connection.send_command(b"EVALSHA", self._digest, *call, check_health=False)
            reply: bytes = connection.read_response()
        except NoScriptError:
            connection.send_command(b"EVAL", self._script, *call, check_health=False)
            reply = connection.read_response()
        return reply

    def submit(self, call: Call) -> "asyncio.Future[bytes]":
        """Start a call on the running loop. Calls from one loop run in order."""
        loop = asyncio.get_running_loop()
        pipeline = self._by_loop.get(loop)
        if pipeline is None:
            pipeline = _LoopConnection(
                loop, _connection(self._async_pool), self._script, self._digest, self._timeout_seconds
            )
            self._by_loop = {other: kept for other, kept in self._by_loop.items() if not other.is_closed()} | {
                loop: pipeline
            }
        return pipeline.submit(call)

    def after_fork(self) -> None:
        lifecycle.abandon(self._by_loop)
        self._idle, self._by_loop = [], {}

    def close(self) -> None:
        idle, by_loop = self._idle, self._by_loop
        self._idle, self._by_loop = [], {}
        for connection in idle:
            connection.disconnect()
        for pipeline in by_loop.values():
            pipeline.close()


def _connection(pool: Any) -> Any:
    return pool.connection_class(**pool.connection_kwargs)


_Batch = list[tuple[Call, "asyncio.Future[bytes]"]]


class _LoopConnection:
    """One loop's connection. Calls that arrive during a round trip share the next, so a burst needs no more sockets."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, connection: Any, script: bytes, digest: bytes, timeout_seconds: float
    ) -> None:
        self._loop, self._connection, self._script, self._digest = loop, connection, script, digest
        self._tick_seconds = timeout_seconds / _TICKS
        self._waiting: _Batch = []
        self._task: asyncio.Task[None] | None = None
        self._closing = False

    def submit(self, call: Call) -> "asyncio.Future[bytes]":
        reply = self._loop.create_future()
        self._waiting.append((call, reply))
        self._work()
        return reply

    def close(self) -> None:
        self._closing = True
        with suppress(RuntimeError):  # The loop has closed, and its sockets with it.
            self._loop.call_soon_threadsafe(self._work)

    def _work(self) -> None:
        if self._task is None or self._task.done():
            self._task = self._loop.create_task(self._run())

    async def _run(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            may_be_stale = self._connection.is_connected
            try:
                async with asyncio.timeout(None) as timeout:
                    self._count_down(timeout, _TICKS)
                    try:
                        await self._exchange(batch)
                    except redis.ConnectionError:
                        if not may_be_stale:
                            raise
                        await self._exchange([entry for entry in batch if not entry[1].done()])
                    finally:
                        self._timer.cancel()
            except Exception as error:
                failure = error if isinstance(error, redis.RedisError) else redis.ConnectionError(repr(error))
                batch, self._waiting = batch + self._waiting, []
                for _, reply in batch:
                    _settle(reply, failure)
                await self._connection.disconnect(nowait=True)
        if self._closing:
            await self._connection.disconnect(nowait=True)

    def _count_down(self, timeout: asyncio.Timeout, ticks: float, due: float = inf) -> None:
        """Time in which the loop was held up hardly counts, since it could not have read an answer then."""
        now = self._loop.time()
        if due < inf:
            ticks -= 1 if now < due + max(self._tick_seconds, 0.005) else _WORTH_OF_A_LATE_TICK
        if ticks <= 0:
            timeout.reschedule(now)
        else:
            due = now + self._tick_seconds
            self._timer = self._loop.call_at(due, self._count_down, timeout, ticks, due)

    async def _exchange(self, batch: _Batch, load: bool = False) -> None:
        commands = [(b"EVALSHA", self._digest, *call) for call, _ in batch]
        if load:
            commands[0] = (b"EVAL", self._script, *batch[0][0])
        await self._connection.send_packed_command(self._connection.pack_commands(commands), check_health=False)
        unknown: _Batch = []
        for call, reply in batch:
            try:
                _settle(reply, await self._connection.read_response())
            except NoScriptError:
                unknown.append((call, reply))
            except ResponseError as error:
                _settle(reply, error)
        if unknown:
            await self._exchange(unknown, load=True)


def _settle(reply: "asyncio.Future[bytes]", outcome: bytes | Exception) -> None:
    if reply.done():
        return
    if isinstance(outcome, Exception):
        reply.set_exception(outcome)
    else:
        reply.set_result(outcome)
