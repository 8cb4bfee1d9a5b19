"""What every format provides, and the parts of a request that several of them write alike."""

import codecs
import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Literal, cast
from urllib.parse import unquote

from throttlewatch.ingest.logs.entries import Record
from throttlewatch.ingest.logs.times import TimeParser

_ESCAPES = re.compile(r'(?:\\x[0-9A-Fa-f]{2}|\\["\\bnrtv])+')
_plain_request_line = re.compile(r"([A-Z]++) (/[^ ?%#\\]*+)(?:\?([^ #]*+))?+(?: HTTP/[\d.]++)?+").fullmatch
# A target in absolute form loses its scheme, credentials and host.
_request_line = re.compile(
    r"([A-Za-z][\w-]*+) ++(?:[A-Za-z]++://[^/?# ]*+|(?=/|\*(?: |$)))([^?#]*+)(?:\?([^ #]*+))?"
).match


ADDRESS = r"(?:\d{1,3}(?:\.\d{1,3}){3}|[0-9A-Fa-f]{0,4}:[0-9A-Fa-f]{0,4}:[0-9A-Fa-f:.]*+)"
"""An IP address with no port."""
IN_QUOTES = r'[^"\\]*+(?:\\.[^"\\]*+)*+'

_is_address = re.compile(ADDRESS, re.ASCII).fullmatch


@dataclasses.dataclass(frozen=True)
class Format:
    """`read` gives a line's record, or None for a line that tells of no request; it raises ValueError with the cause.

    `holds` says whether the log has every request, only refusals, or a sample of refusals beside their totals.
    `policy` names the refusals that the log itself does not. `paired` marks the two logs in which nginx writes the
    same refusal.
    """

    name: str
    read: Callable[[str, TimeParser], Record | None] = dataclasses.field(compare=False)
    holds: Literal["requests", "refusals", "totals"]
    policy: str
    paired: bool = False

    @property
    def is_nginx_access_log(self) -> bool:
        return self.paired and self.holds == "requests"


def unescape(text: str) -> str:
    r"""Undo nginx's `\x22` and Apache's `\"`."""
    return _ESCAPES.sub(_unescaped, text) if "\\" in text else text


def _unescaped(escapes: re.Match[str]) -> str:
    return codecs.decode(escapes[0], "unicode_escape").encode("latin-1").decode(errors="backslashreplace")


def request_parts(request_line: str) -> tuple[str, str, str]:
    """The method, the decoded path and the query. All are empty for a request line that is malformed."""
    if plain := _plain_request_line(request_line):
        return cast(tuple[str, str, str], plain.groups(""))
    match = _request_line(request_line)
    if not match:
        return "", "", ""
    method, path, query = match.groups("")
    if " " in path:
        path = path.rsplit(" HTTP/", 1)[0].rstrip()
    return method, unquote(unescape(path)) or "/", query


def forwarded_among(fields: Iterable[str], peer: str) -> str:
    """Of fields with no names, the one that ends in another address than the peer's. Nothing, if several differ."""
    found = {field for field in fields if field != peer and _is_address(field.rpartition(",")[2].strip())}
    return found.pop() if len(found) == 1 else ""


def given(field: str | None) -> str:
    """A field's text, or nothing where the log has a dash."""
    return "" if not field or field == "-" else field
