"""What every format provides, and the parts of a request that several of them write alike."""

import codecs
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal
from urllib.parse import unquote

from throttlewatch.ingest.logs.entries import Record
from throttlewatch.ingest.logs.times import Times

_ESCAPES = re.compile(r'(?:\\x[0-9A-Fa-f]{2}|\\["\\bnrtv])+')


@dataclass(frozen=True)
class Format:
    """`read` gives a line's record, or None for a line that tells of no request; it raises ValueError with the cause.

    `holds` says whether the log has every request, only refusals, or a sample of refusals beside their totals.
    `policy` names the refusals that the log itself does not. `paired` marks the two logs in which nginx writes the
    same refusal.
    """

    name: str
    read: Callable[[str, Times], Record | None]
    holds: Literal["requests", "refusals", "totals"]
    policy: str
    paired: bool = False


def unescape(text: str) -> str:
    r"""Undo nginx's `\x22` and Apache's `\"`."""
    return _ESCAPES.sub(_unescaped, text) if "\\" in text else text


def _unescaped(escapes: re.Match[str]) -> str:
    return codecs.decode(escapes[0], "unicode_escape").encode("latin-1").decode(errors="backslashreplace")


@lru_cache(maxsize=4096)
def method_and_path(request_line: str) -> tuple[str, str]:
    """From a request line with no query. Both are empty for one that is malformed."""
    method, _, rest = request_line.partition(" ")
    if method.isalpha() and rest[:1] == "/":
        target = rest.rpartition(" HTTP/")[0] or rest
    elif absolute := re.match(r"([A-Za-z][\w-]*) +(?:[A-Za-z]+://[^/ ]*|(?=/|\*(?: |$)))(\S*)", request_line):
        method, target = absolute[1], absolute[2] or "/"
    else:
        return "", ""
    return method, unquote(unescape(target).partition("#")[0])


def request_parts(request_line: str) -> tuple[str, str, str]:
    """The method, the path and the query."""
    start, _, query = request_line.partition("?")
    return *method_and_path(start), query.partition(" ")[0]


def given(field: str | None) -> str:
    """A field's text, or nothing where the log has a dash."""
    return "" if not field or field == "-" else field
