"""Recognises logs that version 0.1.0 imported. Its ledger holds only hashes of lines, so no migration can convert it.

It knew each line with its wrapping, and passed over those that it could not read so.
"""

from collections.abc import Iterator

from throttlewatch.ingest.logs.formats import AnyTime, combined
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.lines import ParsedLines

MAX_GAP_LINES = 100
"""How many lines in a row it may have passed over."""


def ledger_forms(lines: ParsedLines, start: int, count: int) -> Iterator[tuple[list[str], int]]:
    """Up to `count` lines as the ledger may know them, today's form first, and how many of `lines` each covers."""
    texts = lines.texts[start : start + count]
    yield texts, len(texts)
    written: list[str] = []
    end = start
    for at in range(start, len(lines)):
        if len(written) == count or at - end > MAX_GAP_LINES:
            break
        if _was_readable(lines.format, lines.as_written[at]):
            written.append(lines.as_written[at])
            end = at + 1
    if written and written != texts:
        yield written, end - start


def _was_readable(format: Format, line: str) -> bool:
    if format.name == combined.FORMAT.name:
        match = combined.usual_layout(line) or combined.prefixed_layout(line)
        return bool(match and match["before_request"] is None)
    try:
        return format.read(line, AnyTime()) is not None
    except ValueError:
        return False
