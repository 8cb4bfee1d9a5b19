"""What the workers of one `pytest -n` run share, and the order that keeps them all busy to the end."""

import gc
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support import forking
from tests.support.services import ROOT

_RUN_DIRECTORY = pytest.StashKey[Path]()


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        config.stash[_RUN_DIRECTORY] = Path(config.workerinput["run_directory"])
    else:
        directory = config.stash[_RUN_DIRECTORY] = Path(tempfile.mkdtemp(prefix="pytest-shared-", dir=_memory_disk()))
        config.add_cleanup(lambda: _clean_up(directory))
        if not config.getoption("quick"):
            config.add_cleanup(_start_fork_server(directory / "fork"))


def _memory_disk():
    """There, the stores and the broker wait for no flush."""
    return "/dev/shm" if Path("/dev/shm").is_dir() and shutil.disk_usage("/dev/shm").free > 2**31 else None


def pytest_collection_finish():
    gc.freeze()  # Or each collection would go through all that has been imported.
    gc.set_threshold(100_000)


def _start_fork_server(address):
    """Returns the function that stops it."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(address))
        listener.listen()
        command = [sys.executable, "-m", forking.__name__, str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=ROOT)
    os.environ[forking.SOCKET_VARIABLE] = str(address)
    return lambda: (server.kill(), server.wait())


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Many tests wait for other processes, which leaves room for more workers than cores."""
    return min(os.cpu_count() + (0 if config.getoption("quick") else 2), 8)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    node.workerinput["run_directory"] = str(node.config.stash[_RUN_DIRECTORY])


def pytest_collection_modifyitems(config, items):
    """Modules with a test that asks for a longer timeout start early, so that the run does not end waiting for it.

    The limiter's come before even those: they fork, which costs far more once a worker has loaded ClickHouse.
    """
    if hasattr(config, "workerinput"):
        long_modules = {item.path for item in items if item.get_closest_marker("timeout")}
        items.sort(key=lambda item: (ROOT / "tests/limiter" not in item.path.parents, item.path not in long_modules))


@pytest.fixture(scope="session")
def run_directory(pytestconfig):
    """One directory for all workers, removed when the last has finished."""
    return pytestconfig.stash[_RUN_DIRECTORY]


def kill_after_run(process, run_directory):
    """Let a `Process` outlive the worker that started it."""
    (run_directory / f"{process.popen.pid}.pid").touch()


def _clean_up(directory):
    for file in directory.glob("*.pid"):
        with suppress(ProcessLookupError):
            os.killpg(int(file.stem), signal.SIGKILL)
    shutil.rmtree(directory, ignore_errors=True)
