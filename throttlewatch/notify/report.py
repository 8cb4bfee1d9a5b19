"""A scheduled report, as each kind of receiver gets it."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from throttlewatch.notify.document import MOST_ROWS, Document, DocumentTable, fitted
from throttlewatch.notify.notification import CefEvent, Medium, Message, Notification
from throttlewatch.notify.settings import Receiver
from throttlewatch.state.records import StoredNotification
from throttlewatch.text import counted
from throttlewatch.times import to_milliseconds

MOST_BYTES = 5_000_000
"""Of rows. Encoded for e-mail, they stay below the 10 MB at which servers begin to refuse."""
_ROWS_TO_SYSLOG = 1000


class ReportNotification(Notification, tag="report"):
    document: Document

    @classmethod
    def of(cls, key: str, name: str, receiver: Receiver, document: Document) -> Self:
        """With the rows that the receiver has room for. The smaller tables are served first."""
        tables, room = list(document.tables), MOST_BYTES
        for place, table in sorted(enumerate(tables), key=lambda pair: len(pair[1].rows)):
            rows = table.rows[: _ROWS_TO_SYSLOG if receiver.syslog else MOST_ROWS]
            sizes = list(accumulate((len(msgspec.json.encode(row)) for row in rows), initial=0))
            count = bisect_right(sizes, room) - 1
            tables[place], room = replace(table, rows=rows[:count]), room - sizes[count]
        return cls(key, name, replace(document, tables=tables))

    def stored(self, now_ms: int) -> StoredNotification:
        return StoredNotification(0, self.receiver, f"the report {self.document.name}", "firing", now_ms, self.key)

    def message_for(self, public_url: str, medium: Medium) -> Message:
        document = self.document
        write = document.html if medium.is_html else partial(document.text, has_csv=medium.is_mail)
        return Message(
            document.title,
            fitted(partial(write, public_url), document.rows_shown, medium.length - len(document.title)),
            "warning" if document.warnings else "info",
            files=document.files() if medium.is_mail else {},
            is_html=medium.is_html,
        )

    def webhook(self, public_url: str) -> dict[str, Any]:
        document = self.document
        facts = {name: getattr(document, name) for name in ("name", "start", "end", "timezone", "status", "warnings")}
        tables = [
            {"title": one.title, "columns": one.columns, "rows": one.rows, "truncated": len(one.rows) != one.total}
            for one in document.tables
        ]
        return {"type": "report", **facts, "tables": tables}

    def cef(self, public_url: str) -> list[CefEvent]:
        """One event for the report, and one for each row."""
        document = self.document
        own = {"externalId": self.key, "cs1Label": "report", "cs1": document.name}
        own |= {"start": str(to_milliseconds(document.start)), "end": str(to_milliseconds(document.end))}
        sizes = [f"{one.title or 'Result'}: {_size(one)}." for one in document.tables]
        summary = own | {"outcome": document.status, "msg": " ".join(document.warnings + sizes)}
        events = [CefEvent("report", "report", "warning" if document.warnings else "info", summary)]
        for table in document.tables:
            for row in table.rows:
                cells = msgspec.json.encode(dict(zip(table.columns, row, strict=True))).decode()
                events.append(CefEvent("report-row", "report row", "info", own | {"cat": table.title, "msg": cells}))
        return events

    def erase(self, names_them: Callable[[str], bool], erased: str) -> None:
        """Every cell and warning that names someone, however deep in an array or a map."""

        def cleaned(value: Any) -> Any:
            if isinstance(value, dict):
                return {cleaned(name): cleaned(item) for name, item in value.items()}
            if isinstance(value, list):
                return list(map(cleaned, value))
            return erased if isinstance(value, str) and names_them(value) else value

        self.document.warnings = cleaned(self.document.warnings)
        for table in self.document.tables:
            table.rows = cleaned(table.rows)


def _size(table: DocumentTable) -> str:
    return table.first(len(table.rows)) or counted(len(table.rows), "row")
