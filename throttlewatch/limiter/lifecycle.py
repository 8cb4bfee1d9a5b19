"""What happens around a limiter: its process forks or exits."""

import asyncio
import atexit
import multiprocessing
import multiprocessing.util
import os
import signal
import weakref
from typing import Any, Protocol


class Resident(Protocol):
    def before_fork(self) -> None: ...
    def after_fork(self, in_child: bool) -> None: ...
    def close(self) -> None: ...


_residents: weakref.WeakSet[Resident] = weakref.WeakSet()
_forking: list[Resident] = []
_imported_by_pid = os.getpid()
_exit_hook_pid = 0


def enrol(resident: Resident) -> None:
    """Tell `resident` of forks, and close it at exit."""
    _residents.add(resident)


def begin_serving() -> bool:
    """Call when a process serves its first request. Returns whether it looks like one of several workers."""
    global _exit_hook_pid
    is_child = multiprocessing.parent_process() is not None
    if is_child and _exit_hook_pid != os.getpid():
        # multiprocessing ends its children without running `atexit`.
        multiprocessing.util.Finalize(None, _close_all, exitpriority=10)
        _exit_hook_pid = os.getpid()
    _close_when_uvicorn_stops()
    under_gunicorn = os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn")
    return is_child or under_gunicorn or os.getpid() != _imported_by_pid


def _close_when_uvicorn_stops() -> None:
    """uvicorn ends the process by a signal, so `atexit` never runs, and only a middleware hears of the lifespan.

    Its server is the owner of the SIGTERM handler.
    """
    server: Any = getattr(signal.getsignal(signal.SIGTERM), "__self__", None)
    is_uvicorn = any(kind.__module__ == "uvicorn.server" for kind in type(server).__mro__)
    if is_uvicorn and "shutdown" not in vars(server):
        shut_down = server.shutdown

        async def shut_down_and_close(*arguments: Any, **options: Any) -> None:
            await shut_down(*arguments, **options)
            await asyncio.to_thread(_close_all)

        server.shutdown = shut_down_and_close


def _close_all() -> None:
    for resident in list(_residents):
        resident.close()


def _before_fork() -> None:
    for resident in sorted(_residents, key=id):
        resident.before_fork()
        _forking.append(resident)


def _after_fork(in_child: bool) -> None:
    residents, _forking[:] = _forking[:], []
    for resident in residents:
        resident.after_fork(in_child)


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
