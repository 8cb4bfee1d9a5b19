"""Starts our programs by forking a process that has already imported them, which saves most of a second each time.

The child is a real process, with its own arguments, environment, directory, streams and session. Run as a script with
a command line after `--`, this module is that command, for shell scripts. It imports only the standard library.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys

SOCKET_VARIABLE = "THROTTLEWATCH_TEST_FORK_SERVER"
MODULES = {"throttlewatch", "tests.support.clickhouse", "tests.support.preloaded", "tests.support.shifted"}
_READ_AT_START = ("PYTHON", "TZ", "LANG", "LC_", "LD_")
_ENVIRONMENT_AT_START = dict(os.environ)
_LIBRARIES = [
    *("anyio._backends._asyncio", "clickhouse_connect.driver._chdbclient", "pyarrow.acero", "uvloop"),
    *("alembic.operations", "apprise", "apscheduler.schedulers.background", "chdb.state", "kafka", "psycopg"),
    *("sqlalchemy.dialects.postgresql", "sqlalchemy.dialects.sqlite", "uvicorn.protocols.http.httptools_impl"),
]


def start(command, streams, env, cwd):
    """A `Popen`, or as good as one, in a session of its own. `streams` are the standard three, as files."""
    address = os.environ.get(SOCKET_VARIABLE)
    env = {name: str(value) for name, value in env.items()}
    changed = {name for name, _ in env.items() ^ _ENVIRONMENT_AT_START.items()}
    is_ours = command[:2] == [sys.executable, "-m"] and command[2] in MODULES
    if address and is_ours and not any(name.startswith(_READ_AT_START) for name in changed):
        return Forked(address, command[2:], streams, env, cwd)
    stdin, stdout, stderr = streams
    return subprocess.Popen(
        command, stdin=stdin, stdout=stdout, stderr=stderr, env=env, cwd=cwd, start_new_session=True
    )


class Forked:
    def __init__(self, address, arguments, streams, env, cwd):
        self.args, self.returncode = arguments, None
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(address)
            socket.send_fds(server, [b"."], [stream.fileno() for stream in streams])
            server.sendall(json.dumps([arguments, env, os.path.abspath(cwd or ".")]).encode() + b"\n")  # noqa: PTH100
            self._answers = server.makefile("rb", buffering=0)
        self.pid = int(self._answers.readline())

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self._answers], [], [], timeout)[0]:
            with self._answers:
                self.returncode = int(self._answers.readline())
        return self.returncode

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _preload(run_directory):
    import gc
    import importlib
    import pkgutil
    from pathlib import Path

    import throttlewatch
    from tests.support.reuse import start_new_stores_migrated
    from throttlewatch.workarounds import hide_numpy

    hide_numpy()
    ours = [module.name for module in pkgutil.walk_packages(throttlewatch.__path__, "throttlewatch.")]
    for name in [*ours, *_LIBRARIES]:
        if not name.endswith(("__main__", "django", "drf", "pytest_plugin")):
            importlib.import_module(name)
    start_new_stores_migrated(Path(run_directory))
    gc.freeze()  # A collection in the child would copy every page.


def _serve(listener):
    """Returns only in a child, with its request."""
    from contextlib import suppress

    children = {}

    def report_exits():
        while children and (ended := os.waitpid(-1, os.WNOHANG))[0]:
            with children.pop(ended[0]) as caller, suppress(OSError):
                caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(ended[1]))

    select.select([listener], [], [])  # Many runs start no program.
    _preload(os.path.dirname(listener.getsockname()))  # noqa: PTH120
    # The handler only wakes the loop. One that reaped could interrupt itself, or run before a child is listed.
    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(waker.fileno())
    while True:
        if woken in select.select([listener, woken], [], [])[0]:
            woken.recv(4096)
            report_exits()
            continue
        caller, _ = listener.accept()
        streams = socket.recv_fds(caller, 1, 3)[1]
        with caller.makefile("rb") as lines:
            request = lines.readline()
        if not request.endswith(b"\n"):  # The caller was killed as it asked.
            caller.close()
        elif pid := os.fork():
            children[pid] = caller
        else:
            os.setsid()
            caller.sendall(b"%d\n" % os.getpid())
            signal.set_wakeup_fd(-1)
            for each in (listener, woken, waker, caller, *children.values()):
                each.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            return json.loads(request)
        for stream in streams:
            os.close(stream)


def _become(arguments, env, cwd):
    import runpy
    import tempfile

    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.argv, tempfile.tempdir = arguments, None
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", buffering=1, closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    if sys.argv[1] == "--":
        child = start(sys.argv[2:], [sys.stdin, sys.stdout, sys.stderr], os.environ, None)
        for each in (signal.SIGINT, signal.SIGTERM):
            signal.signal(each, lambda number, _: child.send_signal(number))
        sys.exit(child.wait())
    _become(*_serve(socket.socket(fileno=int(sys.argv[1]))))
