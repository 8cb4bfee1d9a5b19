"""The log formats, one to a module."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

from throttlewatch.ingest.logs.formats import caddy, combined, envoy, nginx_error, pleasanter, traefik
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.times import Times

FORMATS = {module.FORMAT.name: module.FORMAT for module in (combined, nginx_error, envoy, caddy, traefik, pleasanter)}
EVENTS = "events"
"""Throttlewatch's own event lines, which are no log."""

_ENOUGH_VOTES = 20


class _AnyTime(Times):
    """A wrong time does not hide a line's format."""

    def __missing__(self, text: str) -> float:
        return 0


def recognise(lines: Iterable[str]) -> Format | None:
    """The format that reads the most of the first readable lines."""
    votes: Counter[str] = Counter()
    for line in lines:
        for name, format in FORMATS.items():
            with suppress(ValueError):
                votes[name] += 1 if format.read(line, _AnyTime()) is None else 2
        if votes.total() >= _ENOUGH_VOTES:
            break
    return FORMATS[votes.most_common(1)[0][0]] if votes else None


def format_of(start: bytes) -> str | None:
    """The name of a file's format, or `EVENTS`, if its first bytes show it."""
    lines = start.decode("utf-8-sig", "replace").splitlines()
    if any(line.lstrip().startswith("{") and all(key in line for key in ('"v"', '"seq"')) for line in lines[:20]):
        return EVENTS
    if format := recognise(lines):
        return format.name
    return EVENTS if b'"seq"' in start and b'"source"' in start else None
