"""The kinds of value in a policy file, as people write them."""

import ipaddress
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema

from throttlewatch.config.durations import MONTH_SECONDS, parse_seconds
from throttlewatch.events import clip
from throttlewatch.limiter.policies.ranges import NAMED_RANGES
from throttlewatch.text import fold

MAX_LIMIT = 10**9
UNLIMITED = 2**50
"""The amount of an `unlimited` plan. It is counted like any other, and nobody can reach it."""
MAX_PERIOD_SECONDS = 366 * 86_400
UNIX_SOCKET = "unix"

_METHOD = re.compile(r"[A-Z][A-Z-]*")
_SEGMENT = re.compile(r"\{[A-Za-z_]\w*\}|[^{}*?]*")

Item = TypeVar("Item")


class Rate(NamedTuple):
    """`amount` in `period` seconds. The period of a concurrency limit is 0, and of a month `MONTH_SECONDS`."""

    amount: int
    period: float

    def __str__(self) -> str:
        if self.amount == UNLIMITED:
            return "unlimited"
        if not self.period:
            return str(self.amount)
        units = {1.0: "second", 60.0: "minute", 3600.0: "hour", 86_400.0: "day", MONTH_SECONDS: "month"}
        return f"{self.amount}/{units.get(self.period, f'{self.period:.12g}s')}"

    @property
    def period_in_words(self) -> str:
        """Such as `minute` or `15 minutes`."""
        for seconds, unit in ((MONTH_SECONDS, "month"), (86_400, "day"), (3600, "hour"), (60, "minute"), (1, "second")):
            if self.period % seconds == 0:
                return unit if self.period == seconds else f"{self.period // seconds:,.0f} {unit}s"
        return f"{self.period:.12g} seconds"


def parse_rate(value: object) -> Rate:
    match = re.fullmatch(
        r"(-?\d{1,20}|[1-9]\d{0,2}(?:[,_]\d{3}){1,6})(?:(?:\s*/|\s+per\s)(.+))?", str(value).strip().lower()
    )
    if not match:
        raise ValueError("write a limit like 30/minute or 5/300s, or for concurrency a whole number")
    amount = int(match[1].replace(",", ""))
    if not 1 <= amount <= MAX_LIMIT:
        raise ValueError(f"must be from 1 to {MAX_LIMIT:,}; to switch a policy off, write `mode: off`")
    if match[2] is None:
        return Rate(amount, 0.0)
    if re.search(r"(?:/|\sper\s)\s*[\d.]*\s*M$", str(value).strip().replace("PER", "per")):
        raise ValueError("`M` could mean a minute or a month: write `minute` or `month`")
    if months := re.fullmatch(r"\s*([\d.]*)\s*(?:mo|mon|months?)", match[2]):
        if months[1] not in ("", "1"):
            raise ValueError("a quota runs for one calendar month, like 1000/month; for longer, write days, like 90d")
        return Rate(amount, MONTH_SECONDS)
    period = parse_seconds(match[2])
    if not 0.001 <= period <= MAX_PERIOD_SECONDS:
        raise ValueError("the period must be from 1 millisecond to 366 days")
    return Rate(amount, period)


def parse_allowance(value: object) -> Rate:
    """The limit of a plan or a contract, which may be `unlimited`."""
    return Rate(UNLIMITED, 0.0) if lower_case(value) == "unlimited" else parse_rate(value)


def plan_name(plan: object) -> str:
    """`Pro` is `pro`, and a member of an enum is its value."""
    return clip(fold(str(getattr(plan, "value", plan))), 64)


def _plans(plans: object) -> object:
    if not isinstance(plans, Mapping):
        return plans
    named = {plan_name(name): limit for name, limit in plans.items()}
    if len(named) < len(plans) or "" in named:
        raise ValueError("each plan needs a name of its own, and letter case makes no difference")
    return named


