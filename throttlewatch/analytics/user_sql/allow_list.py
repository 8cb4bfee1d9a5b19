"""What a user's query may name, checked on the engine's own parse of it.

ClickHouse resolves a bare name to a function (`arrayMap(file, ...)`) or to a table (`x IN system.users`), so every
identifier is checked, not only calls and FROM clauses.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any
from weakref import WeakKeyDictionary

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.user_sql.errors import QueryRefused

TABLES = (
    *("rejections", "attempts", "snapshots", "traffic", "alerts", "changes", "usage"),
    *("heartbeats", "demand", "dead_letters", "pipeline_health"),
)
ONLY_READING = "only a SELECT query is allowed, or DESCRIBE, EXPLAIN, SHOW TABLES or SHOW COLUMNS"

# Drivers ask for these as they connect. A sandbox that holds only empty copies of the allowed tables answers them.
_SYSTEM_TABLES = {
    "system": {"columns", "data_type_families", "databases", "functions", "one", "settings", "tables"},
    "information_schema": {"columns", "schemata", "tables", "views"},
}
_SESSION_FUNCTIONS = {"currentdatabase", "current_database", "database", "schema", "currentuser", "current_user"}
_WITH_USER = ("rejections", "attempts")
_TABLE_FUNCTIONS = {"numbers", "generate_series", "generateseries", "values"}
_CATEGORIES = [
    *("Aggregate Functions", "Arithmetic", "Arrays", "Bit", "Comparison", "Conditional", "Dates and Times"),
    *("Distance", "Encoding", "Hash", "IP Address", "JSON", "Logical", "Map", "Mathematical", "Null"),
    *("Random Number", "Rounding", "String", "String Replacement", "String Search", "String Splitting"),
    *("Time Window", "Tuple", "Type Conversion", "ULID", "URL", "UUID", "Window Functions"),
]
# Categories admit a newer engine's new functions. Releases also move functions among them, so known ones go by name.
_KNOWN_FUNCTIONS = set((files(__package__) / "known_functions.txt").read_text("utf-8").split())
_NEVER_ALLOWED = {"flameGraph", "formatRow", "formatRowNoNewline"}
_SYNTAX = {"lambda", "grouping", "exists", "untuple"}
_COMBINATOR = re.compile(r"(?:if|array|map|foreach|distinct|ordefault|ornull|resample|argmin|argmax)$")
_NODES = {
    *("SelectWithUnionQuery", "SelectIntersectExceptQuery", "SelectQuery", "Subquery", "WithElement"),
    *("ExpressionList", "Literal", "Identifier", "Function", "QueryParameter", "Asterisk", "QualifiedAsterisk"),
    *("TablesInSelectQuery", "TablesInSelectQueryElement", "TableExpression", "TableIdentifier", "TableJoin"),
    *("ArrayJoin", "OrderByElement", "InterpolateElement", "WindowListElement", "WindowDefinition"),
    *("ColumnsRegexpMatcher", "ColumnsListMatcher", "QualifiedColumnsRegexpMatcher", "QualifiedColumnsListMatcher"),
    *("ColumnsTransformerList", "ColumnsApplyTransformer", "ColumnsExceptTransformer"),
    *("ColumnsReplaceTransformer", "ColumnsReplaceTransformerReplacement"),
}
_UNKNOWN_FUNCTION, _UNKNOWN_TABLE = 46, 60

Node = dict[str, Any]


@dataclass
class Names:
    """What a statement names. It reads either `tables` or `system_tables`, never both."""

    parameters: set[str] = field(default_factory=set)
    tables: set[str] = field(default_factory=set)
    system_tables: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Catalog:
    """The engine's names. Those of functions are in lower case."""

    database: str
    databases: frozenset[str]
    tables: tuple[str, ...]
    private_tables: frozenset[str]
    functions: frozenset[str]
    aggregates: frozenset[str]
    forbidden_functions: frozenset[str]
    spellings: frozenset[str]
    """The allowed functions, as the engine spells them."""


