"""Reads a user's text with ClickHouse's own parser, and passes on only a statement that is allowed."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import msgspec

from throttlewatch.analytics.engine.store import EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.user_sql.allow_list import ONLY_READING, Names, check_tree, read_catalog
from throttlewatch.analytics.user_sql.errors import QueryRefused, name_the_typo

_UNKNOWN_FUNCTION, _SYNTAX_ERROR = 46, 62
# DESCRIBE and its kin have no tree of their own. Each is allowed where a SELECT from the same place would be.
_PARSE = r"""
    WITH formatQuerySingleLine({sql:String}) AS whole, ' FORMAT (\\w+)$' AS format_clause
    SELECT replaceRegexpOne(whole, format_clause, '') AS canonical, extract(whole, format_clause), parseQueryToJSON(
        replaceRegexpOne(canonical, '^(DESCRIBE TABLE|SHOW CREATE TABLE|EXISTS TABLE) ?', 'SELECT * FROM '))"""
_PARSER_NOISE = re.compile(r"[:. ]{0,4}(?:Expected one of: .{200}|In scope .{0,20}formatQuery).*", re.DOTALL)
_QUOTED = re.compile(r"(\w\()?(['`])(?:\\.|(?!\2).)*+\2")
_ISO_TIME = re.compile(r"'\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d(?::?\d\d)?)?'", re.IGNORECASE)


@dataclass(frozen=True)
class Statement:
    """`sql` is the engine's normalized form, which is what was checked and what may run. It lacks the FORMAT clause."""

    sql: str
    format_name: str
    names: Names

    def with_times_parsed(self) -> Self:
        """ClickHouse prints times in ISO 8601, but compares a column with no such text. Arguments are left alone."""

        def parsed(found: re.Match[str]) -> str:
            text = found[0]
            return f"parseDateTime64BestEffort({text.upper()}, 6, 'UTC')" if _ISO_TIME.fullmatch(text) else text

        return replace(self, sql=_QUOTED.sub(parsed, self.sql))


def _syntax_error(store: EventStore, sql: str) -> str:
    try:
        store.query(_PARSE, {"sql": sql})
    except StoreError as error:
        return str(error)
    return ""


def read_statement(
    store: EventStore, sql: str, tables: Collection[str], max_bytes: int, *, from_driver: bool = False
) -> Statement:
    """A driver may also choose a format, and ask about the schema and its session."""
    if len(sql.encode(errors="replace")) > max_bytes:  # First, as a reader may have cut it in mid-character.
        raise QueryRefused(f"the query is longer than the limit of {max_bytes // 1024} KiB", _SYNTAX_ERROR)
    try:
        sql.encode()
    except UnicodeError:
        raise QueryRefused("the query is not valid UTF-8", _SYNTAX_ERROR) from None
    if not sql.strip():
        raise QueryRefused("the query is empty", _SYNTAX_ERROR)
    sql = sql.removeprefix("\ufeff")
    try:
        [(canonical, format_name, tree)] = store.query(_PARSE, {"sql": sql})
    except StoreUnavailable:
        raise
    except StoreError as error:
        if error.code == _UNKNOWN_FUNCTION:
            raise StoreError("SQL queries need ClickHouse 26.8 or newer") from None
        if "does not support JSON serialization" in str(error):
            raise QueryRefused(ONLY_READING) from None
        message = name_the_typo(_PARSER_NOISE.sub("", str(error)), sql, partial(_syntax_error, store))
        raise QueryRefused(message, error.code or _SYNTAX_ERROR) from None
    try:
        names = check_tree(msgspec.json.decode(tree), read_catalog(store, tables), from_driver=from_driver)
    except RecursionError:
        raise QueryRefused("the query is nested too deeply", _SYNTAX_ERROR) from None
    except (msgspec.DecodeError, UnicodeError, TypeError):
        raise QueryRefused("the query holds text that is not UTF-8; write bytes with unhex()", _SYNTAX_ERROR) from None
    if format_name and not from_driver:
        raise QueryRefused("a query cannot have FORMAT; choose the format outside it", word="FORMAT")
    return Statement(canonical, format_name, names)
