"""Why a customer was refused, in sentences that can be sent to them. No I/O."""

import math
from collections.abc import Sequence
from datetime import datetime, tzinfo

from throttlewatch.analytics.queries.customers import RefusalGroup
from throttlewatch.events import APPLICATION, BLOCKED
from throttlewatch.limiter.policies.values import Rate
from throttlewatch.state.override_records import Override
from throttlewatch.text import counted

_COUNTED_BY = {
    "ip": " for your IP address, which others may share",
    "global": " that all callers share",
    "api_key": " for your API key",
    "target": " for one account",
}


def rate_in_words(rate: Rate) -> str:
    period = f"per {rate.period_in_words}" if rate.period else "at once"
    return f"{counted(rate.amount, 'request')} {period}"


def explain(refusals: RefusalGroup, rate: Rate | None, blocks: Sequence[Override], zone: tzinfo) -> str:
    """`rate` is the limit that they met, if known. It tells nothing that is for staff alone, such as a reason."""
    requests = counted(refusals.requests, "request")
    whose = f"{requests} for your account" if refusals.of_account else f"{requests} from you"
    elsewhere = f" and {counted(refusals.endpoints - 1, 'other endpoint')}" if refusals.endpoints > 1 else ""
    where = f" to {refusals.endpoint}{elsewhere}" if refusals.endpoint.startswith("/") else ""
    opening = f"{_when(refusals.first.astimezone(zone), refusals.last.astimezone(zone))}, {whose}{where}"
    cause = _cause(refusals, rate, blocks)
    if not refusals.enforced:
        return f"{opening} would have been refused because {cause}. That limit was only on trial, and refused nothing."
    sentence = f"{opening} {'was' if refusals.requests == 1 else 'were'} refused because {cause}."
    if refusals.of_account:
        sentence += " That count includes attempts by anyone, from any address."
    if refusals.last_wait_seconds and refusals.policy != BLOCKED:
        last = "It" if refusals.requests == 1 else "The last one"
        sentence += f" {last} could be tried again after {_wait(refusals.last_wait_seconds)}."
    return sentence


def _cause(refusals: RefusalGroup, rate: Rate | None, blocks: Sequence[Override]) -> str:
    if refusals.policy == BLOCKED:
        is_by_address = blocks and all(block.ip for block in blocks)
        return "access from your IP address was blocked" if is_by_address else "your access was blocked"
    if refusals.policy == APPLICATION:
        return "a limit inside the application had been reached"
    limit = "a rate limit" if refusals.limit is None else f"the limit of {counted(refusals.limit, 'request')}"
    if rate:
        limit = f"the limit of {rate_in_words(rate)}"
    if refusals.is_oversize:
        return f"one request alone would cost more than {limit} allows"
    scope = _COUNTED_BY.get(refusals.key_kind, "")
    return f"{limit}{scope}{',' if ',' in scope else ''} had been reached"


def _when(first: datetime, last: datetime) -> str:
    start, end = (f"{time:%H:%M} {time:%Z} on {time.day} {time:%B %Y}" for time in (first, last))
    if start == end:
        return f"At {end}"
    is_one_day = (first.date(), first.tzname()) == (last.date(), last.tzname())
    return f"Between {f'{first:%H:%M}' if is_one_day else start} and {end}"


def _wait(seconds: float) -> str:
    length, unit = (3600, "hour") if seconds > 7200 else (60, "minute") if seconds > 120 else (1, "second")
    return counted(math.ceil(seconds / length), unit)
