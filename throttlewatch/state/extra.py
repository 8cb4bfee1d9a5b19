"""Loads PostgreSQL's driver, which is an optional install, only when a URL asks for it."""

from typing import TYPE_CHECKING

from throttlewatch import ThrottlewatchError

if TYPE_CHECKING:
    from throttlewatch.state.postgres import PostgresServer


def postgres_server(url: str) -> "PostgresServer":
    try:
        from throttlewatch.state.postgres import PostgresServer
    except ModuleNotFoundError:
        raise ThrottlewatchError("`state` needs the postgres extra: pip install '.[server,postgres]'") from None
    return PostgresServer(url)
