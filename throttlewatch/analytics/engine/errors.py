"""What a failed statement means for its caller."""

import re

from clickhouse_connect.driver.exceptions import ClickHouseError, OperationalError

from throttlewatch import ThrottlewatchError

REPLICA_NOT_READY = {286, 289, 517, 529}
"""Another insert awaits its quorum, or this replica lacks the last insert or ALTER. Nothing ran, and it soon passes."""
# Refusals that say nothing about the statement: full disk, too many parts or queries, too few or read-only replicas.
_UNAVAILABLE = {74, 75, 76, 94, 202, 203, 209, 210, 225, 236, 242, 243, 252, 285, 425, 745, *REPLICA_NOT_READY}
NOTHING_TO_KILL = 785
_OUTCOME_UNKNOWN = {319, 999}  # A quorum or Keeper did not answer.


class StoreError(ThrottlewatchError):
    """ClickHouse refused a statement. `code` is its error code."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


class StoreUnavailable(StoreError):
    """ClickHouse is unavailable or overloaded; the same statement may work later."""


class ConnectionLost(StoreUnavailable):
    """ClickHouse did not say how the statement ended, so it may have run, or may still."""


def from_driver(error: ClickHouseError) -> StoreError:
    code: int | None = getattr(error, "code", None)
    if code is None and (isinstance(error, OperationalError) or re.search(r"HTTP status (5\d\d|408)", str(error))):
        # A proxy's error page is no answer from ClickHouse. The URL holds the statement's parameters.
        text = re.sub(r"Max retries exceeded with url: \S+ ", "", _message(str(error)))
        if found := re.search(r"host='(.*?)', port=(\d+)\).*?\[Errno -?\d+\] ([\w ]+)", text):
            text = f"{found[3]} at {found[1]}:{found[2]}"
        return ConnectionLost(f"ClickHouse is unavailable: {text}")
    return from_engine(str(error), code, unavailable=isinstance(error, OperationalError))


def from_engine(text: str, code: int | None = None, *, unavailable: bool = False) -> StoreError:
    if code is None and (found := re.match(r"Code: (\d+)", text)):
        code = int(found[1])
    if code in _OUTCOME_UNKNOWN:
        return ConnectionLost(f"ClickHouse is unavailable: {_message(text)}", code)
    if unavailable or code in _UNAVAILABLE:
        return StoreUnavailable(f"ClickHouse is unavailable: {_message(text)}", code)
    return StoreError(_message(text), code)


def _message(text: str) -> str:
    return re.sub(r"^.*?DB::Exception: | \(version \d.*$| \(for url .*$", "", text, flags=re.DOTALL).strip()
