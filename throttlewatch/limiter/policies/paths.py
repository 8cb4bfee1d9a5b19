"""Paths: one normalized form for each, a tree of patterns over them, and the names of endpoints."""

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

    def __init__(self, ignores_case: bool = False) -> None:
        self._ignores_case = ignores_case
        self.values: list[Value] = []
        self.below: dict[str, PathTree[Value]] = {}
        self._start: PathPosition[Value] | None = None

    def add(self, pattern: str, *values: Value) -> None:
        """A pattern with no value only makes `place` tell the paths under it from others."""
        node = self
        for segment in segments_of(pattern.casefold() if self._ignores_case else pattern):
            node = node.below.setdefault(_ANY_SEGMENT if segment.startswith("{") else segment, PathTree())
        node.values += values
        self._start = None

    def find(self, segments: Sequence[str]) -> list[Value]:
        """The values of every prefix that matches, the most specific last."""
        return self.place(segments).values

    def place(self, segments: Sequence[str]) -> "PathPosition[Value]":
        """The same object for all paths that the patterns cannot tell apart. Empty segments are passed over."""
        place = self._start = self._start or PathPosition([self], [])
        for segment in map(str.casefold, segments) if self._ignores_case else segments:
            if segment:
                if not place.steps:
                    break
                place = place.steps.get(segment, place.other) or place.step(segment)
        return place


class PathPosition(Generic[Value]):
    """Where a path's first segments lead in a `PathTree`. Each step from here is worked out when first taken."""

    def __init__(self, nodes: list[PathTree[Value]], values: list[Value]) -> None:
        self._nodes = nodes
        self.values = values + [value for node in nodes for value in node.values]
        self.steps: dict[str, PathPosition[Value] | None] = {segment: None for node in nodes for segment in node.below}
        self.other: PathPosition[Value] | None = None
        """After a segment that no pattern names."""

    def step(self, segment: str) -> "PathPosition[Value]":
        names = (_ANY_SEGMENT, segment)
        place = PathPosition(
            [node.below[name] for node in self._nodes for name in names if name in node.below], self.values
        )
        if segment in self.steps:
            self.steps[segment] = place
        else:
            self.other = place
        return place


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
