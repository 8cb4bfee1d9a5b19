"""Which server this process works for, if any. A server goes by the id of the process that starts its workers.

The children of one process are its workers, except a child that listens on a port of its own: that is another server.
"""

import ctypes
import multiprocessing
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path

_libc = ctypes.CDLL(None)
_imported_by_pid = _forking_pid = os.getpid()
_parent_pid = os.getppid()
_server_pid: int | None = None


def may_be_worker() -> bool:
    """Whether this process may have siblings. `server_pid` settles it, once the process serves."""
    return _is_child() or _uwsgi_pid() is not None or _is_under_gunicorn()


def server_pid() -> int | None:
    """None if this process turns out to be alone. A process that a worker forks has the worker's server."""
    global _server_pid
    if (pid := _uwsgi_pid()) is not None:
        return pid
    # gunicorn's master has the same environment as its workers, but no socket yet while it loads the application.
    if has_own_port() or not (_is_child() or _listeners() or sys.platform != "linux"):
        return None
    if _server_pid is None and os.getppid() == _parent_pid:  # A daemon's parent has gone.
        _server_pid = _parent_pid
    return _server_pid


def has_own_port() -> bool:
    """Workers have their parent's sockets, or bind one port together. Only Linux lets us see."""
    listeners = _listeners()
    if not any(_option(each, socket.SO_DOMAIN) != socket.AF_UNIX for each in listeners):
        return False
    if any(_option(each, socket.SO_REUSEPORT) for each in listeners):
        return False
    starter = multiprocessing.parent_process()
    try:
        held = {name for pid in {os.getppid(), starter and starter.pid} - {None} for name in _sockets(pid).values()}
    except OSError:  # It is another user's, as a master is whose workers give up their privileges.
        return False
    return held.isdisjoint(listeners.values())


def _is_under_gunicorn() -> bool:
    return os.environ.get("SERVER_SOFTWARE", "").startswith("gunicorn")


def is_running(pid: int, *, as_this_user: bool = False) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        return not as_this_user
    return True


def _is_child() -> bool:
    return (
        os.getpid() != _imported_by_pid
        or multiprocessing.parent_process() is not None
        or "--multiprocessing-fork" in sys.orig_argv  # While it imports the main module, it knows of no parent yet.
    )


def _uwsgi_pid() -> int | None:
    """Without a master, the first worker starts the others."""
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "masterpid"):
        return None
    return uwsgi.masterpid() or (uwsgi.workers()[0]["pid"] or os.getpid() if uwsgi.numproc > 1 else None)


def _sockets(pid: object) -> dict[int, str]:
    """By descriptor, the kernel's name for each socket of a process."""
    found = {}
    for path in list(Path(f"/proc/{pid}/fd").iterdir()):
        with suppress(FileNotFoundError):
            found[int(path.name)] = str(path.readlink())
    return {descriptor: name for descriptor, name in found.items() if name.startswith("socket:")}


def _listeners() -> dict[int, str]:
    with suppress(OSError):
        return {each: name for each, name in _sockets("self").items() if _option(each, socket.SO_ACCEPTCONN)}
    return {}


def _option(descriptor: int, option: int) -> int:
    """To wrap it in a `socket` could make the application's own non-blocking."""
    value, size = ctypes.c_int(), ctypes.c_uint(4)
    _libc.getsockopt(descriptor, socket.SOL_SOCKET, option, ctypes.byref(value), ctypes.byref(size))
    return value.value


def _before_fork() -> None:
    global _forking_pid
    _forking_pid = os.getpid()


def _after_fork() -> None:
    global _parent_pid
    _parent_pid = _forking_pid


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
