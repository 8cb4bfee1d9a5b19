"""`POST /v1/traces`."""

import gzip
import time
from contextlib import closing

import pytest
from fastapi import Depends, FastAPI, Response
from fastapi.testclient import TestClient
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceResponse,
)

from tests.support.built import npm_packages
from tests.support.dashboard import dashboard
from tests.support.log_writers import CALLER, get
from tests.support.people import new_token
from tests.support.services import ROOT, Process, free_port, require, wait_for
from tests.support.traces import CURRENT, JSON, PROTOBUF, encoded, span
from tests.support.variants import long
from throttlewatch.analytics.writing.reconciler import Reconciler
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.ingest.intake import MAX_TRACES_BYTES, Intake
from throttlewatch.ingest.settings import IngestSettings
from throttlewatch.server.wiring import listen, serving, url_of

OLDER = {
    "http.method": "GET",
    "http.target": "/users/7?key=secret",
    "http.client_ip": CALLER,
    "net.peer.ip": "10.0.0.1",
}
TOTALS = "SELECT service, endpoint, sum(requests), sum(rejected) FROM traffic GROUP BY ALL ORDER BY ALL"


@pytest.fixture
def site(store, request):
    proxies = getattr(request, "param", ["private"])
    with dashboard(store) as site, closing(Intake(EventWriter(store), proxies)) as intake:
        site.app.include_router(intake.router, dependencies=[Depends(site.app.state.access.require("ingest"))])
        yield site


def post(site, body, media_type, token="ingest-token", encoding=""):
    headers = {"Authorization": f"Bearer {token}", "Content-Type": media_type, "Content-Encoding": encoding}
    return site.anonymous.post("/v1/traces", content=body, headers=headers)


def test_server_spans_count_once_under_both_names_and_nothing_else_is_kept(site):
    spans = [
        span(CURRENT | {"http.response.status_code": 200, "http.route": "/users/:id"}),
        span(CURRENT | {"http.response.status_code": 429, "user_agent.original": "curl"}),
        span(OLDER | {"http.status_code": "429", "http.user_agent": "curl"}),
        span({"http.method": "GET", "http.url": "https://ann:secret@a.example/about?secret"}),
        span(CURRENT | {"http.response.status_code": 429, "network.peer.address": "192.0.2.1"}),
        span(CURRENT | {"http.response.status_code": 429}, kind=3),
        span({"rpc.system": "grpc"}),
    ]
    answer = post(site, gzip.compress(encoded([*spans, spans[1]], PROTOBUF)), PROTOBUF, encoding="gzip")
    assert (answer.status_code, answer.headers["Content-Type"], answer.content) == (200, PROTOBUF, b"")
    assert post(site, encoded(spans[::-1], JSON), f"{JSON}; charset=utf-8").json() == {}
    assert site.store.query(TOTALS) == [("node", "/about", 1, 0), ("node", "/users/:id", 4, 3)]
    found = site.store.query(
        "SELECT ip, endpoint, method, path, user_agent, trace_id FROM rejections ORDER BY trace_id"
    )
    assert [row[0] for row in found] == [CALLER, CALLER, "192.0.2.1"]
    assert found[0][1:] == ("/users/:id", "GET", "/users/7", "curl", spans[1]["traceId"].lower())
    assert "secret" not in str([site.store.query(f"SELECT * FROM {table}") for table in ("rejections", "snapshots")])
    assert "may be sampled" in site.html("notices")
    assert "may be sampled" not in site.html("notices", service="shop")


@pytest.mark.parametrize("site", [IngestSettings().otlp_trusted_proxies], indirect=True)
def test_by_default_neither_a_proxy_nor_the_address_that_it_forwards_is_blamed(site):
    post(site, encoded([span(OLDER | {"http.status_code": 429})], JSON), JSON)
    assert site.store.query("SELECT client, ip, forwarded_for FROM rejections") == [("", "", CALLER)]


