"""Envoy's default access log, and Istio's, which adds fields after the flags."""

import re

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats.base import Format, given, request_parts
from throttlewatch.ingest.logs.times import Times

_line = re.compile(
    r'[^"]{0,300}?\[(\d{4}-[^]]{12,40})\] "(.*? (?:HTTP/[\d.]+|-))" (\d{1,3}) (-|[A-Z][A-Za-z_,]*+)'
    r'(?: \S++ \S++ "[^"]*+")?? \d++ \d++ [\d-]++ [\d-]++ '
    # Envoy escapes nothing, so a quote ends a header only where the next field or the line's end follows.
    r'"((?:[^"]++|"(?! "|\s*+$))*+)"(?: "(.*?)" "([^"]*+)")?'
).match


def read(line: str, times: Times) -> Entry:
    match = _line(line)
    if not match:
        raise ValueError('expected [TIME] "REQUEST" STATUS FLAGS, four numbers and "FORWARDED-FOR"')
    time, request_line, status, flags, forwarded_for, user_agent, request_id = match.groups("")
    method, path, query = request_parts(request_line)
    # The last address is the peer that Envoy saw. Those before it are only that peer's word.
    earlier, _, peer = given(forwarded_for).rpartition(",")
    return Entry(
        times[time],
        method,
        path,
        peer.strip(),
        "",
        int(status),
        query,
        given(user_agent),
        earlier,
        refused="RL" in flags.split(","),
        request_id=given(request_id),
    )


FORMAT = Format("envoy", read, "requests", "envoy")
