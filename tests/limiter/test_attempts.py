"""Login attempts, trace ids and labels."""

import pytest
from fastapi import Depends, FastAPI, HTTPException, Response

from tests.support.limiter import ANN, call, echo
from throttlewatch.events import Attempt, Heartbeat
from throttlewatch.limiter import Identity, RateLimitMiddleware, Request, WSGIRateLimitMiddleware
from throttlewatch.limiter.fastapi import RateLimit
from throttlewatch.limiter.reporting import attempts

ACCOUNT = {"limit": "2/hour", "key": "target", "count": "failures", "manual": True}
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def outcomes(sink):
    return [(event.target, event.refunded) for event in sink.of(Attempt)]


def login_app(limiter, **options):
    app = FastAPI()

    @app.post("/login")
    async def login(name: str, password: str):
        if not (attempt := await limiter.ahit("account", name)):
            return Response(*attempt.response())
        if password != "right":
            raise HTTPException(401)
        attempt.refund()
        return "welcome"

    app.add_middleware(RateLimitMiddleware, limiter=limiter, **options)
    return app


@pytest.mark.parametrize("mode", ["enforce", "log_only"])
def test_each_attempt_is_sent_once_with_its_outcome(limited, sink, mode):
    limiter = limited({"account": ACCOUNT}, sink=sink, mode=mode)
    app = login_app(limiter)
    for name, password in [("Ann", "right"), ("ann", "a"), ("ANN", "b"), ("bob", "c"), ("ann", "right")]:
        call(app, f"/login?name={name}&password={password}", "POST", headers={"user-agent": "curl"})
    limiter.flush()
    expected = [("ann", True), ("ann", False), ("ann", False), ("bob", False)] + [("ann", True)] * (mode == "log_only")
    assert outcomes(sink) == expected
    limiter.close()
    assert outcomes(sink) == expected
    assert {
        (event.policy, event.enforced, event.ip, event.client, event.endpoint, event.path, event.user_agent)
        for event in sink.of(Attempt)
    } == {("account", mode == "enforce", ANN, ANN, "/login", "/login", "curl")}
    assert [event.target for event in sink.rejections] == ["ann"]


def test_an_attempt_waits_for_its_outcome_and_keeps_its_time(build, sink, clock):
    limiter, start = build({"account": ACCOUNT}, sink=sink), clock()
    slow, forgotten = limiter.hit("account", "ann"), limiter.hit("account", "bob")
    limiter.hit("account", "cy")
    clock.advance(30)
    limiter.flush()
    assert outcomes(sink) == [("cy", False)]
    slow.refund()
    clock.advance(attempts.LONGEST_WAIT_SECONDS)
    limiter.flush()
    forgotten.refund()
    limiter.close()
    assert outcomes(sink) == [("cy", False), ("ann", True), ("bob", False)]
    assert {event.ts.timestamp() for event in sink.of(Attempt)} == {start}


def test_the_response_s_status_is_the_outcome_and_a_refused_request_is_no_attempt(build, sink):
    account = {**ACCOUNT, "manual": False, "key": ["target", "ip"]}
    with build({"account": account, "route": {"limit": "2/hour", "manual": True}}, sink=sink) as limiter:
        app = FastAPI()
        app.get("/{status}", dependencies=[Depends(RateLimit(limiter, "route"))])(
            lambda status: Response(b"", int(status))
        )
        app.add_middleware(RateLimitMiddleware, limiter=limiter, identify=lambda _: {"target": "Ann"})
        assert [call(app, path).status for path in ("/200", "/401", "/200")] == [200, 401, 429]
    assert outcomes(sink) == [("ann", True), ("ann", False)]


@pytest.mark.parametrize("change", [{"count": "all"}, {"key": "ip"}, {"mode": "off"}])
def test_other_policies_send_no_attempts(build, sink, change):
    with build({"account": ACCOUNT | change}, sink=sink) as limiter:
        limiter.hit("account", "ann")
    assert not sink.of(Attempt)


def test_attempts_past_the_bound_are_counted_as_dropped(build, sink, monkeypatch):
    monkeypatch.setattr(attempts, "MOST_WAITING", 3)
    with build({"account": ACCOUNT}, sink=sink) as limiter:
        assert all([limiter.hit("account", name) for name in "abcde"])  # noqa: C419
    assert len(sink.of(Attempt)) + sink.of(Heartbeat)[-1].dropped_attempts == 5
    assert len(sink.of(Attempt)) < 5


@pytest.mark.parametrize(
    ("header", "trace_id"),
    [
        (f"00-{TRACE}-00f067aa0ba902b7-01", TRACE),
        (f"01-{TRACE.upper()}-00f067aa0ba902b7-01-more", TRACE),
        (f"00-{'0' * 32}-00f067aa0ba902b7-01", ""),
        ("<script>", ""),
    ],
)
def test_events_keep_the_trace_id_and_the_application_s_labels(build, sink, header, trace_id):
    with build({"account": {**ACCOUNT, "limit": "1/hour"}}, sink=sink) as limiter:
        app = login_app(limiter, identify=lambda _: Identity(labels={"plan": "free", "seats": 3, "none": None}))
        for _ in range(2):
            call(app, "/login?name=ann&password=a", "POST", headers={"traceparent": header})
    events = sink.of(Attempt) + sink.rejections
    assert [(event.trace_id, event.labels) for event in events] == [(trace_id, {"plan": "free", "seats": "3"})] * 2


def test_labels_are_bounded_and_bad_ones_fail_no_request(build, sink, caplog):
    with build({"p": {"limit": "1/hour"}}, sink=sink) as limiter:
        app = RateLimitMiddleware(echo, limiter, identify=lambda _: {"labels": "free"})
        assert [call(app).status for _ in range(2)] == [200, 429]
        limiter.check(Request(ip=ANN, labels={f"l{number}": "\ud800" * 999 for number in range(20)}))
    assert [len(event.labels) for event in sink.rejections] == [0, 8]
    assert "labels are a dict" in caplog.text


@pytest.mark.parametrize(("status", "refunded"), [("200 OK", True), ("401 Unauthorized", False)])
def test_an_attempt_waits_for_a_status_that_comes_after_the_handler_has_returned(build, sink, status, refunded):
    limiter = build({"account": ACCOUNT | {"manual": False}}, sink=sink)

    def app(environ, start_response):
        limiter.flush()
        start_response(status, [])
        yield b""

    limited = WSGIRateLimitMiddleware(app, limiter, identify=lambda _: {"target": "ann"})
    list(limited({"REQUEST_METHOD": "POST", "REMOTE_ADDR": ANN}, lambda *_: None))
    limiter.flush()
    assert outcomes(sink) == [("ann", refunded)]
