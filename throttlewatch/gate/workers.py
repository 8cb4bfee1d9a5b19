"""The gate's processes: workers that share one socket, and their parent, which replaces any that ends."""

import asyncio
import logging
import multiprocessing
import resource
import signal
import socket
import time
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

import uvloop

from throttlewatch.gate.connection import GateConnection
from throttlewatch.gate.service import Gate
from throttlewatch.limiter import Limiter

log = logging.getLogger("throttlewatch.gate")

BACKLOG = 4096
_SIGNALS = signal.SIGINT, signal.SIGTERM
_DRAIN_SECONDS, _RESTART_SECONDS, _LONGEST_STOP_SECONDS = 0.3, 0.2, 25


def supervise(limiter: Limiter, gate: Gate, listener: socket.socket, count: int) -> None:
    """Until SIGINT or SIGTERM. Even one worker is a child, so that its counters outlast it."""
    workers: list[BaseProcess] = []
    with suppress(ValueError, OSError):  # In a flood, a proxy opens a connection for each request in flight.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)  # Until a worker has its own handlers.
            while len(workers) < count:
                work = multiprocessing.get_context("fork").Process
                workers.append(work(target=lambda: uvloop.run(_work(limiter, gate, listener))))
                workers[-1].start()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
            if wait([worker.sentinel for worker in workers], timeout=1):
                time.sleep(_RESTART_SECONDS)
            for worker in [worker for worker in workers if worker.exitcode is not None]:
                log.warning("The worker %s ended with status %s, and is replaced.", worker.pid, worker.exitcode)
                workers.remove(worker)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    listener.close()
    for worker in workers:
        worker.terminate()
    deadline = time.monotonic() + _LONGEST_STOP_SECONDS
    for worker in workers:
        worker.join(max(0, deadline - time.monotonic()))
        worker.kill()


async def _work(limiter: Limiter, gate: Gate, listener: socket.socket) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in _SIGNALS:
        loop.add_signal_handler(number, stop.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    parent = multiprocessing.parent_process().sentinel  # type: ignore[union-attr]
    loop.add_reader(parent, stop.set)
    limiter.runtime.begin_serving()  # An idle gate sends heartbeats too.
    server = await loop.create_server(lambda: GateConnection(gate.answer), sock=listener, backlog=BACKLOG)
    await stop.wait()
    loop.remove_reader(parent)
    server.close()
    await asyncio.sleep(_DRAIN_SECONDS)
