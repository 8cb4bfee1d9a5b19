"""What a user's query may name, checked on the engine's own parse of it.

ClickHouse resolves a bare name to a function (`arrayMap(file, ...)`) or to a table (`x IN system.users`), so every
identifier is checked, not only calls and FROM clauses.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any
from weakref import WeakKeyDictionary

from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import EventStore

TABLES = ("rejections", "snapshots", "traffic", "alerts", "heartbeats", "demand", "dead_letters", "pipeline_health")
ONLY_SELECT = "only a SELECT query is allowed"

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

Node = dict[str, Any]


class QueryRefused(ThrottlewatchError):
    """A query is wrong, not allowed, or past a limit."""


@dataclass(frozen=True)
class Catalog:
    """The engine's names. Those of functions are in lower case."""

    database: str
    databases: frozenset[str]
    private_tables: frozenset[str]
    functions: frozenset[str]
    aggregates: frozenset[str]
    forbidden_functions: frozenset[str]


_functions: WeakKeyDictionary[EventStore, tuple[frozenset[str], ...]] = WeakKeyDictionary()


def read_catalog(store: EventStore) -> Catalog:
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
        )
    [(databases, tables)] = store.query(
        "SELECT (SELECT groupArray(name) FROM system.databases),"
        " (SELECT groupArray(name) FROM system.tables WHERE database = currentDatabase())"
    )
    return Catalog(store.database, frozenset([*databases, "system"]), frozenset(tables) - {*TABLES}, *_functions[store])


def check_tree(tree: Node, catalog: Catalog) -> set[str]:
    """Raise `QueryRefused` unless the query is allowed. Returns the names of its parameters."""
    if tree["type"] != "SelectWithUnionQuery":
        raise QueryRefused(ONLY_SELECT)
    checker = _Checker(catalog, tree)
    checker.check(tree, frozenset())
    return checker.parameters


class _Checker:
    def __init__(self, catalog: Catalog, tree: Node) -> None:
        self.catalog = catalog
        self.parameters: set[str] = set()
        # Where there is no column or alias of that name, `user` is the function that names the ClickHouse account.
        self.has_user_column = any(
            node.get("alias") == "user" or (node["type"] == "TableIdentifier" and _parts(node)[-1] == "rejections")
            for node in _descendants(tree)
        )

    def check(self, node: Node, subqueries: frozenset[str]) -> None:
        """`subqueries` are the WITH names in scope."""
        kind = node["type"]
        if kind == "SetQuery":
            raise QueryRefused("a query cannot change settings")
        if kind not in _NODES:
            raise QueryRefused(f"{kind} is not allowed in a query")
        if "out_file" in node or "format_ast" in node:
            raise QueryRefused("a query cannot have INTO OUTFILE or FORMAT; choose the format outside it")
        if node.get("group_by_with_totals"):  # Its row is outside the result, and with no other row breaks the JSON.
            raise QueryRefused("WITH TOTALS is not supported; use WITH ROLLUP")
        if kind == "TableIdentifier":
            self._table(node, subqueries)
        elif kind == "Identifier":
            self._identifier(node)
        elif name := (node["name"] if kind == "Function" else node.get("func_name")):
            self._function(name)
        elif kind == "QueryParameter":
            if "identifier" in node["param_type"].lower():
                raise QueryRefused("a parameter cannot stand for a name")
            self.parameters.add(node["name"])
        if source := node.get("table_function"):
            if source["name"].lower() not in _TABLE_FUNCTIONS:
                raise QueryRefused(f"the table function {source['name']} is not allowed")
            node = {**node, "table_function": source.get("arguments")}
        # The WITH clause of a union's first SELECT serves the others too.
        for select in (node, *node.get("list_of_selects", {}).get("children", [])[:1]):
            elements = select.get("with", {}).get("children", [])
            subqueries |= {element["name"] for element in elements if element["type"] == "WithElement"}
        for child in _children(node):
            self.check(child, subqueries)

    def _table(self, node: Node, subqueries: frozenset[str]) -> None:
        *database, table = _parts(node)
        ours = table in TABLES and database in ([], [self.catalog.database])
        named = not database and table in subqueries and table.isidentifier()
        if not (ours or named) or table in self.catalog.private_tables:
            raise QueryRefused(f"there is no table {node['name']}; the tables are {', '.join(TABLES)}")

    def _identifier(self, node: Node) -> None:
        first, *rest = _parts(node)
        if first in self.catalog.private_tables or (rest and first in self.catalog.databases):
            self._table(node, frozenset())
        if first.lower() in self.catalog.forbidden_functions and not rest:
            if first != "user":
                raise QueryRefused(f"{first} names a function that is not allowed; as an alias, choose another word")
            if not self.has_user_column:
                raise QueryRefused("only the table rejections has the column user")

    def _function(self, name: str) -> None:
        base = name.lower()
        if base in self.catalog.functions or base in _SYNTAX:
            return
        if base in self.catalog.forbidden_functions:
            raise QueryRefused(f"the function {name} is not allowed")
        while suffix := _COMBINATOR.search(base):
            base = base[: suffix.start()]
            if base in self.catalog.aggregates:
                return
        raise QueryRefused(f"there is no function {name}")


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
