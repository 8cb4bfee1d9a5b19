"""The event format: JSON, one object a line, identified by `(source, seq)`."""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import Annotated, Any, Literal, Protocol

import msgspec
from msgspec import Meta, Struct

ALL_POLICIES = "*"
"""The `policy` of the snapshot row that counts each request to an endpoint once."""

APPLICATION = "application"
"""The `policy` of what the application, or another limiter in it, refused."""

NO_STORE = "none"
"""The `store` of a limiter that has no policy, and only watches."""
BLOCKED = "blocked"
"""The `policy` of a request that an override has blocked."""

CONTRACT = "(contract)"
"""The `plan` of the demand of callers whose limit is their contract's."""

GATE_PREFIX = "gate:"
"""The start of the `source` of a limiter that a proxy asks before it calls any backend."""

MAX_LINE_BYTES = 256 * 1024
MAX_LABELS = 8
MAX_COUNT = 2**40

Origin = Literal["live", "import", "replay"]
Name = Annotated[str, Meta(min_length=1, max_length=256)]
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Time = Annotated[datetime, Meta(tz=True)]
TraceId = Annotated[str, Meta(description="The trace id of the request's `traceparent` header.")]
Labels = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=256)]],
    Meta(max_length=MAX_LABELS, description="The application's own, such as a plan."),
]


class _BaseEvent(Struct, tag_field="type", omit_defaults=True, gc=False):
    v: Literal[1]
    source: Name
    seq: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    ts: Time
    service: Name


class Rejection(_BaseEvent, tag="rejection"):
    """One refused request, or with `enforced` false, one that a log-only policy would have refused."""

    policy: Name
    enforced: bool
    endpoint: str
    client: str
    status: Annotated[int, Meta(ge=0, le=999)]
    key: str = ""
    retry_after: Annotated[float, Meta(ge=0, le=1e9)] | None = None
    method: str = ""
    path: str = ""
    ip: str = ""
    client_kind: Annotated[str, Meta(description="What `client` is: client, user, api_key, ip or proxy.")] = ""
    key_kind: Annotated[str, Meta(description="What the policy counts by, such as ip, client+ip or global.")] = ""
    user: str = ""
    target: Annotated[str, Meta(description="The account or resource that the request was aimed at.")] = ""
    forwarded_for: str = ""
    user_agent: str = ""
    request_id: str = ""
    algorithm: str = ""
    limit: Count | None = None
    trace_id: TraceId = ""
    labels: Labels = {}


class Attempt(_BaseEvent, tag="attempt"):
    """One charge, at `ts`, of a policy that counts failures by target: a login that was let through to be checked."""

    policy: Name
    enforced: bool
    endpoint: str
    client: str
    target: Annotated[str, Meta(description="The account that was tried.")]
    refunded: Annotated[bool, Meta(description="True for a success, and false for a failure.")]
    client_kind: str = ""
    ip: str = ""
    user: str = ""
    method: str = ""
    path: str = ""
    forwarded_for: str = ""
    user_agent: str = ""
    request_id: str = ""
    trace_id: TraceId = ""
    labels: Labels = {}


class Snapshot(_BaseEvent, tag="snapshot"):
    """The counts of one policy and endpoint in the clock-aligned interval that starts at `ts`."""

    seconds: Annotated[int, Meta(ge=1, le=86_400)]
    policy: Name
    endpoint: str
    requests: Annotated[Count, Meta(description="Null where the source cannot tell.")] | None
    rejected: Count
    would_reject: Count


class Heartbeat(_BaseEvent, tag="heartbeat"):
    """A sign of life, sent after the snapshots that it vouches for. Drop counts are totals for the source."""

    complete_until: Annotated[Time, Meta(description="Every snapshot that ends by this time has been sent.")]
    seconds: Annotated[int, Meta(ge=1, le=86_400, description="The next heartbeat is due this much later.")] = 10
    final: Annotated[bool, Meta(description="The source shut down cleanly and sends nothing more.")] = False
    host: str = ""
    pid: Count = 0
    store: Annotated[str, Meta(description="Where a limiter counts: memory, host, redis or none.")] = ""
    degraded: Annotated[bool, Meta(description="Limits were weaker than the policy file asks.")] = False
    dropped_rejections: Count = 0
    dropped_snapshots: Count = 0
    dropped_attempts: Count = 0
    misconfigurations: Annotated[
        list[Annotated[str, Meta(max_length=1024)]],
        Meta(max_length=8, description="Why the limiter cannot tell callers apart, each with its fix."),
    ] = []
    store_faults: Annotated[
        list[Annotated[str, Meta(max_length=1024)]],
        Meta(max_length=8, description="Why the limiter is degraded, each with its fix."),
    ] = []
    quotas_since: Annotated[
        int, Meta(ge=0, le=2**53, description="Epoch milliseconds at which its host's record of quotas began, if any.")
    ] = 0
    gate: Annotated[bool, Meta(description="The source is a gate, without which its service is not limited.")] = False


HEARTBEAT_WAIT_SECONDS = 60
"""How long past its due time a heartbeat is waited for."""
DROP_COUNTS = tuple(name for name in Heartbeat.__struct_fields__ if name.startswith("dropped_"))


