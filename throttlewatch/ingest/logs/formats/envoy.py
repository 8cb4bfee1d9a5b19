"""Envoy's default access log, and Istio's, which adds fields after the flags and at the end."""

import re

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats.base import Format, given, request_parts
from throttlewatch.ingest.logs.times import TimeParser

_line = re.compile(
    r'[^"]{0,300}?\[(\d{4}-[^]]{12,40})\] "(.*? (?:HTTP/[\d.]+|-))" (\d{1,3}) (-|[A-Z][A-Za-z_,]*+)'
    r'(?: \S++ \S++ "[^"]*+")?? \d++ \d++ [\d-]++ [\d-]++ '
    # Envoy escapes nothing, so a quote ends a header only where the next field or the line's end follows.
    r'"((?:[^"]++|"(?! "|\s*+$))*+)"(?: "(.*?)" "([^"]*+)")?'
).match
_with_port = re.compile(r"(?:[\d.]++|\[[\w:.%]++\]):\d++").fullmatch


def read(line: str, times: TimeParser) -> Entry:
    match = _line(line)
    if not match:
        raise ValueError('expected [TIME] "REQUEST" STATUS FLAGS, four numbers and "FORWARDED-FOR"')
    time, request_line, status, flags, forwarded_for, user_agent, request_id = match.groups("")
    method, path, query = request_parts(request_line)
    # Istio's line ends in the downstream address, the server's name and the route.
    *_, downstream, _, _ = line.rsplit(None, 3)
    is_istios = _with_port(downstream) and not line.rstrip().endswith('"')
    peer, earlier = caller(downstream if is_istios else "", given(forwarded_for))
    return Entry(
        times[time],
        method,
        path,
        peer,
        "",
        int(status),
        query,
        given(user_agent),
        earlier,
        refused="RL" in flags.split(","),
        request_id=given(request_id),
    )


def caller(downstream: str, forwarded_for: str) -> tuple[str, str]:
    """The address that Envoy believes, and the forwarded ones before it, which are only that peer's word."""
    earlier, _, last = forwarded_for.rpartition(",")
    if not downstream:
        return last.strip(), earlier
    peer = downstream.rpartition(":")[0].strip("[]") if _with_port(downstream) else downstream
    hops = [hop.strip() for hop in forwarded_for.split(",")]
    if peer in hops:
        forwarded_for = ",".join(forwarded_for.split(",")[: len(hops) - 1 - hops[::-1].index(peer)])
    return peer, forwarded_for


FORMAT = Format("envoy", read, "requests", "envoy")
