"""What the server and the limiters tell each other about overrides."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

OverrideAction = Literal["block", "limit", "reset"]

FEED_PATH = "/api/overrides/feed"
WIDEST_PREFIX = {4: 16, 6: 32}
"""By IP version. No override names a wider network."""
RESET_SECONDS = 3600
"""How long a reset waits for limiters that cannot be reached."""

_Name = Annotated[str, Meta(max_length=256)]


class OverrideEntry(Struct, omit_defaults=True, gc=False):
    """An override as a limiter gets it, without its author and reason. It has one of `client`, `ip` and `target`."""

    id: str
    action: OverrideAction
    expires_at: float
    """Epoch seconds."""
    client: str = ""
    ip: str = ""
    target: str = ""
    policy: str = ""
    limit: str = ""
    keys: tuple[tuple[str, str], ...] = ()
    """For a reset: more policies and keys, which the subject alone does not give, such as combined ones."""


class Feed(Struct, omit_defaults=True):
    """The changes for one service since the cursor that was asked for; or with `whole`, all that is in force."""

    cursor: str
    whole: bool = False
    added: list[OverrideEntry] = []
    ended: list[str] = []
    now: float = 0
    """By the server's clock, as it answered. Servers before 0.3.0 leave it out."""
    clock_ahead: float = 0
    """In a limiter's copy, whose times are by its own clock: the seconds by which that was ahead of the server's."""


class FeedReport(Struct):
    """A limiter's word on how far it has applied the feed, and on what the server's guards must know of it."""

    source: Annotated[str, Meta(min_length=1, max_length=256)]
    service: _Name
    host: _Name
    pid: Annotated[int, Meta(ge=0, le=2**40)]
    cursor: _Name
    trusted_proxies: Annotated[list[_Name], Meta(max_length=10_000)]
    final: bool = False
    """The limiter is shutting down."""
