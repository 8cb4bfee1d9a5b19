"""Which server this process works for, if any. A server goes by the id of the process that starts its workers."""

import multiprocessing
import os
import sys
import threading
import traceback

_SERVES_ALONE = ("uvicorn.main", "werkzeug.serving", "waitress", "django.test.runner", "pytest_forked")
"""A child process that runs one of these is a server or a test run of its own, whoever started it."""

_imported_by_pid = _forking_pid = os.getpid()
_parent_pid = os.getppid()
_server_pid: int | None = None


def may_be_worker() -> bool:
    """Whether this process may have siblings. `server_pid` settles it, once the process serves."""
    return (
        os.getpid() != _imported_by_pid
        or multiprocessing.parent_process() is not None
        or "--multiprocessing-fork" in sys.orig_argv  # While it imports the main module, it knows of no parent yet.
        or _uwsgi_pid() is not None
        or _is_inside(("gunicorn.workers",))
    )


def server_pid() -> int | None:
    """None if this process turns out to be alone. A process that a worker forks has the worker's server."""
    global _server_pid
    if _server_pid is None:
        _server_pid = _uwsgi_pid()
    if _server_pid is None and os.getppid() == _parent_pid:  # A daemon's parent has gone.
        is_alone = _is_inside(_SERVES_ALONE) and not _is_inside(("gunicorn.workers",))
        _server_pid = None if is_alone else _parent_pid
    return _server_pid


def is_running(pid: int, *, as_this_user: bool = False) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return not as_this_user
    return True


def _uwsgi_pid() -> int | None:
    """Without a master, the first worker starts the others."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "masterpid"):
        return None
    return uwsgi.masterpid() or (uwsgi.workers()[0]["pid"] or os.getpid() if uwsgi.numproc > 1 else None)


def _is_inside(packages: tuple[str, ...]) -> bool:
    """Whether the main thread is running code of one of these. Being imported would prove nothing."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0) or sys._getframe()
    return any(each.f_globals.get("__name__", "").startswith(packages) for each, _ in traceback.walk_stack(frame))


def _before_fork() -> None:
    global _forking_pid
    _forking_pid = os.getpid()


def _after_fork() -> None:
    global _parent_pid
    _parent_pid = _forking_pid


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
