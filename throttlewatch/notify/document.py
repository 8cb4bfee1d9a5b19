"""A report's tables, and how they read as text, HTML and CSV. Cells hold callers' text as it came."""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from throttlewatch.analytics.user_sql.export import to_csv
from throttlewatch.notify.markup import escape_error, escape_links, escape_markup
from throttlewatch.text import counted, printable

if TYPE_CHECKING:
    import jinja2

MOST_ROWS = 100_000
_MOST_COLUMNS_SHOWN, _LONGEST_CELL, _LONGEST_WARNING = 20, 300, 500


class DocumentTable(msgspec.Struct):
    title: str
    columns: list[str]
    rows: list[list[Any]]
    total: int | None
    """How many rows there were before any was left out, or None if more than `MOST_ROWS`."""
    link: str = ""
    has_counts: bool = False
    """Whether its numbers are known to be quantities, where a query's may be years or ids."""

    def csv(self) -> str:
        return to_csv(self.columns, self.rows)

    def first(self, count: int) -> str:
        """Says so, if so many rows are not all."""
        if self.total is not None and count >= self.total:
            return ""
        return f"{counted(count, 'row')} of " + (f"{self.total:,}" if self.total else f"more than {MOST_ROWS:,}")

    def shown(self, count: int) -> tuple[list[str], list[list[str]]]:
        """Its headings and first rows, as text."""
        rows = [[self._text(cell) for cell in row[:_MOST_COLUMNS_SHOWN]] for row in self.rows[:count]]
        return self.columns[:_MOST_COLUMNS_SHOWN], rows

    def omissions(self, count: int, *, has_csv: bool) -> str:
        if self.total == 0:
            return "None." if self.title else "The query gave no rows."
        parts = [self.first(min(count, len(self.rows)))]
        if len(self.columns) > _MOST_COLUMNS_SHOWN:
            parts.append(f"{_MOST_COLUMNS_SHOWN} columns of {len(self.columns)}")
        if not any(parts):
            return ""
        rest = f" The CSV has {self.first(len(self.rows)) or 'them all'}." * has_csv
        return f"This shows {' and '.join(filter(None, parts))}.{rest}"

    def is_numeric(self, column: int) -> bool:
        return all(type(row[column]) in (int, float, type(None)) for row in self.rows[:100])

    def _text(self, cell: Any) -> str:
        if isinstance(cell, bool | list | dict):
            return msgspec.json.encode(cell).decode()
        return "" if cell is None else f"{cell:,}" if self.has_counts and isinstance(cell, int) else str(cell)


class Document(msgspec.Struct):
    """`start` and `end` have the offsets of `timezone`. Links are paths on the dashboard."""

    name: str
    start: datetime
    end: datetime
    timezone: str
    status: Literal["ok", "delayed", "failed"] = "ok"
    warnings: list[str] = []
    tables: list[DocumentTable] = []
    link: str = ""

    @property
    def title(self) -> str:
        outcome = "" if self.status == "ok" else f" {self.status.upper()}"
        return f"Throttlewatch report{outcome}: {escape_error(self.name)}, {self.end:%F %R}"

    @property
    def period(self) -> str:
        return f"From {self.start:%a %F %R} to {self.end:%a %F %R}, {self.timezone}."

    @property
    def rows_shown(self) -> int:
        """Of each table, where there is room."""
        return 50 if len(self.tables) == 1 else 10

    def files(self) -> dict[str, bytes]:
        """A CSV for each table. A query's has its headings even with no rows."""
        named = {f"{self.name} {self.end:%F} {one.title}": one for one in self.tables if one.rows or not one.title}
        return {"-".join(re.findall(r"\w+", name.lower())) + ".csv": one.csv().encode() for name, one in named.items()}

    def text(self, public_url: str, rows: int, *, has_csv: bool = False) -> str:
        """For chats, whose fonts align no columns. The link comes early, since some cut a long message short."""

        def lines() -> Iterator[str]:
            yield self.period
            yield from (escape_error(warning, _LONGEST_WARNING) for warning in self.warnings)
            yield from [f"Dashboard: {public_url.rstrip('/')}{self.link}"] * bool(self.link)
            for table in self.tables:
                yield from ["", table.title] if table.title else [""]
                columns, cells = table.shown(rows)
                for row in cells:
                    named = [
                        f"{escape_error(name)}: {_inert(cell)}" for name, cell in zip(columns, row, strict=True) if cell
                    ]
                    yield "- " + "; ".join([_inert(row[0]), *named[1:]] if table.title and row[0] else named)
                yield from filter(None, [table.omissions(rows, has_csv=has_csv)])

        return "\n".join(lines())

    def html(self, public_url: str, rows: int) -> str:
        return _template().render(document=self, base=public_url.rstrip("/"), most_rows=rows)


def fitted(write: Callable[[int], str], most_rows: int, length: int) -> str:
    """With as many rows of each table as fit in `length`."""
    return next((text for rows in range(most_rows, 0, -1) if len(text := write(rows)) <= length), None) or write(0)


def _inert(cell: str) -> str:
    return escape_markup(cell, _LONGEST_CELL)


def _readable(cell: str, length: int = _LONGEST_CELL) -> str:
    return escape_links(printable(cell[:length])) + "..." * (len(cell) > length)


@cache
def _template() -> "jinja2.Template":
    import jinja2

    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["readable"] = _readable
    return environment.get_template("document.html")
