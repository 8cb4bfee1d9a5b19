"""The log formats, one to a module. Each reads a server's own line, with the wrapping taken off."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from throttlewatch.ingest.logs.formats import (
    aws,
    caddy,
    combined,
    envoy,
    field_map,
    haproxy,
    nginx_error,
    pleasanter,
    traefik,
)
from throttlewatch.ingest.logs.formats.base import Format
from throttlewatch.ingest.logs.times import TimeParser

FORMATS = {
    format.name: format
    for format in (
        *(module.FORMAT for module in (combined, nginx_error, envoy, caddy, traefik, pleasanter, haproxy)),
        aws.ALB,
        aws.CLOUDFRONT,
        field_map.ENVOY,
        field_map.NGINX,
    )
}
FAMILIES = {
    **dict.fromkeys(("combined", "common", "apache"), ("combined", "traefik")),
    "nginx": ("combined", "nginx-error", "nginx-json"),
    **dict.fromkeys(("envoy", "istio"), ("envoy", "envoy-json")),
    "json": ("nginx-json",),
}
"""The names that `--format` takes for several formats, or for one of another name."""

EVENTS = "events"
"""Throttlewatch's own event lines, which are no log."""

_ENOUGH_VOTES = 20


class AnyTime(TimeParser):
    """A wrong time does not hide a line's format."""

    def _parse(self, text: str, zone: object) -> float:
        return 0


def formats_for(name: str | None, fields: Mapping[str, str]) -> list[Format]:
    """The formats that lines may be in, given `--format` and `--field`."""
    formats = [FORMATS[each] for each in (FAMILIES.get(name, [name]) if name else FORMATS)]
    formats = [aws.for_one_log(format) if format is aws.CLOUDFRONT else format for format in formats]
    if list(fields) == ["forwarded_for"] and fields["forwarded_for"].isdecimal():
        placed = combined.with_forwarded_field(int(fields["forwarded_for"]))
        return [placed if format is combined.FORMAT else format for format in formats]
    if not fields:
        return formats
    presets = [format.name for format in formats if format in (field_map.ENVOY, field_map.NGINX)]
    preset = presets[0] if len(presets) == 1 and name != "json" else None
    return [field_map.with_fields(fields, preset), *(format for format in formats if format.holds == "refusals")]


def recognise(lines: Iterable[str], formats: Sequence[Format]) -> Format | None:
    """The format that reads the most of the first readable lines."""
    votes: Counter[int] = Counter()
    for line in lines:
        for at, format in enumerate(formats):
            with suppress(ValueError):
                votes[at] += 1 if format.read(line, AnyTime()) is None else 2
        if votes.total() >= _ENOUGH_VOTES:
            break
    return formats[votes.most_common(1)[0][0]] if votes else None
