"""The privileges that our account needs on a ClickHouse server."""

from clickhouse_connect.driver.binding import quote_identifier

from throttlewatch.analytics.engine.store import EventStore, StoreError

_ON_DATABASE = ("SELECT", "INSERT", "ALTER TABLE", "CREATE TABLE", "CREATE VIEW", "DROP TABLE", "DROP VIEW")
_SYSTEM_TABLES = ("parts", "mutations", "disks", "processes")
_SYNTAX_ERROR = 62


def needed_grants(database: str) -> list[str]:
    """Each as it stands between GRANT and TO."""
    return [
        *(f"{privilege} ON {quote_identifier(database)}.*" for privilege in _ON_DATABASE),
        *(f"SELECT ON system.{table}" for table in _SYSTEM_TABLES),
    ]


def missing_grants(store: EventStore) -> list[str]:
    if not store.url:
        return []
    try:
        with store.client() as client:
            return [grant for grant in needed_grants(store.database) if not client.command(f"CHECK GRANT {grant}")]
    except StoreError as error:
        if error.code == _SYNTAX_ERROR:  # A server before 24.11 cannot say.
            return []
        raise
