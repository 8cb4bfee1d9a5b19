"""The kinds of rule, and the keys of each. Durations are milliseconds."""

import ipaddress
import json
import re
from fractions import Fraction
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    field_validator,
    model_validator,
)

from throttlewatch.config.durations import format_duration
from throttlewatch.config.fields import Duration, HttpUrl, Words, as_list
from throttlewatch.state.records import spellings
from throttlewatch.text import counted
from throttlewatch.times import DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS

GRACE_MS = 30 * SECOND_MS
"""How long a rule that forgives waits for a failure to be followed by a login."""

EVENT_FIELDS = (
    "service", "policy", "endpoint", "method", "path", "client", "client_kind", "ip", "ip_prefix", "key", "key_kind",
    "status", "user", "target", "user_agent", "algorithm", "trace_id", "country", "asn", "as_name",
)  # fmt: skip
_PLURALS = {
    "ip": "addresses", "target": "accounts", "policy": "policies", "status": "statuses", "country": "countries",
    "asn": "autonomous systems", "ip_prefix": "addresses",
}  # fmt: skip
_OUTCOME_NAMES = {"refusals": "refusals", "failures": "failed logins", "successes": "logins"}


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
    spelt = {name: [value.upper() for value in fields.get(name, ())] for name in ("method", "country", "asn")}
    spelt |= {"ip": addresses, "asn": [number.removeprefix("AS") for number in spelt["asn"]]}
    if not all(re.fullmatch("[A-Z]{2}", country) for country in spelt["country"]):
        raise ValueError('a country is its two-letter code, such as DE or "NO"')
    if not all(re.fullmatch("[1-9][0-9]*", number) for number in spelt["asn"]):
        raise ValueError("an asn is a number, such as 64496 or AS64496")
    return {name: spelt.get(name, spellings(name, values)) for name, values in fields.items()}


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


_lower = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
SnapshotField = Literal["service", "policy", "endpoint"]
EventField = Annotated[str, AfterValidator(_as_event_field)]
Values = Annotated[Words, Field(min_length=1)]
EventFilter = Annotated[dict[EventField, Values], AfterValidator(_as_stored)]
Outcomes = Annotated[
    list[Annotated[Literal["refusals", "failures", "successes"], _lower]],
    BeforeValidator(as_list),
    Field(min_length=1),
    AfterValidator(lambda outcomes: list(dict.fromkeys(outcomes))),
]
WholeNumber = Annotated[int, Field(ge=0, le=2**40), BeforeValidator(str)]  # As text, `true` is no number.


