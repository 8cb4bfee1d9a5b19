"""From refusals and login attempts to their events."""

import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from throttlewatch.events import Attempt, Rejection, clip, clip_labels
from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.policies import keys
from throttlewatch.limiter.policies.addresses import NO_ADDRESS
from throttlewatch.limiter.policies.hits import HitKey
from throttlewatch.limiter.policies.policy import Claim, Policy
from throttlewatch.text import fold

_EPOCH = datetime.fromtimestamp(0, UTC)
_BATCH = 3000
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-")

Backlog = list[Any]
"""Three items for each refusal: a described `Rejection` or a `HitKey`, then the wait and the time in microseconds."""


def _about(service: str, admission: Admission, key: str, key_kind: str) -> dict[str, Any]:
    """The fields that rejections and attempts share."""
    request, address = admission.request, admission.address
    client, client_kind = keys.client_of(request, address)
    if client_kind == "ip" and address is NO_ADDRESS and not request.method:  # A `hit` whose key names no caller.
        client, client_kind = key, "client"
    if (header := admission.header) is None:
        forwarded_for, user_agent = request.forwarded_for, request.user_agent
        request_id, traceparent = request.request_id, request.traceparent
    else:
        raw = admission.raw
        forwarded_for, user_agent = request.forwarded_for or header(raw, "x-forwarded-for"), header(raw, "user-agent")
        request_id, traceparent = header(raw, "x-request-id"), header(raw, "traceparent")
    trace = _TRACEPARENT.match(traceparent.strip().lower()) if traceparent else None
    return {
        "v": 1,
        "source": "",
        "seq": 0,
        "service": service,
        "endpoint": admission.endpoint,
        "client": client,
        "client_kind": client_kind,
        "method": clip(request.method, 32),
        "path": clip(request.path),
        "ip": address.text,
        "user": keys.user_of(request),
        "target": key if key_kind == "target" else clip(fold(request.target)) if request.target else "",
        "forwarded_for": clip(str(forwarded_for)) if forwarded_for else "",
        "user_agent": clip(str(user_agent)) if user_agent else "",
        "request_id": clip(str(request_id)) if request_id else "",
        "trace_id": trace[1] if trace else "",
        "labels": clip_labels(request.labels) if request.labels else {},
    }


def describe(service: str, admission: Admission, policy: Policy, key: str, status: int) -> Rejection:
    """A refusal, but for its source, number, time and wait."""
    key = clip(key)
    return Rejection(
        ts=_EPOCH,
        policy=policy.name,
        enforced=policy.enforced,
        status=status,
        key=key,
        key_kind=policy.key_kind,
        algorithm=policy.algorithm,
        limit=policy.limit,
        **_about(service, admission, key, policy.key_kind),
    )


def describe_other(service: str, admission: Admission, policy: str, status: int) -> Rejection:
    """Likewise for a refusal by none of the file's policies."""
    about = _about(service, admission, clip(fold(admission.request.target or "")), "")
    return Rejection(ts=_EPOCH, policy=policy, enforced=True, status=status, **about)


def describe_attempt(service: str, admission: Admission, claim: Claim, now_us: int) -> Attempt:
    """An attempt, but for its source, number and outcome."""
    policy, ts = claim.policy, _EPOCH + timedelta(milliseconds=now_us // 1000)
    about = _about(service, admission, clip(claim.key), policy.key_kind)
    return Attempt(ts=ts, policy=policy.name, enforced=policy.enforced, refunded=False, **about)


def _describe_hit(service: str, hit: HitKey) -> Rejection:
    admission = Admission(hit.request, hit.address, hit.policy.endpoint, [])
    hit.rejection = describe(service, admission, hit.policy, hit.key, hit.policy.status)
    return hit.rejection


def numbered(backlog: Backlog, service: str, source: str, seq: Iterator[int]) -> Iterator[list[Rejection]]:
    """In batches small enough to be built, encoded and freed within the processor's cache."""
    ts, from_us, until_us = _EPOCH, 0, 0
    for start in range(0, len(backlog), 3 * _BATCH):
        items, batch = iter(backlog[start : start + 3 * _BATCH]), []
        for described, wait_us, at_us, number in zip(items, items, items, seq, strict=False):
            if at_us >= until_us or at_us < from_us:
                from_us = at_us - at_us % 1000
                ts, until_us = _EPOCH + timedelta(microseconds=from_us), from_us + 1000
            if type(described) is HitKey:
                described = described.rejection or _describe_hit(service, described)
            batch.append(replace(described, source=source, seq=number, ts=ts, retry_after=wait_us / 1e6 or None))
        yield batch
