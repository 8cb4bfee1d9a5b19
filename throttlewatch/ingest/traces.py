"""OTLP in: HTTP server spans become snapshots, and those with status 429 rejections too. Nothing else is kept.

An event's identity comes from its spans' ids, so a batch that is sent again gives the same events.
"""

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import msgspec
from fastapi import HTTPException, Response
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from throttlewatch.analytics.writing.batch import Batch
from throttlewatch.analytics.writing.matching import OBSERVED_SECONDS
from throttlewatch.analytics.writing.reporters import TRACE_POLICY, TRACE_PREFIX
from throttlewatch.events import ALL_POLICIES, Snapshot, clip
from throttlewatch.ingest.logs.entries import Entry
from throttlewatch.ingest.logs.formats.base import request_parts
from throttlewatch.ingest.logs.rejections import DEFAULT_STATUS, ImportOptions, RejectionBuilder
from throttlewatch.ingest.logs.times import plausible
from throttlewatch.limiter.cache import Cache
from throttlewatch.limiter.policies import paths

__all__ = ["JSON", "PROTOBUF", "ExportTraceServiceResponse", "SpanReader", "answer", "failure"]

PROTOBUF, JSON = "application/x-protobuf", "application/json"

_ATTRIBUTES = {
    "method": "http.request.method http.method",
    "status": "http.response.status_code http.status_code",
    "target": "url.path http.target url.full http.url",
    "route": "http.route",
    "client": "client.address http.client_ip",
    "peer": "network.peer.address net.sock.peer.addr net.peer.ip",
    "user_agent": "user_agent.original http.user_agent",
}
"""The current name first."""
_NAMES = [names.split() for names in _ATTRIBUTES.values()]
_READ = {name for names in _NAMES for name in names}
_SERVER = Span.SPAN_KIND_SERVER, "SPAN_KIND_SERVER"
_is_hex_id = re.compile("(?:[0-9A-Fa-f]{16}){1,2}").fullmatch
_DAY_SECONDS = 86_400
_Counts = dict[tuple[str, int, str, str], dict[int, bool]]
"""By service, interval, route and the shape of a path that has none: whether each span was refused."""


class _JsonScope(msgspec.Struct):
    spans: list[msgspec.Raw] | None = None


class _JsonResource(msgspec.Struct, rename="camel"):
    resource: dict[str, Any] | None = None
    scope_spans: list[_JsonScope] | None = None


class _JsonRequest(msgspec.Struct, rename="camel"):
    resource_spans: list[_JsonResource] | None = None


def _from_json(body: bytes) -> Iterator[tuple[Resource, Iterator[Span]]]:
    """Protobuf's JSON reader is slow, so it gets one span at a time, and only what is read of it."""
    for each in msgspec.json.decode(body, type=_JsonRequest).resource_spans or ():
        resource = json_format.ParseDict(_only(each.resource or {}, {"service.name"}), Resource(), True)
        yield resource, (_json_span(raw) for scope in each.scope_spans or () for raw in scope.spans or ())


def _json_span(raw: msgspec.Raw) -> Span:
    whole = msgspec.json.decode(raw, type=dict[str, Any])
    if whole.get("kind") not in _SERVER:
        return Span()
    wanted = _only(whole, _READ) | {name: whole.get(name) for name in ("kind", "startTimeUnixNano")}
    for name in ("traceId", "spanId"):  # OTLP writes them in hexadecimal, where Protobuf's mapping has base64.
        text = whole.get(name) or ""
        wanted[name] = base64.b64encode(bytes.fromhex(text)).decode() if _is_hex_id(text) else text
    return json_format.ParseDict(wanted, Span(), True)


def _only(message: dict[str, Any], keys: set[str]) -> dict[str, Any]:
    return {"attributes": [each for each in message.get("attributes") or () if each.get("key") in keys]}


def _from_protobuf(body: bytes) -> Iterator[tuple[Resource, Iterator[Span]]]:
    for each in ExportTraceServiceRequest.FromString(body).resource_spans:
        yield each.resource, (span for scope in each.scope_spans for span in scope.spans)


def answer(message: Message, media_type: str, status: int = 200) -> Response:
    body = json_format.MessageToJson(message, indent=None) if media_type == JSON else message.SerializeToString()
    return Response(body, status, media_type=JSON if media_type == JSON else PROTOBUF)


def failure(error: HTTPException, media_type: str) -> Response:
    response = answer(Status(message=error.detail), media_type, error.status_code)
    response.headers.update(error.headers or {})
    return response