_functions: WeakKeyDictionary[EventStore, tuple[frozenset[str], ...]] = WeakKeyDictionary()


def read_catalog(store: EventStore, tables: Collection[str]) -> Catalog:
    if store not in _functions:
        rows = store.query("SELECT name, alias_to, categories, is_aggregate, origin = 'System' FROM system.functions")
        listed = {name for name, _, category, _, _ in rows if category in _CATEGORIES} | _KNOWN_FUNCTIONS
        forbidden = frozenset(
            name.lower()
            for name, alias_to, _, _, built_in in rows
            if not (built_in and {name, alias_to} & listed) or {name, alias_to} & _NEVER_ALLOWED
        )
        _functions[store] = (
            frozenset(name.lower() for name, *_ in rows) - forbidden,
            frozenset(name.lower() for name, _, _, is_aggregate, _ in rows if is_aggregate) - forbidden,
            forbidden,
            frozenset(name for name, *_ in rows if name.lower() not in forbidden),
        )
    [(databases, stored)] = store.query(
        "SELECT (SELECT groupArray(name) FROM system.databases),"
        " (SELECT groupArray(name) FROM system.tables WHERE database = currentDatabase())"
    )
    private = frozenset(stored) - {*tables}
    return Catalog(store.database, frozenset([*databases, "system"]), tuple(tables), private, *_functions[store])


def check_tree(tree: Node, catalog: Catalog, *, from_driver: bool = False) -> Names:
    """Raise `QueryRefused` unless the statement is allowed."""
    checker = _Checker(catalog, tree, from_driver)
    checker.check_statement(tree)
    if checker.names.system_tables:
        if checker.reads_rows:
            raise QueryRefused("a query cannot read both events and the schema or session; ask for each by itself")
        checker.names.tables.clear()
    return checker.names


