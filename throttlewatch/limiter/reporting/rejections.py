"""From refusals to their events."""

from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from throttlewatch.events import Rejection, clip
from throttlewatch.limiter.admission import Admission
from throttlewatch.limiter.policies import keys
from throttlewatch.limiter.policies.addresses import NO_ADDRESS
from throttlewatch.limiter.policies.hits import HitKey
from throttlewatch.limiter.policies.policy import Policy
from throttlewatch.text import fold

_EPOCH = datetime.fromtimestamp(0, UTC)
_BATCH = 3000

Backlog = list[Any]
"""Three items for each refusal: a described `Rejection` or a `HitKey`, then the wait and the time in microseconds."""


def describe(service: str, admission: Admission, policy: Policy, key: str, status: int) -> Rejection:
    """A refusal, but for its source, number, time and wait."""
    request, address, key = admission.request, admission.address, clip(key)
    client, client_kind = keys.client_of(request, address)
    if client_kind == "ip" and address is NO_ADDRESS and not request.method:  # A `hit` whose key names no caller.
        client, client_kind = key, "client"
    if (header := admission.header) is None:
        forwarded_for, user_agent, request_id = request.forwarded_for, request.user_agent, request.request_id
    else:
        forwarded_for, user_agent = header(admission.raw, "x-forwarded-for"), header(admission.raw, "user-agent")
        request_id = header(admission.raw, "x-request-id")
    return Rejection(
        v=1,
        source="",
        seq=0,
        ts=_EPOCH,
        service=service,
        policy=policy.name,
        enforced=policy.enforced,
        endpoint=admission.endpoint,
        client=client,
        status=status,
        key=key,
        method=clip(request.method, 32),
        path=clip(request.path),
        ip=address.text,
        client_kind=client_kind,
        key_kind=policy.key_kind,
        user=keys.user_of(request),
        target=key if policy.key_kind == "target" else clip(fold(request.target)) if request.target else "",
        forwarded_for=forwarded_for and clip(forwarded_for),
        user_agent=user_agent and clip(user_agent),
        request_id=request_id and clip(request_id),
        algorithm=policy.algorithm,
        limit=policy.limit,
    )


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
