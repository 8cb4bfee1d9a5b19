"""What goes into a decision."""

from collections.abc import Collection, Mapping

from msgspec import Struct

from throttlewatch.events import MAX_COUNT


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
    cost: int = 1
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
    """A few facts of the application's own, such as a plan, which its events carry."""


def read_cost(cost: int) -> int:
    """A caller may choose the number. One that is far past every limit is cut to what stores and events can hold."""
    if not isinstance(cost, int) or cost < 1:
        raise ValueError(f"a cost is a whole number from 1 up, not {cost!r}")
    return min(cost, MAX_COUNT)
