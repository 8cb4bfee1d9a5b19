"""Lets a step that may wait be written once, as a coroutine, for threads and for event loops.

Such a step takes `blocking`. With it set, the step waits by blocking its thread, and so never suspends.
"""

import asyncio
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

Result = TypeVar("Result")


def run_blocking(step: Coroutine[Any, Any, Result]) -> Result:
    try:
        step.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise RuntimeError("a blocking step waited for an event loop")


def start(step: Coroutine[Any, Any, object]) -> Awaitable[object] | None:
    """Run it now up to its first wait, so that it goes ahead of later calls. None if it has ended."""
    try:
        awaited = step.send(None)
    except StopIteration:
        return None
    return asyncio.create_task(_finish(step, awaited))


async def _finish(step: Coroutine[Any, Any, object], awaited: "asyncio.Future[object]") -> None:
    try:
        while True:
            await asyncio.wait([awaited])
            awaited = step.send(None)
    except StopIteration:
        pass
    finally:
        step.close()
