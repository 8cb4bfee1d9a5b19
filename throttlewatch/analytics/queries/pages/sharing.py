"""A page's panels load together and ask some of the same questions. Each of those is asked once."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

Answer = TypeVar("Answer")

_running: dict[Hashable, Future[Any]] = {}
_lock = threading.Lock()


def shared(question: Hashable, ask: Callable[[], Answer]) -> Answer:
    """The answer of `ask`, or of the call that is already running for `question`. It is not kept, nor to be changed."""
    own: Future[Answer] = Future()
    with _lock:
        answer: Future[Answer] = _running.setdefault(question, own)
    if answer is own:
        try:
            try:
                found = ask()
            finally:
                del _running[question]
        except BaseException as error:
            own.set_exception(error)
            raise
        own.set_result(found)
    return answer.result()
