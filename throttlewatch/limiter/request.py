"""What goes into a decision."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from throttlewatch.events import MAX_COUNT

Cost = int | Mapping[str, int]
"""One for every policy, or one for each policy that is named."""
Limits = Mapping[str, str | int | None]
"""A contract: limits by policy, such as `{"api": "5000/minute"}`."""


class Request(Struct, frozen=True, gc=False):
    """The facts about one request that policies can use."""

    method: str = "GET"
    path: str = "/"
    """Decoded. Whatever follows a `?` is taken as the query."""
    ip: str | None = None
    """The peer. If it is a trusted proxy, the client is taken from `forwarded_for`."""
    user: str | None = None
    client: str | None = None
    api_key: str | None = None
    """Only its fingerprint is kept or sent."""
    groups: Collection[str] = ()
    target: str | None = None
    """The account or resource that the request is aimed at."""
    query: str = ""
    cost: Cost = 1
    body_size: int = 0
    forwarded_for: str = ""
    user_agent: str = ""
    request_id: str = ""
    endpoint: str = ""
    """The route's template, where the caller knows it."""
    preflight: bool = False
    """A CORS preflight, which does not spend the budget of the request that it announces."""
    traceparent: str = ""
    labels: Mapping[str, object] | None = None
    """A few facts of the application's own, which its events carry."""
    plan: str | None = None
    limits: Limits | None = None
    is_unidentified: bool = False
    """`identify` has failed, so the caller may have a user that nobody knows of."""


def read_cost(cost: Cost, least: int = 1) -> Cost:
    """A caller may choose the number. One that is far past every limit is cut to what stores and events can hold."""
    if isinstance(cost, int) and cost >= least:
        return min(int(cost), MAX_COUNT)
    if isinstance(cost, Mapping) and all(isinstance(each, int) and each >= least for each in cost.values()):
        return {name: min(int(each), MAX_COUNT) for name, each in cost.items()}
    raise ValueError(f"a cost is a whole number from {least} up, or a dict of those by policy, not {cost!r}")
