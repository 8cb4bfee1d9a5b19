"""What a line of any log is read into."""

from msgspec import Struct, msgpack

from throttlewatch import ThrottlewatchError

MAX_REPEATS = 200_000
"""For how many requests one line may stand."""


class LogError(ThrottlewatchError):
    """A whole log cannot be used."""


class EmptyLog(LogError):
    """It has no line at all."""


class Entry(Struct, array_like=True, omit_defaults=True, gc=False):
    """One request. Text that the log does not give is empty, and a status that it does not give is 0.

    `path` is percent-decoded and has no query; it is empty, as is `method`, when the request line is malformed.
    `refused` is None where only the status can tell. `repeats` is the number of requests that the line stands for.
    """

    epoch_seconds: float
    method: str
    path: str
    ip: str
    user: str
    status: int
    query: str = ""
    user_agent: str = ""
    forwarded_for: str = ""
    policy: str = ""
    refused: bool | None = None
    enforced: bool = True
    request_id: str = ""
    retry_after_seconds: float | None = None
    api_key: str = ""
    algorithm: str = ""
    repeats: int = 1
    lacks_status: bool = False
    """The line has a null or a dash in its place."""


class Totals(Struct, gc=False):
    """A limiter's own count of its refusals in an interval, as (policy, enforced, count)."""

    epoch_seconds: float
    seconds: int
    counts: list[tuple[str, bool, int]]


Record = Entry | Totals

encode_entries = msgpack.Encoder().encode
decode_entries = msgpack.Decoder(list[Entry]).decode
