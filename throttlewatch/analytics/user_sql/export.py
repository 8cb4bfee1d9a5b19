"""Rows as text for other programs."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec

_STARTS_A_FORMULA = ("=", "+", "-", "@", "＝", "＋", "－", "＠")  # noqa: RUF001


def to_csv(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Text is quoted, and gets a leading apostrophe where a spreadsheet would run it as a formula."""
    out = io.StringIO()
    writer = csv.writer(out, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, row) for row in rows)
    return out.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_STARTS_A_FORMULA) or value[:1] in ("\t", "\r") else value
    if isinstance(value, bool | list | dict):
        return msgspec.json.encode(value).decode()
    return value