class Demand(_BaseEvent, tag="demand"):
    """What keys asked of one policy, admitted or not, in the interval that starts at `ts`.

    A key's peak is in the policy's own terms: requests in a period, the burst that it needed, or requests at once.
    The heaviest keys are listed, and so is every key whose CRC-32 ends in `sample_bits` zero bits. All sources
    sample the same keys, so their reports merge.
    """

    seconds: Annotated[int, Meta(ge=1, le=86_400)]
    policy: Name
    algorithm: str
    limit: Count
    period: Annotated[float, Meta(ge=0, le=1e9, description="Seconds; 0 for a concurrency policy.")]
    burst: Count
    key_kind: str
    enforced: bool
    requests: Count
    keys: list[str]
    peaks: list[Count]
    asked: Annotated[list[Count], Meta(description="Each listed key's total in the interval.")]
    cutoff: Annotated[Count, Meta(description="No unlisted key peaked higher. 0 when all keys are listed.")] = 0
    sample_bits: Annotated[int, Meta(ge=0, le=32)] = 0
    plan: Annotated[str, Meta(max_length=256, description="One that the policy lists. Unlimited, its limit is 0.")] = ""

    def __post_init__(self) -> None:
        if not len(self.keys) == len(self.peaks) == len(self.asked):
            raise ValueError("`keys`, `peaks` and `asked` differ in length")


USAGE_KEY_BITS = 10


class Usage(_BaseEvent, tag="usage"):
    """What keys on one plan have spent of a quota, on the UTC day of `ts`, since the source's last such event."""

    policy: Name
    limit: Annotated[Count, Meta(description="0 for unlimited.")]
    period: Annotated[float, Meta(ge=0, le=1e9, description="Seconds.")]
    keys: Annotated[list[str], Meta(min_length=1, max_length=2**USAGE_KEY_BITS)]
    used: Annotated[list[Annotated[int, Meta(ge=-MAX_COUNT, le=MAX_COUNT)]], Meta(description="Below 0 for a refund.")]
    refused: Annotated[list[Count], Meta(description="Requests.")]
    plan: Annotated[str, Meta(max_length=256)] = ""
    unit: Annotated[str, Meta(max_length=256)] = ""
    key_kind: Annotated[str, Meta(max_length=256)] = ""

    def __post_init__(self) -> None:
        if not len(self.keys) == len(self.used) == len(self.refused):
            raise ValueError("`keys`, `used` and `refused` differ in length")
        if self.seq >> 53:
            raise ValueError("the `seq` of a usage event must be below 2**53")


POLICY_REPORT_SECONDS = 6 * 3600
"""How often a limiter repeats the report of its policies."""


def _json_type(depth: int) -> Any:
    scalar = str | float | int | bool | None
    return scalar | list[inner := _json_type(depth - 1)] | dict[str, inner] if depth else scalar  # type: ignore[misc, valid-type]


_shallow_json = msgspec.json.Decoder(_json_type(6))


class _PolicyFile(Struct):
    policies: dict[Name, dict[str, Any]]


class PolicyReport(_BaseEvent, tag="policies"):
    """The version that a source has run from `since` until `ts` at least. It is sent at start and at each reload."""

    since: Time
    release: Annotated[str, Meta(max_length=256, description="The application's version.")] = ""
    profile: Annotated[str, Meta(max_length=256)] = ""
    config: Annotated[str, Meta(description="The policy file in force, as JSON text, with no URL and no profiles.")] = (
        ""
    )
    final: Annotated[bool, Meta(description="The source stopped at `ts`.")] = False

    def __post_init__(self) -> None:
        if self.config:
            try:
                msgspec.json.decode(self.config, type=_PolicyFile)
                _shallow_json.decode(self.config)
            except msgspec.DecodeError as error:
                raise ValueError(f"`config` is not a policy file as JSON: {error}") from None


Event = Rejection | Attempt | Snapshot | Heartbeat | Demand | Usage | PolicyReport


class Sink(Protocol):
    """Where a limiter's events go."""

    def send(self, events: Sequence[Event]) -> None:
        """Take events of one source, in `seq` order."""

    def dropped(self) -> tuple[int, int]:
        """How many rejections and snapshots this sink has lost so far."""

    def close(self) -> None:
        """Deliver or keep whatever is still held."""


encode_lines = msgspec.json.Encoder().encode_lines
decoder: msgspec.json.Decoder[Event] = msgspec.json.Decoder(Event)


def clip(text: str, length: int = 256) -> str:
    """Make a caller's text safe for an event: valid Unicode, at most `length` long, and still distinct when cut."""
    if not text.isascii():
        text = text.encode(errors="backslashreplace").decode()
    if len(text) <= length:
        return text
    return f"{text[: length - 17]}…{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def clip_labels(labels: Mapping[Any, Any]) -> dict[str, str]:
    """Make an application's labels safe for an event: the first `MAX_LABELS` that have a value, as text."""
    given = ((name, value) for name, value in labels.items() if value is not None)
    return {clip(str(name), 64): clip(str(value)) for name, value in islice(given, MAX_LABELS)}


def json_schema() -> dict[str, Any]:
    """The JSON Schema of one event line."""
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Event)}
