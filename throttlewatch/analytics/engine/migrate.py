"""Applies the numbered SQL files in `migrations/`. Each statement can run twice, so a cut-off run is repeated."""

import re
from importlib.resources import files

from clickhouse_connect.driver import Client
from clickhouse_connect.driver.binding import quote_identifier
from clickhouse_connect.driver.exceptions import ClickHouseError

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.errors import NOTHING_TO_KILL, from_driver
from throttlewatch.analytics.engine.replication import Replication

MIGRATIONS = {
    int(file.name[:4]): file for file in (files(__package__) / "migrations").iterdir() if file.name.endswith(".sql")
}
_LEDGER = "CREATE TABLE IF NOT EXISTS migrations (version UInt32) ENGINE = MergeTree ORDER BY version"


def migrate(client: Client, database: str, replication: Replication) -> None:
    """Bring `database` up to date, creating it if need be. Refuses one that a newer release has migrated."""
    if not client.command(f"EXISTS DATABASE {quote_identifier(database)}"):
        client.command(f"CREATE DATABASE IF NOT EXISTS {quote_identifier(database)}")
    client.database = database
    if not client.command("EXISTS TABLE migrations"):
        client.command(replication.adapt(_LEDGER))
    applied = {version for (version,) in client.query("SELECT version FROM migrations").result_rows}
    if applied - MIGRATIONS.keys():
        raise ThrottlewatchError(
            f"the store has schema version {max(applied)} and this release knows {max(MIGRATIONS)}: "
            "upgrade Throttlewatch"
        )
    for version in sorted(MIGRATIONS.keys() - applied):
        for statement in re.split(r";\s*$", MIGRATIONS[version].read_text("utf-8"), flags=re.MULTILINE):
            try:
                if statement.strip():
                    client.command(replication.adapt(statement))
            except ClickHouseError as error:
                if from_driver(error).code != NOTHING_TO_KILL:
                    raise
        client.command(f"INSERT INTO migrations VALUES ({version})")
