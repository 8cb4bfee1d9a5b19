"""Finding, starting and waiting for the real programs that tests use."""

import fcntl
import functools
import os
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.support import forking

ROOT = Path(__file__).parents[2]
THROTTLEWATCH = [sys.executable, "-m", "throttlewatch"]
THROTTLEWATCH_IN_A_SHELL = shlex.join([sys.executable, "-I", "-S", forking.__file__, "--", *THROTTLEWATCH])
_ports = iter(range(20_000, 32_000))


def unavailable(reason):
    """Skip the test, or fail it under CI."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def require(program, package=None):
    """The path of a program that a test cannot do without."""
    return shutil.which(program) or unavailable(f"needs {program}: apt-get install {package or program}")


def free_port():
    """A port that stays this process's own, even while nothing listens on it.

    It lies below the range that the kernel hands out, and a lock on its byte of a file keeps other test runs off it.
    """
    for port in _ports:
        with suppress(OSError), socket.socket() as probe:
            fcntl.lockf(_port_locks(), fcntl.LOCK_EX | fcntl.LOCK_NB, 1, port)
            probe.bind(("127.0.0.1", port))
            return port
    raise RuntimeError("no port is left")


@functools.cache
def _port_locks():
    return os.open(Path(tempfile.gettempdir(), f"throttlewatch-test-ports-{os.getuid()}"), os.O_CREAT | os.O_WRONLY)


def wait_for(condition, what="the condition", timeout=60):
    """Poll something that another process brings about, and return its first truthy value.

    The pauses grow with the wait, so that asking does not take the processor from what is awaited.
    """
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"waited {timeout} s for {what}"
        time.sleep(min(0.5, 0.02 + waited / 3))
    return value


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    """A child process that can be killed and started again. Its output goes to `log`."""

    def __init__(self, command, log, *, port=None, env=None, cwd=None):
        self.command, self.log, self.port, self.cwd = [str(part) for part in command], Path(log), port, cwd
        self.env = {**os.environ, **(env or {})}
        self.popen = None

    def start(self):
        with Path(os.devnull).open("rb") as nothing, self.log.open("ab") as log:
            self.popen = forking.start(self.command, [nothing, log, log], self.env, self.cwd)
        if self.port:
            wait_for(self._ready, f"{self.command[0]} to listen", timeout=120)
        return self

    def _ready(self):
        assert self.popen.poll() is None, f"{self.command[0]} exited:\n{self.output()[-3000:]}"
        return listening(self.port)

    def output(self):
        return self.log.read_text(errors="replace")

    def stop(self, timeout=30):
        """SIGTERM. Returns the exit status."""
        self.popen.terminate()
        return self.popen.wait(timeout)

    def kill(self):
        """SIGKILL, children included."""
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        self.popen.wait()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            if self.popen:
                self.kill()
            raise

    def __exit__(self, *_):
        self.kill()


@contextmanager
def redis_server(directory):
    """A Redis server on loopback, with a `url`."""
    port = free_port()
    command = [require("redis-server"), "--port", port, "--bind", "127.0.0.1", "--save", "", "--dir", directory]
    with Process(command, Path(directory) / "redis.log", port=port) as server:
        server.url = f"redis://127.0.0.1:{port}"
        yield server
