"""The JSON calls, with which an application does what a Python one does with its `Limiter`."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from throttlewatch.gate.adapter import Described, GateAdapter, describe, take_last_hop
from throttlewatch.gate.connection import Answer, Call, error, json_answer
from throttlewatch.limiter import Decision, Identity, Limiter, Request, UnknownPolicy
from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.handles import LONGEST_SECONDS
from throttlewatch.limiter.headers import TEXT
from throttlewatch.limiter.web.adapter import Fields

_Id = str | int | None
_Cost = int | dict[str, int]
_Seconds = Annotated[int, Meta(ge=1, le=LONGEST_SECONDS)]


class _Terms(Struct, kw_only=True, forbid_unknown_fields=True):
    cost: _Cost = 1
    plan: str | None = None
    limits: dict[str, str | int | None] | None = None
    seconds: _Seconds = 900


class CheckCall(_Terms):
    method: str = "GET"
    path: str = "/"
    ip: str | None = None
    headers: dict[str, str | list[str]] = {}
    user: _Id = None
    client: _Id = None
    api_key: str | None = None
    target: _Id = None
    groups: list[str] = []
    labels: dict[str, Any] | None = None


class HitCall(_Terms):
    policy: str
    key: str | int
    request: CheckCall | None = None
    checked: bool | None = None
    """Whether a proxy or `check` has already counted `request`."""


class HandleCall(Struct, forbid_unknown_fields=True):
    handle: str


class SettleCall(HandleCall):
    cost: _Cost


class GateApi:
    def __init__(self, limiter: Limiter, adapter: GateAdapter, behind_proxy: bool) -> None:
        self._limiter, self._adapter, self._behind_proxy = limiter, adapter, behind_proxy
        handles = limiter.handles
        self._calls: dict[bytes, tuple[type[Struct], Any]] = {
            b"check": (CheckCall, self._check),
            b"hit": (HitCall, self._hit),
            b"peek": (HitCall, self._peek),
            b"reset": (HitCall, lambda asked, _: limiter.areset(asked.policy, asked.key)),
            b"settle": (SettleCall, lambda asked, _: handles.settle(asked.handle, asked.cost)),
            b"refund": (HandleCall, lambda asked, _: handles.refund(asked.handle)),
            b"release": (HandleCall, lambda asked, _: handles.release(asked.handle)),
        }

    async def answer(self, call: Call, name: bytes) -> Answer:
        if name not in self._calls or call.method != b"POST":
            return error(404, f"the calls are POST /v1/ and one of {b', '.join(self._calls).decode()}")
        if b"origin" in call.headers:
            return error(403, "a web page may not call the gate")
        shape, perform = self._calls[name]
        try:
            result = await perform(msgspec.json.decode(call.body, type=shape), call)
        except (msgspec.DecodeError, UnknownPolicy, ValueError, RecursionError) as cause:
            return error(400, str(cause))
        return json_answer(200, result if isinstance(result, dict) else {"done": result is not False})

    async def _check(self, asked: CheckCall, call: Call) -> dict[str, Any]:
        request = self._describe(asked)
        admission = await self._adapter.admit(
            request, asked.method.upper(), request.path, request.peer, None, call, None
        )
        return self._verdict(admission.decision if admission else None, admission, asked.seconds)

    async def _hit(self, asked: HitCall, call: Call) -> dict[str, Any]:
        engine = self._limiter.engine
        hit = engine.policies.read_hit(asked.policy, asked.key, asked.plan)
        token = engine.serving.set(self._being_served(asked.request) if asked.request else None)
        try:
            admission = engine.begin_hit(hit, asked.cost, asked.limits)
        finally:
            engine.serving.reset(token)
        if not (self._behind_proxy if asked.checked is None else asked.checked):
            admission.outer = None  # It is then counted as a request too.
        call.may_queue = admission.may_queue
        return self._verdict(await engine.adecide(admission), admission, asked.seconds)

    async def _peek(self, asked: HitCall, call: Call) -> dict[str, Any]:
        return self._verdict(await self._limiter.apeek(asked.policy, asked.key, asked.cost, asked.plan, asked.limits))

    def _describe(self, asked: CheckCall) -> Described:
        headers = {
            name.lower().encode(): [each.encode() for each in ([value] if isinstance(value, str) else value)]
            for name, value in asked.headers.items()
        }
        peer = take_last_hop(headers) if asked.ip is None and self._behind_proxy else asked.ip
        request = describe(headers, peer, asked.path)
        request.identity = Identity(**{name: getattr(asked, name) for name in Identity.__struct_fields__})
        return request

    def _being_served(self, asked: CheckCall) -> Admission:
        """What a handler's `hit` finds of the request around it."""
        raw, header, policies = self._describe(asked), self._adapter.header, self._limiter.engine.policies
        fields: Fields = {"forwarded_for": header(raw, policies.proxies.header) if policies.behind_proxies else ""}
        self._adapter.add_user(raw, fields)
        request = Request(asked.method.upper(), raw.path, raw.peer, **fields)
        endpoint = policies.route(request.method, raw.path).endpoint
        return Admission(request, policies.address(request), endpoint, [], header, raw)

    def _verdict(
        self, decision: Decision | None, admission: Admission | None = None, seconds: int = 0
    ) -> dict[str, Any]:
        decision, response = Decision(True) if decision is None else decision, admission and admission.response
        if response is None and not decision.allowed:
            response = decision.response()
        return {
            "allowed": response is None,
            "remaining": decision.remaining,
            "policy": decision.policy,
            "retry_after": decision.retry_after,
            "status": response.status if response else 200,
            "headers": response.headers if response else dict(admission.headers(TEXT, ()) if admission else ()),
            "body": response.body.decode() if response else "",
            "handle": self._limiter.handles.export(decision, seconds, for_refund=True)
            if seconds and not response
            else None,
        }
