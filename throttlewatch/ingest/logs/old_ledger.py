"""Recognises logs that earlier versions imported. The ledger holds only hashes, so no migration can convert it.

Both passed over lines with no status. 0.1.0 also knew each line with its wrapping, and passed over those that it could
not read so.
"""

from collections.abc import Iterator

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats import AnyTime, combined
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.lines import ParsedLines

MAX_GAP_LINES = 100
"""How many lines in a row 0.1.0 may have passed over for their wrapping."""


def ledger_forms(lines: ParsedLines, start: int, count: int) -> Iterator[tuple[list[str], int]]:
    """Up to `count` lines as the ledger may know them, today's form first, and how many of `lines` each covers."""
    today = lines.texts[start : start + count]
    yield today, len(today)
    for texts in (lines.texts, lines.as_written):
        kept: list[str] = []
        end, gap = start, 0
        for at in range(start, len(lines)):
            if len(kept) == count or gap > MAX_GAP_LINES:
                break
            if isinstance(record := lines.records[at], Entry) and record.lacks_status:
                continue
            if texts is lines.texts or _was_readable(lines.format, texts[at]):
                kept.append(texts[at])
                end, gap = at + 1, 0
            else:
                gap += 1
        if kept and kept != today:
            yield kept, end - start


def _was_readable(format: Format, line: str) -> bool:
    if format.name == combined.FORMAT.name:
        match = combined.usual_layout(line) or combined.prefixed_layout(line)
        return bool(match and match["before_request"] is None)
    try:
        return format.read(line, AnyTime()) is not None
    except ValueError:
        return False