def test_what_is_refused_is_answered_as_otlp_has_it(site):
    good = span(CURRENT)
    mixed = encoded([good, span(CURRENT, startTimeUnixNano=0), span(CURRENT, spanId="")], PROTOBUF)
    assert (
        ExportTraceServiceResponse.FromString(post(site, mixed, PROTOBUF).content).partial_success.rejected_spans == 2
    )
    for body, media_type, options, status, words in (
        (mixed, PROTOBUF, {"token": "viewer-token"}, 403, "role ingest"),
        (mixed, PROTOBUF, {"token": new_token(site, "blog", "ingest", service="blog")}, 403, "not for 'node'"),
        (mixed[:-3], PROTOBUF, {}, 400, "not OTLP"),
        (mixed, "text/plain", {}, 415, "Content-Type"),
        (gzip.compress(bytes(MAX_TRACES_BYTES + 1), 1), PROTOBUF, {"encoding": "gzip"}, 413, "32 MiB"),
        (b"{}", JSON, {"token": "wrong"}, 401, "token"),
        *((text, JSON, {}, 400, "not OTLP") for text in (b"[", b'{"resourceSpans": [{"scopeSpans": 1}]}')),
        *((encoded([good | odd], JSON), JSON, {}, 400, "not OTLP") for odd in ({"attributes": [1]}, {"spanId": 7})),
    ):
        answer = post(site, body, media_type, **options)
        message = answer.json()["message"] if media_type == JSON else Status.FromString(answer.content).message
        assert (answer.status_code, words in message) == (status, True), message
    assert site.store.query(TOTALS) == [("node", "/users/{id}", 1, 0)]


@pytest.fixture
def url(site):
    with listen("127.0.0.1", 0) as listener, serving(site.app, listener):
        yield url_of(listener)


@pytest.mark.parametrize(("exporter", "names"), [("http", "http"), *long(("proto", ""))])
def test_nodes_sdk_shows_what_express_rate_limit_refuses(site, url, tmp_path, exporter, names):
    source, port = ROOT / "tests/support/express", free_port()
    environment = {
        "NODE_PATH": str(npm_packages(source) / "node_modules"),
        "OTEL_SERVICE_NAME": "node",
        "OTEL_SEMCONV_STABILITY_OPT_IN": names,
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": f"{url}/v1/traces",
        "OTEL_EXPORTER_OTLP_TRACES_HEADERS": "Authorization=Bearer%20ingest-token",
    }
    command = [require("node", "nodejs"), source / "app.cjs", port, exporter]
    with Process(command, tmp_path / "log", port=port, env=environment):
        assert [get(port, "/users/ann?key=secret") for _ in range(8)] == [200] * 3 + [429] * 5
        wait_for(lambda: site.store.value("SELECT sum(requests) FROM traffic") == 8, "the spans")
    assert site.store.query(TOTALS) == [("node", "/users/:name", 8, 5)]
    refusals = site.store.query("SELECT client, endpoint, path, user_agent FROM rejections")
    assert refusals == [(CALLER, "/users/:name", "/users/ann", "probe/1.0")] * 5


def test_pythons_sdk_adds_only_what_our_limiter_in_the_same_application_did_not_report(site, url):
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    from throttlewatch.limiter import Limiter, LimiterConfig, RateLimitMiddleware

    provider = TracerProvider(resource=Resource({"service.name": "shop"}))
    exporter = OTLPSpanExporter(f"{url}/v1/traces", headers={"Authorization": "Bearer ingest-token"})
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    limited, plain = (FastAPI(telemetry={"tracer_provider": provider}) for _ in range(2))
    limited.get("/users/{name}")(lambda name: "hello")
    plain.get("/busy")(lambda: Response(status_code=429))
    policies = {"users": {"limit": "3/hour", "key": "ip", "algorithm": "sliding_window"}}
    config = LimiterConfig(service="shop", events=url, store="memory", trusted_proxies=[], policies=policies)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("THROTTLEWATCH_INGEST_TOKEN", "ingest-token")
        with Limiter(config) as limiter:
            limited.add_middleware(RateLimitMiddleware, limiter=limiter)
            for app, path, times in (limited, "/users/ann", 8), (plain, "/busy", 2):
                with TestClient(app, client=(CALLER, 1)) as client:
                    assert [client.get(path).status_code for _ in range(times)][-1] == 429
    wait_for(lambda: site.store.value("SELECT count() FROM heartbeats WHERE final"), "the limiter's events")
    provider.shutdown()
    Reconciler(site.store, lambda: time.time() + 4).run()
    assert site.store.query(TOTALS) == [("shop", "/busy", 2, 2), ("shop", "/users/{name}", 8, 5)]
    by_policy = site.store.query("SELECT policy, count() FROM rejections GROUP BY ALL ORDER BY ALL")
    assert by_policy == [("opentelemetry", 2), ("users", 5)]
