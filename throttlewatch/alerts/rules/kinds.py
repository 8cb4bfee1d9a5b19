"""The kinds of rule, and the keys of each. Durations are milliseconds."""

import ipaddress
import json
import re
from fractions import Fraction
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    field_validator,
    model_validator,
)

from throttlewatch.alerts.settings import Duration, HttpUrl, Words, as_list, format_duration
from throttlewatch.times import DAY_MS, MINUTE_MS, SECOND_MS

SnapshotField = Literal["service", "policy", "endpoint"]
RejectionField = Literal[
    "service", "policy", "endpoint", "method", "path", "client", "client_kind", "ip", "key", "key_kind", "status",
    "user", "target", "user_agent", "algorithm",
]  # fmt: skip
_lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Values = Annotated[Words, Field(min_length=1)]


def _parse_share(value: object) -> Fraction:
    match = re.fullmatch(r"([0-9]{0,3}\.?[0-9]{1,6}) *(%?)", str(value).strip())
    share = Fraction(match[1]) / (100 if match[2] else 1) if match else None
    if share is None or share >= 1:
        raise ValueError("expected a share below 100%, such as 25% or 0.25")
    return share


def _format_share(share: Fraction) -> str:
    return f"{float(share * 100):.6f}%"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value == int(value) else f"{value:,.6g}"


class _Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    description: str = ""
    enabled: bool = True
    severity: Annotated[Literal["info", "warning", "critical"], _lower] = "warning"
    runbook: HttpUrl | None = None
    resolve_after: Duration = 5 * MINUTE_MS


class RatioRule(_Rule):
    """The share of requests refused is above a threshold in every clock minute of a window."""

    kind: Literal["ratio"]
    where: dict[SnapshotField, Values] = {}
    exclude: dict[SnapshotField, Values] = {}
    group_by: Annotated[list[SnapshotField], BeforeValidator(as_list)] = ["service", "policy"]
    enforced: bool = True
    above: Annotated[Fraction, BeforeValidator(_parse_share), PlainSerializer(_format_share, when_used="json")]
    window: Duration
    min_requests: Annotated[int, Field(ge=1, le=2**40)] = 1

    @field_validator("window", "resolve_after")
    @classmethod
    def _is_whole_minutes(cls, length: int) -> int:
        if length % MINUTE_MS or not MINUTE_MS <= length <= 7 * DAY_MS:
            raise ValueError("a ratio is taken by the minute: expected whole minutes, from 1m to 7d")
        return length

    @property
    def measure(self) -> str:
        return "of requests refused" if self.enforced else "of requests would be refused"

    @property
    def condition(self) -> str:
        return f"above {float(self.above) * 100:g}% {self.measure} in each minute for {format_duration(self.window)}"

    def summarize(self, value: float) -> str:
        return (
            f"Up to {value * 100:.4g}% {self.measure}; "
            f"the threshold is {float(self.above) * 100:g}% for {format_duration(self.window)}"
        )


class CountRule(_Rule):
    """The number of refusals, or of distinct values among them, is above a threshold in a sliding window."""

    kind: Literal["count"]
    where: dict[RejectionField, Values] = {}
    exclude: dict[RejectionField, Values] = {}
    group_by: Annotated[list[RejectionField], BeforeValidator(as_list)] = []
    enforced: bool = True
    distinct: RejectionField | None = None
    above: Annotated[int, Field(ge=0, le=2**40), BeforeValidator(str)]  # As text, `true` is no number.
    window: Annotated[Duration, Field(ge=SECOND_MS)]
    unless: str | None = None

    @field_validator("where", "exclude")
    @classmethod
    def _as_stored(cls, fields: dict[RejectionField, list[str]]) -> dict[RejectionField, list[str]]:
        """A filter that no row can match would be a rule that never fires."""
        if not all(re.fullmatch("[1-5][0-9][0-9]", status) for status in fields.get("status", ())):
            raise ValueError("a status is a number, such as 429")
        try:
            addresses = [str(ipaddress.ip_address(address)) for address in fields.get("ip", ())]
        except ValueError:
            raise ValueError("an ip is one address, such as 192.0.2.7, and not a network") from None
        spelt = {"method": [method.upper() for method in fields.get("method", ())], "ip": addresses}
        return {name: spelt.get(name, values) for name, values in fields.items()}

    @property
    def measure(self) -> str:
        refusals = "refusals" if self.enforced else "log-only refusals"
        names = {"ip": "addresses", "target": "accounts", "policy": "policies", "status": "statuses"}
        counted = f"{names.get(self.distinct, f'{self.distinct}s')} with {refusals}" if self.distinct else refusals
        return f"{counted} in {format_duration(self.window)}"

    @property
    def condition(self) -> str:
        return f"more than {self.above:,} {self.measure}"

    def summarize(self, value: float) -> str:
        return f"{_number(value)} {self.measure}; the threshold is {self.above:,}"


class SqlRule(_Rule):
    """A query over a window's rows gives a `value` above a threshold. Its other columns are the labels."""

    kind: Literal["sql"]
    sql: Annotated[str, Field(min_length=1)]
    above: Annotated[float, Field(allow_inf_nan=False)] = 0
    window: Annotated[Duration, Field(ge=SECOND_MS)]
    every: Annotated[Duration, Field(ge=10 * SECOND_MS)] = MINUTE_MS

    @model_validator(mode="after")
    def _sees_every_row(self) -> Self:
        if self.every > self.window:
            raise ValueError("`every` is longer than `window`, so some rows would never be looked at")
        return self

    @property
    def condition(self) -> str:
        return f"the query's value over {format_duration(self.window)} is above {_number(self.above)}"

    def summarize(self, value: float) -> str:
        return f"{_number(value)} over {format_duration(self.window)}; the threshold is {_number(self.above)}"


class HealthRule(_Rule):
    """A fault in the pipeline itself, named by the rule, has lasted for a window."""

    kind: Literal["health"]
    window: Duration
    exclude: dict[Literal["service", "receiver"], Values] = {}

    @property
    def above(self) -> int:
        return 0

    @property
    def condition(self) -> str:
        return f"the fault lasts {format_duration(self.window)}" if self.window else "the fault is seen"


DataRule = RatioRule | CountRule | SqlRule
Rule = DataRule | HealthRule
KINDS: dict[str, type[Rule]] = {"ratio": RatioRule, "count": CountRule, "sql": SqlRule, "health": HealthRule}


def rule_from_json(definition: str) -> Rule:
    """The rule whose `model_dump_json` this is."""
    fields = json.loads(definition)
    return KINDS[fields["kind"]].model_validate(fields)
