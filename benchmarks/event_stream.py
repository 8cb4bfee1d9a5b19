"""A repeatable stream of one process's events: skewed clients, several routes, and a snapshot in every hundred."""

import random
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from throttlewatch.events import Event, Rejection, Snapshot

START = datetime(2026, 3, 1, tzinfo=UTC)
SNAPSHOT_EVERY = 100
_CLIENTS = 50_000
_ROUTES = [("token", "/token", "POST"), ("login", "/login", "POST"), ("api", "/v1/orders", "GET")]


def stream(source: str, seed: int) -> Iterator[Event]:
    """Endless, with `seq` counting from 0. The last of each `SNAPSHOT_EVERY` is the snapshot."""
    chance, ts, seq = random.Random(seed).random, START, 0
    steps = [timedelta(milliseconds=step) for step in range(8)]
    while True:
        ts += steps[int(chance() * 8)]
        rank = int(_CLIENTS ** chance())
        policy, endpoint, method = _ROUTES[rank % 3]
        if seq % SNAPSHOT_EVERY == SNAPSHOT_EVERY - 1:
            yield Snapshot(
                1, source, seq, ts.replace(second=0, microsecond=0), "shop", 10, policy, endpoint, 400, 99, 0
            )
        else:
            client, ip, wait = f"client-{rank}", f"198.18.{rank >> 8}.{rank & 255}", int(chance() * 60_000) / 1000
            yield Rejection(
                1, source, seq, ts, "shop", policy, True, endpoint, client, 429, f"{client}|{ip}", wait,
                method, endpoint, ip,
            )  # fmt: skip
        seq += 1
