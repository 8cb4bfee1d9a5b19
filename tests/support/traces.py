"""OTLP requests, as an exporter would send them."""

import base64
import json
from itertools import count

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.events import NOON
from tests.support.log_writers import CALLER

PROTOBUF, JSON = "application/x-protobuf", "application/json"
CURRENT = {"http.request.method": "GET", "url.path": "/users/7", "url.query": "key=secret", "client.address": CALLER}
_ids = count(1)


def attributes(values):
    return [
        {"key": key, "value": {"stringValue": value} if isinstance(value, str) else {"intValue": str(value)}}
        for key, value in values.items()
    ]


def span(values, **fields):
    known = {"traceId": f"{next(_ids):032X}", "spanId": f"{next(_ids):016x}", "kind": 2, "name": "secret", "later": 1}
    known["startTimeUnixNano"] = str(int(NOON.timestamp()) * 10**9 + 250_000_000)
    return known | {"attributes": attributes(values | {"enduser.id": "secret"})} | fields


def encoded(spans, media_type, service="node"):
    if media_type == PROTOBUF:
        ids = [
            {name: base64.b64encode(bytes.fromhex(one[name])).decode() for name in ("traceId", "spanId")}
            for one in spans
        ]
        spans = [one | own for one, own in zip(spans, ids, strict=True)]
    resource = {"attributes": attributes({"service.name": service, "host.name": "secret"})}
    whole = {"resourceSpans": [{"resource": resource, "scopeSpans": [{"spans": spans}]}]}
    if media_type == JSON:
        return json.dumps(whole).encode()
    return json_format.ParseDict(whole, ExportTraceServiceRequest(), ignore_unknown_fields=True).SerializeToString()
