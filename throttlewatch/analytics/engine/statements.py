"""Writes settings and parameters into a statement's text."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from clickhouse_connect.driver.binding import format_query_value, format_str, quote_identifier

LONG_STATEMENT = {"max_query_size": 256 * 2**20}
_MOST_PARAMETER_CHARACTERS = 300
"""Even at twelve encoded bytes each, these stay in the URL."""


def settings_list(settings: Mapping[str, object]) -> str:
    """What follows SET or SETTINGS."""
    return ", ".join(f"{quote_identifier(name)} = {format_str(str(value))}" for name, value in settings.items())


def for_a_server(
    sql: str, parameters: Mapping[str, Any], settings: Mapping[str, Any]
) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Long parameters become literals.

    The driver would send them and the statement as a form, and a server refuses any field of one past 128 KiB.
    """
    if sum(len(str(value)) for value in parameters.values()) <= _MOST_PARAMETER_CHARACTERS:
        return sql, dict(parameters), dict(settings)

    def literal(found: re.Match[str]) -> str:
        name, kind = found.groups()
        if isinstance(value := parameters.get(name), datetime):  # The driver would drop its fraction of a second.
            value = f"{value.astimezone(UTC):%F %T.%f}"
        return f"CAST({format_query_value(value)}, {format_str(kind)})" if name in parameters else found[0]

    return re.sub(r"\{(\w+):([\w(), ']+)\}", literal, sql), {}, {**LONG_STATEMENT, **settings}
