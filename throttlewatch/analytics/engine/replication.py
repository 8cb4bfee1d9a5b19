"""What a server needs, with replicas or without: the tables' engines, and the settings for each statement."""

import re
from dataclasses import dataclass, field

from clickhouse_connect.driver import Client

# Replicated tables skip a block that equals a recent one, even if its rows were deleted since.
_EVERY_INSERT_STORED = {"insert_deduplicate": 0, "deduplicate_insert": "disable"}
_SEQUENTIAL = {"select_sequential_consistency": 1, "alter_sync": 1}
_QUORUM = {"insert_quorum": "auto", "insert_quorum_parallel": 0, "insert_quorum_timeout": 10_000}
_ACTIVE_REPLICAS_ONLY = {"mutations_sync": 3}


@dataclass(frozen=True)
class Replication:
    """`settings` go with every statement, unless the URL names the same."""

    engine_prefix: str = ""
    settings: dict[str, object] = field(default_factory=dict)

    def adapt(self, statement: str) -> str:
        """`statement`, written for one server, with the engine that this database needs."""
        return re.sub(r"\bENGINE = (?=\w*MergeTree\b)", rf"\g<0>{self.engine_prefix}", statement)


def read_replication(client: Client, database: str) -> Replication:
    [(engine, cloud, version)] = client.query(
        """SELECT any(engine), getSettingOrDefault('cloud_mode', false), version()
           FROM system.databases WHERE name = {name:String}""",
        {"name": database},
    ).result_rows
    settings = {name: value for name, value in _EVERY_INSERT_STORED.items() if name in client.server_settings}
    if cloud:  # It makes each MergeTree a SharedMergeTree, all of whose inserts have a quorum.
        return Replication("", settings | _SEQUENTIAL | _ACTIVE_REPLICAS_ONLY)
    if engine == "Replicated":  # It replicates the schema, but rows only in tables that say so.
        settings |= {**_SEQUENTIAL, **_QUORUM, "distributed_ddl_output_mode": "throw_only_active"}
        if tuple(map(int, version.split(".")[:2])) >= (26, 10):  # With this value, 26.8 does not wait at all.
            settings |= _ACTIVE_REPLICAS_ONLY
        return Replication("Replicated", settings)
    return Replication("", settings)
