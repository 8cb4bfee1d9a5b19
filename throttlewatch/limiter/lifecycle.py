"""What happens around a limiter: its process forks or exits."""

import atexit
import multiprocessing
import os
import sys
import threading
import weakref
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, Protocol

from throttlewatch import workarounds


class ForkAware(Protocol):
    def before_fork(self) -> None: ...
    def after_fork(self, in_child: bool) -> None: ...
    def close(self) -> None: ...


_enrolled: weakref.WeakSet[ForkAware] = weakref.WeakSet()
_forking: list[ForkAware] = []
_abandoned: list[object] = []
_imported_by_pid = os.getpid()
_exit_hook_pid = 0


def enrol(runtime: ForkAware) -> None:
    """Tell `runtime` of forks, and close it at exit."""
    _enrolled.add(runtime)
    if is_before_uwsgi_fork():
        _hear_of_uwsgi_forks()


def enrolled() -> list[ForkAware]:
    return list(_enrolled)


def abandon(inherited: object) -> None:
    """Keep a parent's connection unused for good, so that no finaliser in the child closes it.

    Closing may wait for a lock that a thread of the parent held, or take a socket off the parent's event loop.
    """
    _abandoned.append(inherited)


def is_before_uwsgi_fork() -> bool:
    """uWSGI forks with no warning, so until then no thread may run that could be holding a lock."""
    uwsgi = sys.modules.get("uwsgi")
    return hasattr(uwsgi, "worker_id") and not (uwsgi.worker_id() or uwsgi.mule_id())  # type: ignore[union-attr]


@cache
def _hear_of_uwsgi_forks() -> None:
    """It runs none of Python's fork hooks, and has room for one of its own, which `uwsgidecorators` takes over."""
    uwsgi: Any = sys.modules["uwsgi"]
    if uwsgi.masterpid() and not hasattr(uwsgi, "post_fork_hook"):
        with suppress(ImportError):
            import_module("uwsgidecorators")  # Now, or the application's own import would later displace our hook.
    earlier = getattr(uwsgi, "post_fork_hook", lambda: None)

    def after_fork() -> None:
        _before_fork()
        _after_fork(True)
        earlier()

    uwsgi.post_fork_hook = after_fork


def begin_serving() -> bool:
    """Call when a process serves its first request. Returns whether it looks like one of several workers."""
    global _exit_hook_pid
    is_child = multiprocessing.parent_process() is not None
    if is_child and _exit_hook_pid != os.getpid():
        # multiprocessing ends its children without running `atexit`, but waits for their threads.
        threading.Thread(target=_close_after_main_thread, name="throttlewatch-exit", daemon=False).start()
        _exit_hook_pid = os.getpid()
    if (signals := sys.modules.get("celery.signals")) is not None:  # Nor does Celery's pool run `atexit`.
        signals.worker_process_shutdown.connect(close_all)
    workarounds.after_uvicorn_shutdown(close_all)
    under_gunicorn = os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn")
    return is_child or under_gunicorn or os.getpid() != _imported_by_pid


def _close_after_main_thread() -> None:
    threading.main_thread().join()
    close_all()


def close_all(**_signal: object) -> None:
    for runtime in enrolled():
        runtime.close()


def _before_fork() -> None:
    for runtime in sorted(_enrolled, key=id):
        runtime.before_fork()
        _forking.append(runtime)


def _after_fork(in_child: bool) -> None:
    runtimes, _forking[:] = _forking[:], []
    for runtime in runtimes:
        runtime.after_fork(in_child)


atexit.register(close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
