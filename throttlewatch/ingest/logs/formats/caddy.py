"""Caddy's JSON log."""

from msgspec import UNSET, Struct, UnsetType

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats.base import Format, request_parts
from throttlewatch.ingest.logs.formats.json_lines import Status, json_reader
from throttlewatch.ingest.logs.times import TimeParser, from_epoch_number


class _Headers(Struct, rename={"user_agent": "User-Agent", "forwarded_for": "X-Forwarded-For"}):
    user_agent: list[str] = []
    forwarded_for: list[str] = []


class _Request(Struct):
    method: str = ""
    uri: str = ""
    client_ip: str = ""
    remote_ip: str = ""
    remote_addr: str = ""
    headers: _Headers | None = None


class _CaddyLine(Struct):
    ts: float | str
    logger: str = ""
    msg: str = ""
    request: _Request | None = None
    status: Status | UnsetType | None = UNSET
    user_id: str = ""


_decode = json_reader(_CaddyLine)


def read(text: str, times: TimeParser) -> Entry | None:
    line = _decode(text)
    # The plugin's "rate limit exceeded" and the error logger both repeat a request that has its own access line.
    if line.logger and not line.logger.startswith("http.log.access"):
        return None
    if line.request is None or line.status is UNSET:
        if line.msg and not line.logger:
            return None
        raise ValueError("expected `request` and `status`")
    request, headers = line.request, line.request.headers or _Headers()
    method, path, query = request_parts(f"{request.method} {request.uri}")
    return Entry(
        times.utc_by_default(line.ts) if isinstance(line.ts, str) else from_epoch_number(line.ts),
        method,
        path,
        request.client_ip or request.remote_ip or request.remote_addr,
        line.user_id,
        line.status or 0,
        query,
        ", ".join(headers.user_agent),
        ", ".join(headers.forwarded_for),
        lacks_status=line.status is None,
    )


FORMAT = Format("caddy", read, "requests", "caddy")
