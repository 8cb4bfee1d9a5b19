"""A page's panels load together and ask some of the same questions. Each of those is put to ClickHouse once."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

Rows = list[dict[str, Any]]

_running: dict[Hashable, Future[Rows]] = {}
_lock = threading.Lock()


def shared(question: Hashable, ask: Callable[[], Rows]) -> Rows:
    """The rows of `ask`, or of the call that is already running for `question`. No answer outlives its query."""
    own: Future[Rows] = Future()
    with _lock:
        answer = _running.setdefault(question, own)
    if answer is own:
        try:
            try:
                rows = ask()
            finally:
                del _running[question]
        except BaseException as error:
            own.set_exception(error)
            raise
        own.set_result(rows)
    return [dict(row) for row in answer.result()]
