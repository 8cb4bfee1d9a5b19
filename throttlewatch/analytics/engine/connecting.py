"""Opens a client: of the engine in this process, of the one in another, or of a server."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import clickhouse_connect
from clickhouse_connect.driver import Client
from clickhouse_connect.driver.httpclient import HttpClient
from clickhouse_connect.driver.httputil import default_pool_manager

from throttlewatch import ThrottlewatchError

# Compiling a query takes longer than nearly any of ours runs.
_WITHOUT_COMPILING = {"compile_expressions": 0, "compile_aggregate_expressions": 0, "compile_sort_description": 0}
_SETTINGS = {"session_timezone": "UTC", "mutations_sync": 2, "async_insert": 0, **_WITHOUT_COMPILING}


def connect_embedded(path: Path) -> Client:
    return clickhouse_connect.get_client(interface="chdb", path=str(path), tz_mode="aware", settings={**_SETTINGS})


def connect_owner(url: str) -> Client:
    """The owner is on loopback, so no proxy that the environment names may see its password."""
    return _connect(url, {}, pool_mgr=default_pool_manager())


def connect_server(url: str, settings: Mapping[str, Any]) -> Client:
    """Each of the URL's options is the driver's or else ClickHouse's setting of that name, and wins over `settings`."""
    options = dict(parse_qsl(urlsplit(url).query))
    try:
        return _connect(url, settings, generic_args=options)
    except (TypeError, ValueError, OSError) as error:
        raise ThrottlewatchError(f"cannot use the `clickhouse` URL with {list(options)}: {error}") from None


@contextmanager
def without_read_timeout(client: Client) -> Iterator[None]:
    if not isinstance(client, HttpClient):
        yield
        return
    usual = client.timeout
    client.timeout = type(usual)(connect=usual.connect_timeout, read=None)
    try:
        yield
    finally:
        client.timeout = usual


def _connect(url: str, settings: Mapping[str, Any], **options: Any) -> Client:
    parts = urlsplit(url)
    return clickhouse_connect.get_client(
        dsn=parts._replace(path="", query="").geturl(),
        secure=parts.scheme == "https",  # The driver would go by the port alone.
        autogenerate_session_id=False,
        connect_timeout=5,
        tz_mode="aware",
        settings={**_SETTINGS, **settings},
        **options,
    )
