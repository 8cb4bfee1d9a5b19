import asyncio
from contextlib import ExitStack

import pytest

from throttlewatch.ingest.bodies import LARGE_BODY_BYTES
from throttlewatch.ingest.intake_memory import MAX_HELD_BYTES, SLOW_UPLOAD_SECONDS, IntakeMemory, Overloaded


@pytest.mark.parametrize(
    ("size", "age_seconds", "is_uploading", "gives_way"),
    [
        (100, 0, True, True),
        (LARGE_BODY_BYTES, 0, True, False),
        (LARGE_BODY_BYTES, SLOW_UPLOAD_SECONDS + 1, True, True),
        (100, SLOW_UPLOAD_SECONDS + 1, False, False),
    ],
)
def test_only_an_upload_that_is_slow_or_larger_gives_way(size, age_seconds, is_uploading, gives_way):
    async def fill_and_post():
        memory = IntakeMemory()
        with ExitStack() as posts:
            others = [posts.enter_context(memory.reserve()) for _ in range(MAX_HELD_BYTES // LARGE_BODY_BYTES)]
            for other in others:
                memory.resize(other, LARGE_BODY_BYTES)
            others[0].began_at -= age_seconds
            async with asyncio.timeout(None) as upload:
                others[0].upload = upload if is_uploading else None
                memory.resize(posts.enter_context(memory.reserve()), size)
                assert memory.held_bytes <= MAX_HELD_BYTES
                await asyncio.sleep(60)

    with pytest.raises(TimeoutError if gives_way else Overloaded):
        asyncio.run(fill_and_post())
