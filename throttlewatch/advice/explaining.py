"""Why a customer was refused, in sentences that can be sent to them. No I/O."""

import math
from collections.abc import Sequence
from datetime import datetime, timedelta, tzinfo

from throttlewatch.analytics.queries.customers import RefusalGroup
from throttlewatch.events import APPLICATION, BLOCKED
from throttlewatch.limiter.policies.schema import PolicyConfig
from throttlewatch.limiter.policies.values import Rate
from throttlewatch.state.override_records import Override
from throttlewatch.text import counted

_COUNTED_BY = {
    "ip": " for your IP address, which others may share",
    "global": " that all callers share",
    "api_key": " for your API key",
    "target": " for one account",
}


def rate_in_words(rate: Rate, unit: str = "") -> str:
    period = f"per {rate.period_in_words}" if rate.period else "at once"
    return f"{_amount(rate.amount, unit)} {period}"


def _amount(count: int, unit: str) -> str:
    return f"{count:,} {unit}" if unit else counted(count, "request")


def explain(
    refusals: RefusalGroup, rate: Rate | None, policy: PolicyConfig | None, blocks: Sequence[Override], zone: tzinfo
) -> str:
    """`rate` is the limit that they met, if known. It tells nothing that is for staff alone, such as a reason."""
    requests = counted(refusals.requests, "request")
    whose = f"{requests} for your account" if refusals.of_account else f"{requests} from you"
    elsewhere = f" and {counted(refusals.endpoints - 1, 'other endpoint')}" if refusals.endpoints > 1 else ""
    where = f" to {refusals.endpoint}{elsewhere}" if refusals.endpoint.startswith("/") else ""
    opening = f"{_when(refusals.first.astimezone(zone), refusals.last.astimezone(zone))}, {whose}{where}"
    cause = _cause(refusals, rate, policy, blocks)
    if not refusals.enforced:
        return f"{opening} would have been refused because {cause}. That limit was only on trial, and refused nothing."
    sentence = f"{opening} {'was' if refusals.requests == 1 else 'were'} refused because {cause}."
    if refusals.of_account:
        sentence += " That count includes attempts by anyone, from any address."
    if refusals.last_wait_seconds and refusals.policy != BLOCKED:
        last = "It" if refusals.requests == 1 else "The last one"
        sentence += f" {last} could be tried again {_wait(refusals.last, refusals.last_wait_seconds, zone)}."
    return sentence


def _cause(refusals: RefusalGroup, rate: Rate | None, policy: PolicyConfig | None, blocks: Sequence[Override]) -> str:
    if refusals.policy == BLOCKED:
        is_by_address = blocks and all(block.ip for block in blocks)
        return "access from your IP address was blocked" if is_by_address else "your access was blocked"
    if refusals.policy == APPLICATION:
        return "a limit inside the application had been reached"
    if refusals.is_oversize:
        most = (
            "allowed" if not policy or policy.max_body is None else f"the limit of {counted(policy.max_body, 'byte')}"
        )
        return f"{'its body was' if refusals.requests == 1 else 'their bodies were'} larger than {most}"
    unit = policy.unit if policy and policy.unit.lower() not in ("request", "requests") else ""
    unit = unit or ("failed attempts" if policy and policy.count == "failures" else "")
    limit = "a rate limit" if refusals.limit is None else f"the limit of {_amount(refusals.limit, unit)}"
    if rate:
        limit = f"the limit of {rate_in_words(rate, unit)}"
    scope = _COUNTED_BY.get(refusals.key_kind, "")
    if policy and (policy.unit or policy.costs):  # A request can cost more than is left.
        return f"too little was left of {limit}{scope}"
    return f"{limit}{scope}{',' if ',' in scope else ''} had been reached"


def _moment(time: datetime) -> str:
    return f"{time:%H:%M} {time:%Z} on {time.day} {time:%B %Y}"


def _when(first: datetime, last: datetime) -> str:
    start, end = _moment(first), _moment(last)
    if start == end:
        return f"At {end}"
    is_one_day = (first.date(), first.tzname()) == (last.date(), last.tzname())
    return f"Between {f'{first:%H:%M}' if is_one_day else start} and {end}"


def _wait(since: datetime, seconds: float, zone: tzinfo) -> str:
    if seconds > 7200:  # To the next whole minute, but for what rounding has added.
        return f"from {_moment((since + timedelta(seconds=seconds + 58)).astimezone(zone))}"
    length, unit = (60, "minute") if seconds > 120 else (1, "second")
    return f"after {counted(math.ceil(seconds / length), unit)}"