class SpanReader:
    """It remembers each service's endpoints, so one thread at a time uses it."""

    def __init__(self, trusted_proxies: Sequence[str]) -> None:
        self._rejections = RejectionBuilder(ImportOptions(trusted_proxies=list(trusted_proxies)))
        self._names: Cache[str, paths.EndpointNames] = Cache(10_000)
        self._routes: Cache[tuple[str, str], str] = Cache(100_000)

    def adding_spans(
        self, media_type: str, outcome: ExportTraceServiceResponse, batch: Batch, body: bytes
    ) -> Iterator[None]:
        """In short steps. Spans that cannot be stored are noted in `outcome`."""
        counts: _Counts = defaultdict(dict)
        try:
            for resource, spans in (_from_json if media_type == JSON else _from_protobuf)(body):
                named = (each.value.string_value for each in resource.attributes if each.key == "service.name")
                service = clip(next(named, "")) or "unknown_service"
                yield
                for span in spans:
                    try:
                        if span.kind == Span.SPAN_KIND_SERVER:
                            self._add(span, service, batch, counts)
                    except ValueError as error:
                        outcome.partial_success.rejected_spans += 1
                        outcome.partial_success.error_message = f"an HTTP server span was not stored: {error}"
                    yield
        except (DecodeError, json_format.Error, ValueError, TypeError, AttributeError, RecursionError) as error:
            raise HTTPException(400, f"the body is not OTLP in {media_type}: {clip(str(error))}") from None
        for (service, start, route, shape), refused in counts.items():
            ts, name = datetime.fromtimestamp(start, UTC), route or self._routes.get((service, shape), shape)
            for number, policy in enumerate((TRACE_POLICY, ALL_POLICIES)):
                identity = _identity(service, start, OBSERVED_SECONDS, sum(refused) + number)
                totals = len(refused), sum(refused.values()), 0
                batch.add_events([Snapshot(1, *identity, ts, service, OBSERVED_SECONDS, policy, name, *totals)])
            yield

    def _add(self, span: Span, service: str, batch: Batch, counts: _Counts) -> None:
        found = {
            key: (value := each.value).string_value or value.int_value or value.double_value
            for each in span.attributes
            if (key := each.key) in _READ
        }
        method, status, target, route, client, peer, user_agent = [
            next(filter(None, map(found.get, names)), "") for names in _NAMES
        ]
        if not (method or status):
            return
        if not (any(trace_id := span.trace_id) and any(span_id := span.span_id)):
            raise ValueError("it has no trace id or span id")
        seconds = plausible(span.start_time_unix_nano // 1_000_000 / 1000)
        path, shape = _path_and_shape(str(target))
        shape = self._shape(service, route := clip(str(route)), shape)
        digest = int.from_bytes(hashlib.blake2b(trace_id + span_id, digest_size=8).digest())
        is_refused = status in (DEFAULT_STATUS, str(DEFAULT_STATUS))
        counts[service, int(seconds) // OBSERVED_SECONDS * OBSERVED_SECONDS, route, shape][digest] = is_refused
        if is_refused:
            entry = Entry(seconds, str(method), path, str(peer or client), "", DEFAULT_STATUS, "", str(user_agent))
            entry.forwarded_for = str(client) if client != entry.ip else ""
            name = route or self._routes.get((service, shape), shape)
            identity = _identity(service, seconds, 0.001, digest)
            event = self._rejections.build(entry, *identity, TRACE_POLICY, DEFAULT_STATUS, name)
            event.service, event.trace_id = service, trace_id[:16].hex()
            if self._rejections.is_unlisted_proxy(entry):  # Neither address is known to be the caller's.
                event.client = event.ip = ""
            batch.add_events([event])

    def _shape(self, service: str, route: str, shape: str) -> str:
        """A limiter may refuse before any route is chosen, so the routes that paths of each shape took are learned."""
        if route and shape != paths.OTHER:
            self._routes.keep((service, shape), route)
        if route or shape == paths.OTHER or (service, shape) in self._routes:
            return "" if route else shape
        names = self._names.get(service) or self._names.keep(service, paths.EndpointNames())
        return names.name(paths.segments_of(shape))


@lru_cache(maxsize=4096)
def _path_and_shape(target: str) -> tuple[str, str]:
    _, path, _ = request_parts(f"GET {target[:8192]}")
    segments = paths.without_dots(paths.segments_of(path))
    return path, paths.EndpointNames().name(segments) if path.startswith("/") else paths.OTHER


def _identity(service: str, seconds: float, step_seconds: float, digest: int) -> tuple[str, int]:
    """A source for each day, whose `seq` rises with the time so that the writer finds repeats quickly."""
    day, step = int(seconds // _DAY_SECONDS), round(seconds % _DAY_SECONDS / step_seconds)
    span = 2**63 // round(_DAY_SECONDS / step_seconds + 1)
    return clip(f"{TRACE_PREFIX}{day}:{service}"), step * span + digest % span
