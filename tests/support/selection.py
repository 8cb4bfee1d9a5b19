"""Which tests a run takes.

`pytest --long` runs those marked `long`, which repeat a scenario for confidence. Any other run leaves them out.

`pytest --quick` runs those that need nothing but Python. Nobody marks them: a test is left out if it asks for a store
or a browser, and skipped as soon as it starts a process or ClickHouse.
"""

import sys

import pytest

_STARTS_A_PROCESS = {"os.fork", "os.posix_spawn", "subprocess.Popen"}
_SLOW_FIXTURES = {"migrated_engine", "_parked_browser"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that start no process and no ClickHouse")
    parser.addoption("--long", action="store_true", help="only the tests marked `long`")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: repeats a scenario for confidence; `make test-long` runs it")


def pytest_collection_modifyitems(config, items):
    def is_taken(item):
        if config.getoption("quick") and _SLOW_FIXTURES.intersection(item.fixturenames):
            return False
        return bool(item.get_closest_marker("long")) == config.getoption("long")

    config.hook.pytest_deselected(items=[item for item in items if not is_taken(item)])
    items[:] = filter(is_taken, items)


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