def _listed(value: object) -> object:
    """One value, or several with commas between them, is a list too."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, int):
        return [value]
    return [] if value is None else value


def lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def word(value: object) -> object:
    """`Token-Bucket` is `token_bucket`."""
    return re.sub(r"[- ]", "_", value.strip().lower()) if isinstance(value, str) else value


def version(value: object) -> object:
    if isinstance(value, float):
        raise ValueError("put it in quotes: as a number, 1.10 would be 1.1")
    return value


def network(text: str) -> str:
    """An address, a network or the name of a range, normalized."""
    if (name := text.strip().lower()) in NAMED_RANGES:
        return name
    try:
        return str(ipaddress.ip_network(name, strict=False))
    except ValueError:
        names = ", ".join(NAMED_RANGES)
        raise ValueError(f"write an address or a network, like 192.0.2.7 or 10.0.0.0/8, or one of {names}") from None


def _nat64_prefix(text: str) -> str:
    with suppress(ValueError):
        if (prefix := ipaddress.IPv6Network(text, strict=False)).prefixlen in (32, 40, 48, 56, 64, 96):
            return str(prefix)
    raise ValueError("write an IPv6 prefix of 32, 40, 48, 56, 64 or 96 bits, like 2001:db8:46::/96")


def _proxies(value: Any) -> int | list[str]:
    if isinstance(value, int | str) and str(value).isdecimal():
        if int(value) > 16:
            raise ValueError("the number of hops must be at most 16")
        return int(value)
    items = _listed(value)
    if not isinstance(items, list | tuple):
        raise ValueError("write a list of networks, or a number of hops")
    return [UNIX_SOCKET if word(item) == UNIX_SOCKET else network(str(item)) for item in items]


def _path(text: str) -> str:
    if not text.startswith("/"):
        raise ValueError("a path starts with /")
    if not all(_SEGMENT.fullmatch(segment) for segment in text.split("/")):
        raise ValueError(
            "a path covers everything below it, so it needs no * and holds no query; "
            "{name} stands for one whole segment; for anything else use `regex`"
        )
    return "/" + "/".join(filter(None, text.split("/")))


def _regex(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return text


def _method(text: str) -> str:
    if not _METHOD.fullmatch(text.upper()):
        raise ValueError("write an HTTP method, like GET; leave `methods` out to match all")
    return text.upper()


def _name(text: str) -> str:
    if text == "*" or not re.fullmatch(r'(?:(?!["\\|])[ -~]){1,128}', text):
        raise ValueError('a name is 1 to 128 ASCII characters, with no ", \\ or |, and is not *')
    return text


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, mapping by mapping."""
    result = dict(base)
    for key, value in changes.items():
        below = result.get(key)
        result[key] = merged(below, value) if isinstance(below, Mapping) and isinstance(value, Mapping) else value
    return result


_STRINGS = {"type": "array", "items": {"type": "string"}}

Many = Annotated[list[Item], BeforeValidator(_listed, json_schema_input_type=list[str | int] | str)]
Seconds = Annotated[float, BeforeValidator(parse_seconds, json_schema_input_type=str | float)]
Limit = Annotated[
    Rate,
    PlainValidator(parse_rate),
    PlainSerializer(str),
    WithJsonSchema({"type": ["string", "integer"], "minimum": 1, "examples": ["30/minute", "5/300s", "1000/month", 4]}),
]
_Allowance = Annotated[
    Rate,
    PlainValidator(parse_allowance),
    PlainSerializer(str),
    WithJsonSchema({"type": ["string", "integer"], "minimum": 1, "examples": ["1000/month", "unlimited"]}),
]
Plans = Annotated[dict[str, _Allowance], BeforeValidator(_plans)]
Amount = Annotated[int, Field(ge=1, le=MAX_LIMIT)]
Network = Annotated[str, AfterValidator(network)]
Nat64Prefix = Annotated[str, AfterValidator(_nat64_prefix)]
Proxies = Annotated[
    int | list[str],
    PlainValidator(_proxies),
    WithJsonSchema({"anyOf": [_STRINGS, {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 16}]}),
]
PathPattern = Annotated[str, AfterValidator(_path)]
Regex = Annotated[str, AfterValidator(_regex)]
Method = Annotated[str, AfterValidator(_method)]
Name = Annotated[str, AfterValidator(_name)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$"), AfterValidator(str.lower)]
