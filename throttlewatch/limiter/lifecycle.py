"""What happens around a limiter: its process forks or exits."""

import atexit
import multiprocessing
import os
import threading
import weakref
from typing import Protocol

from throttlewatch import workarounds


class ForkAware(Protocol):
    def before_fork(self) -> None: ...
    def after_fork(self, in_child: bool) -> None: ...
    def close(self) -> None: ...


_enrolled: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_forking: list[ForkAware] = []
_imported_by_pid = os.getpid()
_exit_hook_pid = 0


def enrol(runtime: ForkAware) -> None:
    """Tell `runtime` of forks, and close it at exit."""
    _enrolled.add(runtime)


def begin_serving() -> bool:
    """Call when a process serves its first request. Returns whether it looks like one of several workers."""
    global _exit_hook_pid
    is_child = multiprocessing.parent_process() is not None
    if is_child and _exit_hook_pid != os.getpid():
        # multiprocessing ends its children without running `atexit`, but waits for their threads.
        threading.Thread(target=_close_after_main_thread, name="throttlewatch-exit", daemon=False).start()
        _exit_hook_pid = os.getpid()
    workarounds.after_uvicorn_shutdown(_close_all)
    under_gunicorn = os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn")
    return is_child or under_gunicorn or os.getpid() != _imported_by_pid


def _close_after_main_thread() -> None:
    threading.main_thread().join()
    _close_all()


def _close_all() -> None:
    for runtime in list(_enrolled):
        runtime.close()


def _before_fork() -> None:
    for runtime in sorted(_enrolled, key=id):
        runtime.before_fork()
        _forking.append(runtime)


def _after_fork(in_child: bool) -> None:
    runtimes, _forking[:] = _forking[:], []
    for runtime in runtimes:
        runtime.after_fork(in_child)


atexit.register(_close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
