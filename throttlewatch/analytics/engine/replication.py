"""What changes when the database has replicas: the tables' engines, and the settings that make reads see inserts."""

import re
from dataclasses import dataclass, field

from clickhouse_connect.driver import Client

_SEQUENTIAL = {"select_sequential_consistency": 1}
_QUORUM = {"insert_quorum": "auto", "insert_quorum_parallel": 0, "insert_quorum_timeout": 10_000, "async_insert": 0}


@dataclass(frozen=True)
class Replication:
    """`settings` go with every statement, unless the URL names the same."""

    engine_prefix: str = ""
    settings: dict[str, object] = field(default_factory=dict)

    def adapt(self, statement: str) -> str:
        """`statement`, written for one server, with the engine that this database needs."""
        return re.sub(r"\bENGINE = (?=\w*MergeTree\b)", rf"\g<0>{self.engine_prefix}", statement)


def read_replication(client: Client, database: str) -> Replication:
    [(engine, cloud)] = client.query(
        "SELECT any(engine), getSettingOrDefault('cloud_mode', false) FROM system.databases WHERE name = {name:String}",
        {"name": database},
    ).result_rows
    if cloud:  # It makes each MergeTree a SharedMergeTree, all of whose inserts have a quorum.
        return Replication("", {**_SEQUENTIAL})
    if engine == "Replicated":  # It replicates the schema, but rows only in tables that say so.
        return Replication("Replicated", {**_SEQUENTIAL, **_QUORUM})
    return Replication()
