"""The types of the keys that several kinds of rule have."""

import ipaddress
import re
from fractions import Fraction
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from throttlewatch.config.durations import format_duration
from throttlewatch.config.fields import Duration, Words, as_list
from throttlewatch.state.records import matched_forms
from throttlewatch.times import SECOND_MS

EVENT_FIELDS = (
    "service", "policy", "endpoint", "method", "path", "client", "client_kind", "ip", "ip_prefix", "key", "key_kind",
    "status", "user", "target", "user_agent", "algorithm", "trace_id", "country", "asn", "as_name",
)  # fmt: skip
WRONG_UNLESS = "unless", "expected the name of a count rule that has no `unless` itself"


def _as_event_field(name: str) -> str:
    if label := re.fullmatch(r"label(?:_|s\.)(\w{1,64})", name, re.ASCII):
        return f"label_{label[1]}"
    if name not in EVENT_FIELDS:
        raise ValueError(f"Input should be {', '.join(map(repr, EVENT_FIELDS))}, or a label such as 'label_plan'")
    return name


def _as_stored(fields: dict[str, list[str]]) -> dict[str, list[str]]:
    """A filter that no row can match would be a rule that never fires."""
    if not all(re.fullmatch("[1-5][0-9][0-9]", status) for status in fields.get("status", ())):
        raise ValueError("a status is a number, such as 429")
    try:
        addresses = [str(ipaddress.ip_address(address)) for address in fields.get("ip", ())]
    except ValueError:
        raise ValueError("an ip is one address, such as 192.0.2.7, and not a network") from None
    normalized = {name: [value.upper() for value in fields.get(name, ())] for name in ("method", "country", "asn")}
    normalized |= {"ip": addresses, "asn": [asn.removeprefix("AS") for asn in normalized["asn"]]}
    if not all(re.fullmatch("[A-Z]{2}", country) for country in normalized["country"]):
        raise ValueError('a country is its two-letter code, such as DE or "NO"')
    if not all(re.fullmatch("[1-9][0-9]*", asn) for asn in normalized["asn"]):
        raise ValueError("an asn is a number, such as 64496 or AS64496")
    return {name: normalized.get(name, matched_forms(name, values)) for name, values in fields.items()}


def _parse_share(value: object) -> Fraction:
    match = re.fullmatch(r"([0-9]{0,3}\.?[0-9]{1,6}) *(%?)", str(value).strip())
    share = Fraction(match[1]) / (100 if match[2] else 1) if match else None
    if share is None or share >= 1:
        raise ValueError("expected a share below 100%, such as 25% or 0.25")
    return share


def _format_share(share: Fraction) -> str:
    return f"{float(share * 100):.6f}%"


def number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) else f"{value:,.6g}"


lowered = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
SnapshotField = Literal["service", "policy", "endpoint"]
EventField = Annotated[str, AfterValidator(_as_event_field)]
Values = Annotated[Words, Field(min_length=1)]
EventFilter = Annotated[dict[EventField, Values], AfterValidator(_as_stored)]
Outcomes = Annotated[
    list[Annotated[Literal["refusals", "failures", "successes"], lowered]],
    BeforeValidator(as_list),
    Field(min_length=1),
    AfterValidator(lambda outcomes: list(dict.fromkeys(outcomes))),
]
Share = Annotated[Fraction, BeforeValidator(_parse_share), PlainSerializer(_format_share, when_used="json")]
WholeNumber = Annotated[int, Field(ge=0, le=2**40), BeforeValidator(str)]  # As text, `true` is no number.


class BlockAction(BaseModel):
    """Block for `block`, with `at_most` so many of the rule's blocks in force."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    block: Annotated[Duration, Field(ge=SECOND_MS)]
    at_most: Annotated[int, Field(ge=1, le=10_000), BeforeValidator(str)] = 100
    by: Annotated[Literal["address", "name"], lowered] = "address"


def and_then(action: BlockAction | None) -> str:
    return f"; it then blocks the {action.by} for {format_duration(action.block)}" if action else ""


def _by_address(action: BlockAction | None) -> BlockAction | None:
    if action and action.by == "name":
        raise ValueError("only a count rule can block by name; this kind blocks its label `ip`")
    return action


AddressAction = Annotated[BlockAction | None, AfterValidator(_by_address)]
