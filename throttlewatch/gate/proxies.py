"""How each proxy describes a request, and how it must be told the verdict. `templates/` has the other side.

A proxy asks at `/NAME/SECONDS`, with the caller's headers. It overwrites each header that the description is read from.
"""

from throttlewatch.gate.adapter import GateAdapter, describe, take_last_hop
from throttlewatch.gate.connection import Answer, Call, error
from throttlewatch.limiter.decision import Response
from throttlewatch.limiter.headers import BYTES

_TRAEFIK_HEADERS = b"x-forwarded-method", b"x-forwarded-uri"
_TRAEFIK_OUTAGES = 500, 502, 504


async def answer_proxy(adapter: GateAdapter, call: Call, proxy: bytes, seconds: bytes) -> Answer:
    headers = call.headers
    try:
        if proxy == b"traefik":
            method, target = (headers[name][-1].decode(errors="replace") for name in _TRAEFIK_HEADERS)
            take_last_hop(headers)  # Traefik's own, since it asks by way of itself.
            peer = take_last_hop(headers)
            if headers[b"x-real-ip"] == [(peer or "").encode()]:  # It would hide that a proxy in front sends none.
                del headers[b"x-real-ip"]
        else:
            peer, method, target = headers[b"throttlewatch-request"][-1].decode(errors="replace").split(" ", 2)
            if proxy == b"envoy":
                take_last_hop(headers, only=peer.encode())
        request = describe(headers, None if peer in ("unix:", "@", "") else peer, target)
        request.patience = int(seconds)
    except (IndexError, ValueError):
        return error(400, f"the request is not described; use `throttlewatch gate --print {proxy.decode()}` whole")
    if method == "OPTIONS":  # One with a body is no preflight.
        headers[b"transfer-encoding"] = [each for each in headers[b"throttlewatch-length"] if each.strip(b"0-")]
    admission = await adapter.admit(request, method, request.path, request.peer, None, call, None)
    if admission is None or admission.response is None:
        return admitted(proxy, admission.headers(BYTES, ()) if admission else [])
    return _in_place_of_the_service(proxy, admission.response)


def admitted(proxy: bytes, headers: list[tuple[bytes, bytes]]) -> Answer:
    """After a 2xx, Caddy cannot copy headers to the caller's response."""
    return 304 if proxy == b"caddy" else 200, map(b": ".join, headers), b""


def _in_place_of_the_service(proxy: bytes, response: Response) -> Answer:
    """A status that the proxy would take for consent or an outage goes as another. nginx reads headers alone."""
    body, status, fields = response
    del fields["content-length"]
    headers = ["\r\n".join(map(": ".join, fields.items())).encode()]
    if proxy == b"traefik":
        return 503 if status in _TRAEFIK_OUTAGES else status, headers, body
    if proxy == b"caddy":
        return 300 if status == 200 else status, headers, body
    if proxy == b"nginx":
        headers.append(b"throttlewatch-body: " + body)
        body = b""
    elif 400 <= status < 500:
        return status, headers, body
    return 403, [*headers, b"throttlewatch-status: %d" % status], body
