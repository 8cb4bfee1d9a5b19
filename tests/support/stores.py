"""Stores and brokers for tests. A process can have only one embedded store open at a time.

When THROTTLEWATCH_TEST_CLICKHOUSE holds a server's URL, `store` and `clickhouse_url` use that server.
"""

import os
import secrets
from urllib.parse import urlsplit

import pytest

from tests.support.clickhouse import StandIn
from tests.support.kafka import Broker

SERVER = os.environ.get("THROTTLEWATCH_TEST_CLICKHOUSE")


@pytest.fixture
def store(tmp_path, request):
    from throttlewatch.analytics.engine.store import EventStore

    with EventStore(tmp_path / "data", request.getfixturevalue("clickhouse_url") if SERVER else None) as store:
        yield store


@pytest.fixture(scope="session")
def clickhouse_server(tmp_path_factory):
    if SERVER:
        yield SERVER
    else:
        with StandIn(tmp_path_factory.mktemp("clickhouse")) as server:
            yield server.url


@pytest.fixture
def clickhouse_url(clickhouse_server):
    """The URL of a database that does not exist yet."""
    import clickhouse_connect

    server, database = urlsplit(clickhouse_server)._replace(path=""), f"test_{secrets.token_hex(6)}"
    yield server._replace(path=f"/{database}").geturl()
    with clickhouse_connect.get_client(dsn=server.geturl(), autogenerate_session_id=False) as client:
        client.command(f"DROP DATABASE IF EXISTS {database}")


@pytest.fixture
def server_store(tmp_path, clickhouse_url):
    """A store by URL. It can be open beside an embedded one."""
    from throttlewatch.analytics.engine.store import EventStore

    with EventStore(tmp_path / "server-data", clickhouse_url) as store:
        yield store


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("kafka")) as broker:
        yield broker


@pytest.fixture(scope="session")
def kafka(broker):
    """The broker's `host:port`."""
    return broker.address


@pytest.fixture
def kafka_url(kafka):
    """The URL of a topic that does not exist yet."""
    return f"kafka://{kafka}/test-{secrets.token_hex(6)}"
