"""Results on a terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

import click
import msgspec

from throttlewatch.text import printable


def print_table(columns: Sequence[str], rows: Iterable[Sequence[Any]], null: str = "NULL") -> None:
    """Aligned columns, with numbers to the right."""
    rows = list(rows)
    lines = [[null if value is None else _cell(value) for value in row] for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    numeric = [all(type(row[at]) in (int, float, type(None)) for row in rows) for at in range(len(columns))]
    layout = "  ".join(f"{{:{'>' if right else '<'}{width}}}" for right, width in zip(numeric, widths, strict=True))
    lines.insert(1, ["-" * width for width in widths])
    click.echo("\n".join(layout.format(*line).rstrip() for line in lines))


def print_json(value: Any) -> None:
    click.echo(msgspec.json.encode(value))


def _cell(value: Any) -> str:
    return printable(msgspec.json.encode(value).decode() if isinstance(value, bool | list | dict) else str(value))