class _Checker:
    def __init__(self, catalog: Catalog, tree: Node, from_driver: bool) -> None:
        self.catalog, self.from_driver = catalog, from_driver
        self.names = Names()
        self.reads_rows = False
        # Where there is no column or alias of that name, `user` is the function that names the ClickHouse account.
        self.has_user_column = any(
            node.get("alias") == "user" or (node["type"] == "TableIdentifier" and _parts(node)[-1] in _WITH_USER)
            for node in _descendants(tree)
        )

    def check_statement(self, tree: Node) -> None:
        _refuse_output(tree)
        if tree["type"] == "SelectWithUnionQuery":
            self.check(tree, frozenset())
        elif tree["type"] == "ExplainQuery" and tree.keys().isdisjoint({"table_function", "table_override"}):
            if tree.get("query", {}).get("type") != "SelectWithUnionQuery" or "settings_ast" in tree:
                raise QueryRefused("EXPLAIN takes a SELECT query, with no SETTINGS", word="EXPLAIN")
            self.check(tree["query"], frozenset())
        elif tree["type"] in ("ShowTablesQuery", "ShowColumnsQuery"):
            if "table" in tree:
                self._table([*filter(None, [tree.get("database")]), tree["table"]], frozenset())
                self.reads_rows = False
            self.names.system_tables.add("tables")
            for child in _children(tree):
                self.check(child, frozenset())
        else:
            raise QueryRefused(ONLY_READING)

    def check(self, node: Node, subqueries: frozenset[str]) -> None:
        """`subqueries` are the WITH names in scope."""
        kind = node["type"]
        if kind == "SetQuery":
            raise QueryRefused("a query cannot change settings", word="SETTINGS")
        if kind not in _NODES:
            raise QueryRefused(f"{kind} is not allowed in a query")
        _refuse_output(node)
        if node.get("group_by_with_totals"):  # Its row is outside the result, and with no other row breaks the JSON.
            raise QueryRefused("WITH TOTALS is not supported; use WITH ROLLUP", word="TOTALS")
        if kind == "TableIdentifier":
            self._table(_parts(node), subqueries)
        elif kind == "Identifier":
            self._identifier(node)
        elif name := (node["name"] if kind == "Function" else node.get("func_name")):
            self._function(name)
        elif kind == "QueryParameter":
            if "identifier" in node["param_type"].lower():
                raise QueryRefused("a parameter cannot stand for a name")
            self.names.parameters.add(node["name"])
        if source := node.get("table_function"):
            if source["name"].lower() not in _TABLE_FUNCTIONS:
                raise QueryRefused(f"the table function {source['name']} is not allowed", word=source["name"])
            node = {**node, "table_function": source.get("arguments")}
        # The WITH clause of a union's first SELECT serves the others too.
        for select in (node, *node.get("list_of_selects", {}).get("children", [])[:1]):
            elements = select.get("with", {}).get("children", [])
            subqueries |= {element["name"] for element in elements if element["type"] == "WithElement"}
        for child in _children(node):
            self.check(child, subqueries)

    def _table(self, parts: list[str], subqueries: frozenset[str]) -> None:
        *database, table = parts
        if self.from_driver and table.lower() in _SYSTEM_TABLES.get(".".join(database).lower(), ()):
            self.names.system_tables.add(table)
            return
        ours = table in self.catalog.tables and database in ([], [self.catalog.database])
        named = not database and table in subqueries and table.isidentifier()
        if not (ours or named) or table in self.catalog.private_tables:
            tables = ", ".join(self.catalog.tables)
            raise QueryRefused(f"there is no table {'.'.join(parts)}; the tables are {tables}", _UNKNOWN_TABLE, table)
        if ours:
            self.names.tables.add(table)
            self.reads_rows = True

    def _identifier(self, node: Node) -> None:
        first, *rest = parts = _parts(node)
        if first in self.catalog.private_tables:
            self._table([first], frozenset())
        if rest and first in self.catalog.databases:
            self._table(parts[:2], frozenset())
        if first in self.catalog.tables:  # As in `x IN rejections`.
            self.names.tables.add(first)
        if first.lower() in self.catalog.forbidden_functions and not rest and not self._asks_for_session(first):
            if first.lower() != "user":
                message = f"{first} names a function that is not allowed; as an alias, choose another word"
                raise QueryRefused(message, word=first)
            if not self.has_user_column:
                raise QueryRefused("only the table rejections and the table attempts have the column user", word=first)
            if first != "user":
                raise QueryRefused(f"there is no column {first}. Maybe you meant: user", word=first)

    def _function(self, name: str) -> None:
        base = name.lower()
        if base in self.catalog.functions or base in _SYNTAX or self._asks_for_session(name):
            return
        if base in self.catalog.forbidden_functions:
            raise QueryRefused(f"the function {name} is not allowed", word=name)
        while suffix := _COMBINATOR.search(base):
            base = base[: suffix.start()]
            if base in self.catalog.aggregates:
                return
        raise QueryRefused(f"there is no function {name}", _UNKNOWN_FUNCTION, name)

    def _asks_for_session(self, function: str) -> bool:
        if asks := self.from_driver and function.lower() in _SESSION_FUNCTIONS:
            self.names.system_tables.add("one")
        return asks


def _refuse_output(node: Node) -> None:
    if "out_file" in node:
        raise QueryRefused("a query cannot have INTO OUTFILE", word="OUTFILE")
    if "format_ast" in node:
        raise QueryRefused("a query can have no SETTINGS, and FORMAT only at its end", word="FORMAT")


def _parts(node: Node) -> list[str]:
    parts: list[str] = node.get("name_parts") or [node["name"]]
    return parts


def _children(value: Any) -> Iterator[Node]:
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict) and "type" in item:
            yield item
        elif isinstance(item, dict | list):
            yield from _children(item)


def _descendants(node: Node) -> Iterator[Node]:
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending.extend(_children(node))
