"""Any JSON log, by a map from the parts of a request to the log's own keys. nginx, Envoy and Istio have presets."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from operator import itemgetter
from typing import Any

import msgspec
from msgspec import Struct

from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats import envoy
from throttlewatch.ingest.logs.formats.base import Format, given, request_parts
from throttlewatch.ingest.logs.formats.json_lines import Status, json_reader
from throttlewatch.ingest.logs.times import TimeParser, from_epoch_number


class _Values(Struct, array_like=True, gc=False):
    time: str | float
    status: Status
    ip: str | None
    request: str | None
    method: str | None
    path: str | None
    query: str | None
    user: str | int | None
    user_agent: str | None
    forwarded_for: str | None
    request_id: str | int | None
    policy: str | None
    refused: str | bool | None


FIELDS = _Values.__struct_fields__

_NGINX = {
    "time": "time_iso8601 time time_local timestamp @timestamp ts msec",
    "status": "status response_status status_code",
    "ip": "remote_addr remote_ip client_ip clientip",
    "request": "request",
    "method": "request_method method",
    "path": "request_uri uri path url",
    "query": "args query_string request_query",
    "user": "remote_user",
    "user_agent": "http_user_agent user_agent agent",
    "forwarded_for": "http_x_forwarded_for x_forwarded_for x_forward_for forwarded_for xff proxy_add_x_forwarded_for",
    "request_id": "request_id req_id http_x_request_id",
    "refused": "limit_req_status",
}
_ENVOY = {
    "time": "start_time timestamp time @timestamp",
    "status": "response_code",
    "ip": "downstream_remote_address downstream_remote_address_without_port",
    "method": "method",
    "path": "path x_envoy_original_path x_envoy_origin_path",
    "user_agent": "user_agent",
    "forwarded_for": "x_forwarded_for",
    "request_id": "request_id x_request_id",
    "refused": "response_flags",
}
_ABSENT = "\0"
_NO_STATUS = (None, "", "-", "000", "009", -1, "-1")
"""What servers write for a request that got none, as when its caller hung up."""
_MAX_CACHED_SHAPES = 256
_decode = json_reader(dict[str, Any])


class FieldMap:
    """`preset` has the usual keys of each field, the best first. A `chosen` key may be a path such as `http.status`."""

    def __init__(self, preset: Mapping[str, str], chosen: Mapping[str, str], *, is_envoy: bool = False) -> None:
        self._preset, self._chosen, self._is_envoy = preset, chosen, is_envoy
        self._nested = [key for key in chosen.values() if "." in key]
        self._getters: dict[tuple[str, ...], Callable[[dict[str, Any]], Any]] = {}

    def __call__(self, text: str, times: TimeParser) -> Entry:
        line = _decode(text)
        for key in self._nested:
            with suppress(KeyError, TypeError):
                line[key] = _nested_value(line, key)
        line[_ABSENT] = None
        keys = tuple(line)
        found = (self._getters.get(keys) or self._getter(keys))(line)
        if lacks_status := found[1] in _NO_STATUS:
            found = (found[0], 0, *found[2:])
        try:
            values = msgspec.convert(found, _Values, strict=False)
        except msgspec.ValidationError as error:
            raise ValueError(re.sub(r"\$\[(\d+)\]", lambda place: FIELDS[int(place[1])], str(error))) from None
        method, path, query = request_parts(values.request or f"{values.method or 'GET'} {values.path}")
        ip, forwarded_for, status, verdict = (
            given(values.ip),
            given(values.forwarded_for) if values.forwarded_for else "",
            values.status,
            values.refused,
        )
        if self._is_envoy:
            ip, forwarded_for = envoy.caller(ip, forwarded_for)
            refused = None if verdict is None else "RL" in str(verdict).split(",")
        else:
            refused = verdict if isinstance(verdict, bool) else verdict == "REJECTED" or None
        return Entry(
            times[values.time] if isinstance(values.time, str) else from_epoch_number(values.time),
            method if values.request or values.method else "",
            path,
            ip,
            "" if values.user is None or status == 401 else given(str(values.user)),
            status,
            given(values.query) if values.query and not query else query,
            given(values.user_agent),
            forwarded_for,
            given(values.policy) if values.policy else "",
            refused,
            True,
            "" if values.request_id is None else given(str(values.request_id)),
            lacks_status=lacks_status,
        )

    def _getter(self, keys: Sequence[str]) -> Callable[[dict[str, Any]], Any]:
        """Takes the fields from any line with these keys."""
        by_plain_name = {_plain(key): key for key in keys}
        found = {
            field: next((by_plain_name[name] for name in map(_plain, names.split()) if name in by_plain_name), _ABSENT)
            for field, names in self._preset.items()
        }
        if "request" not in self._chosen and (
            "path" in self._chosen or _ABSENT not in (found["method"], found["path"])
        ):
            found["request"] = _ABSENT
        found |= {field: key if key in keys else _ABSENT for field, key in self._chosen.items()}
        needed = [("time",), ("status",), ("request", "path"), ("ip", "forwarded_for") if self._is_envoy else ("ip",)]
        for fields in needed:
            if all(found.get(field, _ABSENT) == _ABSENT for field in fields):
                key = self._chosen.get(fields[-1])
                raise ValueError(f"it has no key `{key}`" if key else f"name its key with --field {fields[-1]}=KEY")
        if len(self._getters) >= _MAX_CACHED_SHAPES:
            self._getters.clear()
        getter = self._getters[tuple(keys)] = itemgetter(*(found.get(field, _ABSENT) for field in FIELDS))
        return getter


def _plain(key: str) -> str:
    return key.lower().replace("_", "").replace("-", "")


def _nested_value(line: dict[str, Any], path: str) -> Any:
    """A key with dots in it is tried whole first. A header may be a list of its values."""
    value: Any = line
    for key in [path] if path in line else path.split("."):
        value = None if value is None else value[key]
    return ", ".join(map(str, value)) if isinstance(value, list) else value


NGINX = Format("nginx-json", FieldMap(_NGINX, {}), "requests", "access-log", paired=True)
ENVOY = Format("envoy-json", FieldMap(_ENVOY, {}, is_envoy=True), "requests", "envoy")


def with_fields(chosen: Mapping[str, str], preset: str | None) -> Format:
    """Fields that are not chosen keep the preset's keys, which are nginx's unless it is Envoy's."""
    if preset == ENVOY.name:
        return Format(ENVOY.name, FieldMap(_ENVOY, chosen, is_envoy=True), "requests", ENVOY.policy)
    return Format(preset or "json", FieldMap(_NGINX, chosen), "requests", NGINX.policy, paired=True)
