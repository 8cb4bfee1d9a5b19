"""Paths: one spelling for each, a tree of patterns over them, and the names of endpoints."""

import re
from collections.abc import Sequence
from typing import Generic, TypeVar

from throttlewatch.events import clip

OTHER = "other"
MOST_ENDPOINTS = 500

_ANY_SEGMENT = "/"
_IDENTIFIER = re.compile(r"\d+|(?=\D*\d)(?:[0-9a-fA-F-]{8,}|[\w=-]{20,})|.*@.*|.{64,}", re.DOTALL)
_LITERAL_START = re.compile(r"\^?((?:/[\w-]+)*)(?:/(?![?*{])|\$?\Z)")

Value = TypeVar("Value")


def segments_of(path: str) -> list[str]:
    """Doubled and trailing slashes make no difference."""
    return list(filter(None, path.split("/")))


def without_dots(segments: list[str]) -> list[str]:
    """`.` and `..` resolved. Without any, the same list is returned."""
    if "." not in segments and ".." not in segments:
        return segments
    resolved: list[str] = []
    for segment in segments:
        if segment == "..":
            del resolved[-1:]
        elif segment != ".":
            resolved.append(segment)
    return resolved


def literal_start(regex: str) -> str:
    """Whole segments with which every path that `regex` matches begins."""
    match = None if "|" in regex else _LITERAL_START.match(regex)
    return match[1] if match else ""


class PathTree(Generic[Value]):
    """Values filed under path prefixes. A search costs the same however many other prefixes there are."""

    def __init__(self) -> None:
        self._values: list[Value] = []
        self._below: dict[str, PathTree[Value]] = {}

    def add(self, pattern: str, value: Value) -> None:
        node = self
        for segment in segments_of(pattern):
            node = node._below.setdefault(_ANY_SEGMENT if segment.startswith("{") else segment, PathTree())
        node._values.append(value)

    def find(self, segments: Sequence[str]) -> list[Value]:
        """The values of every prefix that matches, the most specific last."""
        found, level = self._values.copy(), [self._below]
        for segment in segments:
            matched = []
            for below in level:
                if _ANY_SEGMENT in below:
                    found += below[_ANY_SEGMENT]._values
                    matched.append(below[_ANY_SEGMENT]._below)
                if segment in below:
                    found += below[segment]._values
                    matched.append(below[segment]._below)
            if not matched:
                break
            level = matched
        return found


class EndpointNames:
    """Names for paths that no route and no policy describes. Callers choose paths, so the set is capped."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def name(self, segments: Sequence[str]) -> str:
        name = "/" + "/".join(segments[:8])
        if name in self._names:
            return name
        name = clip("/" + "/".join(["{id}" if _IDENTIFIER.fullmatch(part) else part for part in segments[:8]]))
        if name not in self._names:
            if len(self._names) >= MOST_ENDPOINTS:
                return OTHER
            self._names.add(name)
        return name
