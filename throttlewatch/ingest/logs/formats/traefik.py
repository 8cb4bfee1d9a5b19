"""Traefik's access log: its default, which is a combined line with four more fields, and its JSON."""

from msgspec import UNSET, Struct, UnsetType, field

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats import combined
from throttlewatch.ingest.logs.formats.base import Format, given, request_parts
from throttlewatch.ingest.logs.formats.json_lines import Status, json_reader
from throttlewatch.ingest.logs.times import TimeParser


class _TraefikLine(Struct, rename="pascal"):
    downstream_status: Status | UnsetType | None = UNSET
    origin_status: Status | None = None
    start_utc: str = field(default="", name="StartUTC")
    client_host: str = ""
    client_username: str = ""
    request_method: str = ""
    request_path: str = ""
    router_name: str = ""
    user_agent: str = field(default="", name="request_User-Agent")
    level: str = field(default="", name="level")
    time: str = field(default="", name="time")


_decode = json_reader(_TraefikLine)


def read(text: str, times: TimeParser) -> Entry | None:
    if not (own_fields := combined.traefik_fields(text)):
        return _read_json(text, times)
    entry = combined.read(text[: own_fields.start()], times)
    router, server = own_fields.groups("")
    entry.policy = given(router)
    entry.refused = False if given(server) else None
    return entry


def _read_json(text: str, times: TimeParser) -> Entry | None:
    line = _decode(text)
    if line.downstream_status is UNSET:
        if line.level and line.time and not line.start_utc:
            return None
        raise ValueError("expected `DownstreamStatus`")
    _, path, query = request_parts(f"GET {line.request_path}")
    earlier, _, peer = line.client_host.rpartition(",")
    return Entry(
        times[line.start_utc or line.time],
        line.request_method,
        path,
        peer.strip(),
        "" if line.downstream_status == 401 else given(line.client_username),
        line.downstream_status or 0,
        query,
        line.user_agent,
        earlier,
        line.router_name,
        # An answer that came from the backend is no refusal of Traefik's, whatever its status.
        False if line.origin_status else None,
        lacks_status=line.downstream_status is None,
    )


FORMAT = Format("traefik", read, "requests", "traefik")
