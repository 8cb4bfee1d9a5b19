"""nginx's error log, for the refusals of `limit_req` and `limit_conn`."""

import re

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats.base import Format, request_parts
from throttlewatch.ingest.logs.times import TimeParser

_header = re.compile(r'[^"]{0,300}?(\d{4}[/-]\d\d[/-]\d\d \d\d:\d\d:\d\d) \[[a-z]+\] \d+#\d+: (?:\*\d+ )?').match
_refusal = re.compile(
    r'limiting (?:requests|connections)(, dry run)?,?(?: excess: [\d.]+)? by zone "([^"]+)", '
    r'client: ([^ ,]+), server: [^,]*(?:, request: "(.*?(?: HTTP/[\d.]+(?=")|(?=", host: |"\s*$)|\s*$)))?'
).match
_STARTS = ("limiting requests", "limiting connections")


def read(line: str, times: TimeParser) -> Entry | None:
    header = _header(line)
    if not header:
        raise ValueError("expected YYYY/MM/DD HH:MM:SS [LEVEL] PID#TID: MESSAGE")
    if not line.startswith(_STARTS, header.end()):
        return None
    refusal = _refusal(line, header.end())
    if not refusal:
        raise ValueError("the refusal names no zone and client")
    dry_run, zone, ip, request_line = refusal.groups("")
    method, path, _ = request_parts(request_line)
    return Entry(times[header[1]], method, path, ip, "", 0, policy=zone, refused=True, enforced=not dry_run)


FORMAT = Format("nginx-error", read, "refusals", "nginx", paired=True)
