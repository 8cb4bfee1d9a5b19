"""Queries from ClickHouse's own drivers: the formats and settings that they may choose, and their compression."""

import re
import struct
from collections.abc import Collection
from dataclasses import replace

import pyarrow as pa
from clickhouse_cityhash.cityhash import CityHash128

from throttlewatch.analytics.engine.http_protocol import HttpQuery
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.user_sql import guard
from throttlewatch.analytics.user_sql.errors import QueryRefused
from throttlewatch.analytics.user_sql.statements import read_statement

_UNKNOWN_FORMAT, _UNKNOWN_DATABASE, _BAD_ARGUMENTS = 73, 81, 36
_BLOCK_BYTES, _LZ4 = 2**20, 0x82
# clickhouse-go reads this first answer in its own revision of the Native format, and the rest in the one that it names.
# The embedded engine writes only revision 0, which lacks a block's header and a flag after each column's type.
_HELLO = "SELECT displayName(), version(), revision(), timezone()"
_OUR_HELLO = "SELECT 'throttlewatch' AS `displayName()`, version(), toUInt32(0) AS `revision()`, timezone()"
_CUSTOM_SERIALIZATION_REVISION, _BLOCK_INFO = 54454, struct.pack("<B?BiB", 1, False, 2, -1, 0)
# Others read a schema or a template from a file, or reach a registry.
_FORMATS = re.compile(
    r"(?:RowBinary|TabSeparated(?:Raw)?|TSV(?:Raw)?|CSV|JSONCompact(?:Strings)?EachRow)(?:WithNames(?:AndTypes)?)?"
    r"|JSON(?:Compact)?(?:Strings|Columns)?|JSON(?:Strings)?EachRow|JSONLines|NDJSON"
    r"|Native|Arrow|ArrowStream|Parquet|Pretty(?:Compact|Space)?(?:NoEscapes)?|Vertical|Markdown|Values|Null",
    re.IGNORECASE,
)
_SETTINGS = re.compile(
    r"output_format_(?:json|arrow|parquet|csv|tsv|binary|native|pretty|decimal)_\w+|format_(?:csv|tsv)_\w+"
    r"|date_time_(?:input|output)_format|session_timezone|cast_string_to_dynamic_use_inference|join_use_nulls"
    r"|max_execution_time|max_result_rows|result_overflow_mode|limit|offset|log_comment|readonly|extremes"
    r"|max_block_size|describe_\w+|print_pretty_type_names|show_table_uuid_in_table_create_query_if_not_nil"
)


def run_for_driver(store: EventStore, query: HttpQuery, tables: Collection[str]) -> tuple[bytes, str]:
    """The body of the answer, and its format. No row limit applies, since a driver could not be told of it."""
    if query.database not in (None, "default", store.database):
        raise QueryRefused(f"there is no database {query.database}; use {store.database}", _UNKNOWN_DATABASE)
    if refused := [name for name in query.settings if not _SETTINGS.fullmatch(name)]:
        raise QueryRefused(f"the setting {refused[0]} cannot be changed here")
    try:
        seconds = float(query.settings.get("max_execution_time", 0))
    except ValueError:
        raise QueryRefused("max_execution_time must be a number of seconds", _BAD_ARGUMENTS) from None
    with guard.slot(store):
        sql = query.statement.decode(errors="surrogateescape")
        is_hello = sql.strip() == _HELLO
        statement = read_statement(
            store, _OUR_HELLO if is_hello else sql, tables, guard.MAX_QUERY_BYTES, from_driver=True
        )
        format_name = statement.format_name or query.default_format
        if not _FORMATS.fullmatch(format_name):
            raise QueryRefused(f"the format {format_name} is not offered here", _UNKNOWN_FORMAT)
        result = guard.execute(
            store,
            replace(statement, format_name=format_name),
            tables,
            query.parameters,
            query.settings,
            seconds if 0 < seconds < guard.MAX_SECONDS else None,
        )
        if is_hello and format_name == "Native" and query.revision >= _CUSTOM_SERIALIZATION_REVISION:
            result = _BLOCK_INFO + re.sub(rb"\x06(?:String|UInt32)", b"\\g<0>\0", result)
        return (_in_blocks(result) if query.compress else result), format_name


def _in_blocks(data: bytes) -> bytes:
    """ClickHouse's own framing, which the JDBC driver asks for: a checksum, the method, both sizes, and LZ4."""
    blocks = []
    for start in range(0, len(data), _BLOCK_BYTES):
        plain = data[start : start + _BLOCK_BYTES]
        packed = pa.compress(plain, "lz4_raw", asbytes=True)
        block = struct.pack("<BII", _LZ4, 9 + len(packed), len(plain)) + packed
        blocks += [struct.pack("<QQ", *divmod(CityHash128(block), 2**64)), block]
    return b"".join(blocks)
