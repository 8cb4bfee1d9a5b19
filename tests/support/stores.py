"""Stores and brokers for tests. A process can have only one embedded store open at a time.

When THROTTLEWATCH_TEST_CLICKHOUSE holds a server's URL, `store` and `clickhouse_url` use that server. When it
holds `stand-in`, `store` uses the stand-in too.
"""

import json
import os
import secrets
import tempfile
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from filelock import FileLock

from tests.support import reuse
from tests.support.clickhouse import StandIn
from tests.support.kafka import TokenBroker
from tests.support.parallel import kill_after_run

SERVER = os.environ.get("THROTTLEWATCH_TEST_CLICKHOUSE")
_kept = reuse.KeptEngine()


@pytest.fixture(scope="session")
def migrated_engine(run_directory):
    """The embedded engine's directory, with empty tables. Copying it is quicker than migrating a new one."""
    return reuse.migrated_engine_in(run_directory)


@pytest.fixture(scope="session", autouse=True)
def _new_stores_start_migrated(run_directory):
    reuse.start_new_stores_migrated(run_directory)


@pytest.fixture
def store(tmp_path, request, run_directory, migrated_engine):
    """Empty, with `tmp_path / "data"` as its data directory. This process has its engine."""
    from throttlewatch.analytics.engine.store import EventStore

    if SERVER:
        with EventStore(tmp_path / "data", request.getfixturevalue("clickhouse_url")) as store:
            yield store
    else:
        with _kept.store(tmp_path / "data", run_directory) as store:
            yield store


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    if fixturedef.scope != "function":  # It may open a store of its own.
        _kept.close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    definitions = item._fixtureinfo.name2fixturedefs.get("store")
    if not definitions or definitions[-1].func.__module__ != __name__:
        _kept.close()


def pytest_unconfigure():
    _kept.close()


@pytest.fixture(scope="session")
def clickhouse_server(tmp_path_factory):
    if SERVER and SERVER != "stand-in":
        yield SERVER
    else:
        with StandIn(tmp_path_factory.mktemp("clickhouse")) as server:
            yield server.url


def _new_database(server, kind="test"):
    return urlsplit(server)._replace(path=f"/{kind}_{secrets.token_hex(6)}").geturl()


def _drop(url):
    from throttlewatch.analytics.engine.connecting import connect_server

    with connect_server(url, {}) as client:
        client.command(f"DROP DATABASE IF EXISTS {urlsplit(url).path.strip('/')}")


@pytest.fixture
def new_clickhouse_url(clickhouse_server):
    """The URL of a database that does not exist yet."""
    yield (url := _new_database(clickhouse_server))
    _drop(url)


@pytest.fixture(scope="session")
def _spare_databases(clickhouse_server):
    yield (spare := [])
    for store, _ in spare:
        store.close()
        _drop(store.url)


@pytest.fixture
def clickhouse_url(clickhouse_server, _spare_databases, tmp_path_factory):
    """The URL of a database with empty tables. On the stand-in it is replicated, with one replica down."""
    from throttlewatch.analytics.engine.store import EventStore

    if not _spare_databases:
        store = EventStore(tmp_path_factory.mktemp("database"), _new_database(clickhouse_server, "replicated"))
        _spare_databases.append((store, reuse.schema_of(store)))
    store, schema = _spare_databases.pop()
    yield store.url
    if reuse.emptied(store, schema):
        _spare_databases.append((store, schema))
    else:
        store.close()
        _drop(store.url)


@pytest.fixture
def server_store(tmp_path, clickhouse_url):
    """A store by URL. It can be open beside an embedded one."""
    from throttlewatch.analytics.engine.store import EventStore

    with EventStore(tmp_path / "server-data", clickhouse_url) as store:
        yield store


@pytest.fixture(scope="session")
def broker(run_directory):
    """The addresses and certificate of the one broker that all workers share. To kill one, start your own `Broker`."""
    description = run_directory / "broker.json"
    with FileLock(f"{description}.lock"):
        if not description.exists():
            broker = TokenBroker(tempfile.mkdtemp(dir=run_directory, prefix="kafka")).__enter__()
            kill_after_run(broker, run_directory)
            names = ("address", "tls_address", "sasl_address", "oauth_address", "iam_address")
            names += ("certificate", "key", "iam_mocks")
            description.write_text(json.dumps({name: str(getattr(broker, name)) for name in names}))
    return SimpleNamespace(**json.loads(description.read_text()))


@pytest.fixture(scope="session")
def kafka(broker):
    """The broker's `host:port`."""
    return broker.address


@pytest.fixture
def kafka_url(kafka):
    """The URL of a topic that does not exist yet."""
    return f"kafka://{kafka}/test-{secrets.token_hex(6)}"