class BlockAction(BaseModel):
    """Block for `block`, with `at_most` so many of the rule's blocks in force."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    block: Annotated[Duration, Field(ge=SECOND_MS)]
    at_most: Annotated[int, Field(ge=1, le=10_000), BeforeValidator(str)] = 100
    by: Annotated[Literal["address", "name"], _lower] = "address"


def _and_then(action: BlockAction | None) -> str:
    return f"; it then blocks the {action.by} for {format_duration(action.block)}" if action else ""


def _by_address(action: BlockAction | None) -> BlockAction | None:
    if action and action.by == "name":
        raise ValueError("only a count rule can block by name; this kind blocks its label `ip`")
    return action


AddressAction = Annotated[BlockAction | None, AfterValidator(_by_address)]


class _Rule(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    description: str = ""
    enabled: bool = True
    severity: Annotated[Literal["info", "warning", "critical"], _lower] = "warning"
    runbook: HttpUrl | None = None
    window: Duration
    resolve_after: Duration = 5 * MINUTE_MS

    @property
    def needs(self) -> list[str]:
        """The rules whose alerts this one reads."""
        return []

    @property
    def reach(self) -> int:
        """For how long after its time a row bears on the rule."""
        return self.window

    @property
    def tables(self) -> set[str]:
        """Those whose rows bear on the rule."""
        return {"rejections", "attempts", "snapshots"}


class RatioRule(_Rule):
    """The share of requests refused is above a threshold in every clock minute of a window."""

    of: ClassVar[list[Literal["refusals"]]] = ["refusals"]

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
    def tables(self) -> set[str]:
        return {"snapshots"}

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


class _WindowRule(_Rule):
    """Measures the number of some events, or of distinct values among them, in a sliding window."""

    of: Outcomes = ["refusals"]
    where: EventFilter = {}
    exclude: EventFilter = {}
    group_by: Annotated[list[EventField], BeforeValidator(as_list)] = []
    enforced: bool = True
    distinct: EventField | None = None
    forgive: bool = False
    above: WholeNumber
    window: Annotated[Duration, Field(ge=SECOND_MS)]

    @model_validator(mode="after")
    def _forgives_no_success(self) -> Self:
        if self.forgive and "successes" in self.of:
            raise ValueError("`forgive` would leave no success to count")
        return self

    @property
    def grace(self) -> int:
        return GRACE_MS if self.forgive and "failures" in self.of else 0

    @property
    def reach(self) -> int:
        return self.window + self.grace

    @property
    def tables(self) -> set[str]:
        return {"rejections" if outcome == "refusals" else "attempts" for outcome in self.of}

    @property
    def measure(self) -> str:
        events = ("" if self.enforced else "log-only ") + " or ".join(_OUTCOME_NAMES[outcome] for outcome in self.of)
        counted = f"{_PLURALS.get(self.distinct, f'{self.distinct}s')} with {events}" if self.distinct else events
        return f"{counted} in {format_duration(self.window)}"


class CountRule(_WindowRule):
    """The measure is above a fixed threshold."""

    kind: Literal["count"]
    unless: str | None = None
    action: BlockAction | None = None

    @model_validator(mode="after")
    def _blocks_a_caller(self) -> Self:
        if self.action and self.action.by == "name" and not {"client", "user"} & {*self.group_by}:
            raise ValueError("an `action` by name needs client or user in `group_by`")
        if self.action and not {"client", "user", "ip", "ip_prefix"} & {*self.group_by}:
            raise ValueError("an `action` blocks a caller, so `group_by` needs client, user, ip or ip_prefix")
        return self

    @property
    def needs(self) -> list[str]:
        return [self.unless] if self.unless else []

    @property
    def condition(self) -> str:
        return f"more than {self.above:,} {self.measure}{_and_then(self.action)}"

    def summarize(self, value: float) -> str:
        return f"{_number(value)} {self.measure}; the threshold is {self.above:,}"


class SurgeRule(_WindowRule):
    """At the end of a minute, the measure is above `factor` times what is usual in the same hours of earlier days."""

    every: ClassVar[int] = MINUTE_MS

    kind: Literal["surge"]
    factor: Annotated[float, Field(ge=1, le=10**6)] = 4
    history: Duration = 7 * DAY_MS
    min_history: Duration = 3 * DAY_MS
    scale_with_traffic: bool = False
    unless: Annotated[Words, BeforeValidator(lambda names: names or [])] = []

    @property
    def needs(self) -> list[str]:
        return self.unless

    @model_validator(mode="after")
    def _has_whole_days(self) -> Self:
        if self.window % MINUTE_MS or self.window > 12 * HOUR_MS:
            raise ValueError("a surge is judged by the minute: expected a `window` of whole minutes, up to 12h")
        if self.history % DAY_MS or not DAY_MS <= self.history <= 35 * DAY_MS:
            raise ValueError("expected a `history` of whole days, from 1d to 35d")
        if self.min_history > self.history:
            raise ValueError("`min_history` is longer than `history`, so the rule would never fire")
        return self

    @property
    def reach(self) -> int:
        return self.window + self.grace + self.every

    @property
    def condition(self) -> str:
        return f"more than {self.above:,} {self.measure}, and over {self.factor:g} times the usual for those hours"

    def compare(self, value: float, usual: int | None, threshold: float) -> str:
        before = "no earlier day to compare with" if usual is None else f"a usual {usual:,} in these hours"
        return f"{_number(value)} {self.measure}, with {before}; the threshold is {int(threshold):,}"


class TakeoverRule(_Rule):
    """During an alert of a rule in `after`, an address that fails on other accounts logs in to one."""

    group_by: ClassVar[list[str]] = ["ip", "target"]
    of: ClassVar[list[Literal["successes"]]] = ["successes"]
    enforced: ClassVar[bool] = True

    kind: Literal["takeover"]
    after: Values
    action: AddressAction = None
    where: EventFilter = {}
    exclude: EventFilter = {}
    above: WholeNumber = 0
    window: Annotated[Duration, Field(ge=SECOND_MS)]

    @property
    def needs(self) -> list[str]:
        return self.after

    @property
    def reach(self) -> int:
        return 2 * self.window + GRACE_MS

    @property
    def tables(self) -> set[str]:
        return {"rejections", "attempts"}

    @property
    def measure(self) -> str:
        return f"accounts that the address failed on in {format_duration(self.window)}"

    @property
    def condition(self) -> str:
        login = f"an address logs in that fails on {self.above + 1:,} or more other accounts"
        return f"during {' or '.join(self.after)}, {login}{_and_then(self.action)}"

    def summarize(self, value: float) -> str:
        return f"Secure this account: an address that failed on {counted(int(value), 'account')} logged in to it"


class SqlRule(_Rule):
    """A query over a window's rows gives a `value` above a threshold. Its other columns are the labels."""

    kind: Literal["sql"]
    sql: Annotated[str, Field(min_length=1)]
    action: AddressAction = None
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
        measure = f"the query's value over {format_duration(self.window)}"
        return f"{measure} is above {_number(self.above)}{_and_then(self.action)}"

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


WindowRule = CountRule | SurgeRule
GroupedRule = RatioRule | WindowRule | TakeoverRule
BlockingRule = CountRule | TakeoverRule | SqlRule
DataRule = GroupedRule | SqlRule
Rule = DataRule | HealthRule
KINDS: dict[str, type[Rule]] = {
    "ratio": RatioRule,
    "count": CountRule,
    "surge": SurgeRule,
    "takeover": TakeoverRule,
    "sql": SqlRule,
    "health": HealthRule,
}


def rule_from_json(definition: str) -> Rule:
    """The rule whose `model_dump_json` this is."""
    fields = json.loads(definition)
    return KINDS[fields["kind"]].model_validate(fields)
