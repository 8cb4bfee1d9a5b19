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
from throttlewatch.limiter.policies.policy import Claim, PolicyRate
from throttlewatch.limiter.policies.values import plan_name
from throttlewatch.text import fold

_EPOCH = datetime.fromtimestamp(0, UTC)
_BATCH = 3000
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-")

Backlog = list[Any]
"""Three items for each refusal: a described `Rejection` or a `HitKey`, then the wait and the time in microseconds."""


def _add_caller(event: Rejection | Attempt, admission: Admission, key: str, key_kind: str) -> None:
    """The fields that rejections and attempts share."""
    request, address = admission.request, admission.address
    event.client, event.client_kind = keys.client_of(request, address)
    if request.method:
        event.method = clip(request.method, 32)
    elif event.client_kind == "ip" and address is NO_ADDRESS:  # A `hit` whose key names no caller.
        event.client, event.client_kind = key, "client"
    event.path, event.ip = clip(request.path), address.text
    if request.user:
        event.user = keys.user_of(request)
    if key_kind == "target":
        event.target = key
    elif request.target:
        event.target = clip(fold(request.target))
    if request.plan and (plan := plan_name(request.plan)):
        event.labels = clip_labels({"plan": plan, **(request.labels or {})} | {"plan": plan})
    elif request.labels:
        event.labels = clip_labels(request.labels)
    if (header := admission.header) is None:
        forwarded_for, user_agent = request.forwarded_for, request.user_agent
        request_id, traceparent = request.request_id, request.traceparent
    else:
        raw = admission.raw
        forwarded_for, user_agent = request.forwarded_for or header(raw, "x-forwarded-for"), header(raw, "user-agent")
        request_id, traceparent = header(raw, "x-request-id"), header(raw, "traceparent")
    if forwarded_for:
        event.forwarded_for = clip(str(forwarded_for))
    if user_agent:
        event.user_agent = clip(str(user_agent))
    if request_id:
        event.request_id = clip(str(request_id))
    if traceparent and (trace := _TRACEPARENT.match(traceparent.strip().lower())):
        event.trace_id = trace[1]


def describe(service: str, admission: Admission, rate: PolicyRate, key: str, status: int) -> Rejection:
    """A refusal, but for its source, number, time and wait."""
    policy = rate.policy
    event = Rejection(1, "", 0, _EPOCH, service, policy.name, policy.enforced, admission.endpoint, "", status)
    event.algorithm, event.limit = policy.config.algorithm, None if rate.is_unlimited else rate.limit
    event.key, event.key_kind = clip(key), policy.key_kind
    _add_caller(event, admission, event.key, policy.key_kind)
    return event


def describe_other(service: str, admission: Admission, policy: str, status: int) -> Rejection:
    """Likewise for a refusal by none of the file's policies."""
    event = Rejection(1, "", 0, _EPOCH, service, policy, True, admission.endpoint, "", status)
    _add_caller(event, admission, clip(fold(admission.request.target or "")), "")
    return event


def describe_attempt(service: str, admission: Admission, claim: Claim, now_us: int) -> Attempt:
    """An attempt, but for its source, number and outcome."""
    ts, policy = _EPOCH + timedelta(milliseconds=now_us // 1000), claim.policy
    event = Attempt(1, "", 0, ts, service, policy.name, policy.enforced, admission.endpoint, "", "", False)
    _add_caller(event, admission, clip(claim.key), claim.policy.key_kind)
    return event


def _describe_hit(service: str, hit: HitKey) -> Rejection:
    admission = Admission(hit.request, hit.address, hit.rate.policy.endpoint, [])
    hit.rejection = describe(service, admission, hit.rate, hit.key, hit.rate.policy.status)
    return hit.rejection


def numbered(backlog: Backlog, service: str, source: str, seq: Iterator[int]) -> Iterator[list[Rejection]]:
    """In batches small enough to be built, encoded and freed within the processor's cache."""
    ts, from_us, until_us = _EPOCH, 0, 0
    for start in range(0, len(backlog), 3 * _BATCH):
        items, batch = iter(backlog[start : start + 3 * _BATCH]), []
        for event, wait_us, at_us, number in zip(items, items, items, seq, strict=False):
            if at_us >= until_us or at_us < from_us:
                from_us = at_us - at_us % 1000
                ts, until_us = _EPOCH + timedelta(microseconds=from_us), from_us + 1000
            if type(event) is HitKey:
                event = event.rejection or _describe_hit(service, event)
            batch.append(replace(event, source=source, seq=number, ts=ts, retry_after=wait_us / 1_000_000 or None))
        yield batch
