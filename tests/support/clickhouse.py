"""The embedded engine behind ClickHouse's HTTP interface, in a process of its own, standing in for a server.

It is as strict as a server, by ClickHouse's documentation and source. Its tables skip a block that equals a recent one,
as replicated and Cloud tables do, and it has a server's limits on a request.

A database whose name starts with `replicated` acts as a `Replicated` one of whose three replicas is down. With
`replicated_26_8` it is also as old as we allow.
"""

import re
import signal
import sys
from dataclasses import replace
from pathlib import Path

from tests.support.services import ROOT, Process, free_port

PASSWORD = "for-tests"
_DEDUPLICATING = (
    "<merge_tree><non_replicated_deduplication_window>10000</non_replicated_deduplication_window></merge_tree>"
)
_LONGEST_FIELD_BYTES, _MOST_FIELDS = 131_072, 1000
_MUTATES = {"DELETE", "UPDATE", "MATERIALIZE_INDEX", "MATERIALIZE_PROJECTION", "MATERIALIZE_COLUMN", "MATERIALIZE_TTL"}


class StandIn(Process):
    """`kill` and `start` keep its data. `config` is the inside of a ClickHouse configuration file."""

    def __init__(self, directory, config=""):
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "config.xml").write_text(f"<clickhouse>{_DEDUPLICATING}{config}</clickhouse>")
        port = free_port()
        self.url = f"http://default:{PASSWORD}@127.0.0.1:{port}"
        command = [sys.executable, "-m", __name__, directory, port]
        super().__init__(command, directory / "clickhouse.log", port=port, cwd=ROOT)


def _refuse(code, message):
    raise RuntimeError(f"Code: {code}. DB::Exception: {message}")


def _check_size(query):
    fields = [*query.parameters.values(), *query.settings.values()]
    if sum(map(len, query.parameters.values())) > 4096:  # The driver has then sent the statement as a field too.
        fields.append(query.statement)
    if len(fields) > _MOST_FIELDS or any(len(field) > _LONGEST_FIELD_BYTES for field in fields):
        _refuse(1000, "HTML Form Exception: Field value too long")


def _as_replicated(query, run):
    is_old = "replicated_26_8" in (query.database or query.parameters["name"])
    statement, settings = re.sub(rb"^(\s*--.*\n)*\s*", b"", query.statement), query.settings
    if b"FROM system.databases WHERE name" in statement:
        statement = statement.replace(b"any(engine)", b"concat(left(any(engine), 0), 'Replicated')")
        return run(replace(query, statement=statement.replace(b"version()", b"'26.8.1.1'") if is_old else statement))
    if statement.startswith(b"INSERT") and settings.get("insert_quorum_parallel") != "0":
        _refuse(1, "a later read on another replica may miss this insert")
    if re.match(rb"CREATE TABLE.*ENGINE = (?!Replicated)", statement, re.DOTALL):
        _refuse(1, "this table's rows would stay on one replica")

    kinds = set()
    if statement.startswith(b"ALTER"):
        tree = run(replace(query, statement=b"EXPLAIN AST " + statement, default_format="TabSeparated"))
        commands = re.findall(r"AlterCommand (\w+)", tree.decode())
        kinds = {"mutation" if each in _MUTATES else "setting" if "SETTING" in each else "schema" for each in commands}
        if len(kinds) > 1:
            _refuse(392, "For Replicated databases it's not allowed to execute ALTERs of different types")
    if kinds == {"mutation"} and not re.search(rb"mutations_sync = 0\s*$", statement):
        waits_for = settings.get("mutations_sync", "0")
        is_awaited = waits_for != "0" and not (is_old and waits_for == "3")
        run(replace(query, settings=settings | {"mutations_sync": str(int(is_awaited))}))
        if waits_for == "2":
            _refuse(341, "Mutation is not finished because some replicas are inactive right now: three")
        return b""
    if statement.startswith(b"CREATE TABLE"):
        query = replace(query, statement=statement.replace(b"ENGINE = Replicated", b"ENGINE = "))
    answer = run(query)
    is_for_every_replica = kinds - {"mutation"} or re.match(rb"(CREATE|DROP) (TABLE|VIEW)", statement)
    if is_for_every_replica and not settings.get("distributed_ddl_output_mode", "").endswith("_only_active"):
        _refuse(
            159, "Distributed DDL task is not finished on 1 of 3 hosts (0 of them are currently executing the task)"
        )
    return answer


def _serve(directory, port):
    from throttlewatch.analytics.engine.http_interface import HttpInterface

    class Server(HttpInterface):
        def execute(self, query, read_only):
            def run(query):
                # Arrow rows reach the engine through a SELECT, which must be deduplicated as the plain INSERT would be.
                settings = {"deduplicate_insert_select": "enable_even_for_bad_queries", **query.settings}
                return HttpInterface.execute(self, replace(query, settings=settings), read_only)

            _check_size(query)
            is_replicated = (query.database or query.parameters.get("name", "")).startswith("replicated")
            return _as_replicated(query, run) if is_replicated else run(query)

    Server(directory / "engine", port, PASSWORD, str(directory / "config.xml"))
    signal.pause()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]))
