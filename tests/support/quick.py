"""`pytest --quick` runs the tests that need nothing but Python.

Nobody marks a test. It is left out if it asks for a store, and skipped as soon as it starts a process or ClickHouse.
"""

import sys

import pytest

_STARTS_A_PROCESS = {"os.fork", "os.posix_spawn", "subprocess.Popen"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that start no process and no ClickHouse")


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if "migrated_engine" in item.fixturenames])
        items[:] = [item for item in items if "migrated_engine" not in item.fixturenames]


@pytest.fixture(scope="session", autouse=True)
def _skip_slow_tests(pytestconfig):
    def watch(event, arguments):
        if running and (event in _STARTS_A_PROCESS or (event == "import" and arguments[0] == "chdb")):
            pytest.skip("starts a process or ClickHouse")

    running = True
    if pytestconfig.getoption("quick"):
        sys.addaudithook(watch)
    yield
    running = False
