"""Decisions that four worker processes share: ours with no `store`, and `limits` on loopback Redis.

- Cost: each worker calls `hit` in a loop over 10,000 keys, all admitted. The figure is the wall time until the last
  worker has finished, over the number of decisions; the least of several runs, taken in turns. Ours has events on,
  and its time includes counting the run's snapshots and demand.
- Busy threads: each worker has eight threads, which each decide and then compute in Python for 2 ms, as handlers do.
  The figure is the 99th percentile of the time that a decision took. Most of that is the wait for the GIL, so the
  same is also run with `store: memory`, which shares nothing.
"""

import logging
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, cycle, islice

import limits

from benchmarks.bench_limiter import KEYS, least, limiter_with, settle, surroundings
from benchmarks.table import Row

WORKERS, THREADS, HANDLER_SECONDS = 4, 8, 0.002
PATIENCE_SECONDS = 100
PEER_FORMS = {"fixed_window": "fixed-window", "sliding_window": "moving-window"}

fork, runs = multiprocessing.get_context("fork"), count()
Hit = Callable[[str], object]
Contender = tuple[Hit, Callable[[], None]]
"""Its `hit`, and whatever work that leaves for later."""


def ours(algorithm: str, limit: str = "1000/hour", **settings: str) -> Contender:
    limiter = limiter_with({"p": {"algorithm": algorithm, "limit": limit}}, **settings)
    return partial(limiter.hit, "p"), partial(settle, limiter)


def theirs(algorithm: str, url: str) -> Contender:
    strategy = limits.strategies.STRATEGIES[PEER_FORMS[algorithm]](limits.storage.storage_from_string(url))
    return partial(strategy.hit, limits.parse("1000/hour"), f"run-{next(runs)}"), lambda: None


def in_workers(contender: Contender, work: Callable[[Contender], list[float]]) -> list[float]:
    hit, finish = contender
    results, warm = fork.Queue(), fork.Barrier(WORKERS, timeout=PATIENCE_SECONDS)

    def serve(number: int) -> None:
        for key in KEYS[number::WORKERS]:
            hit(key)
        finish()
        warm.wait()
        results.put(work(contender))

    workers = [fork.Process(target=serve, args=(number,)) for number in range(WORKERS)]
    for worker in workers:
        worker.start()
    numbers = [number for _ in workers for number in results.get(timeout=PATIENCE_SECONDS)]
    for worker in workers:
        worker.join()
    return numbers


def cost_us(make: Callable[[], Contender], calls: int) -> float:
    def work(contender: Contender) -> list[float]:
        hit, finish = contender
        keys, start = list(islice(cycle(KEYS), calls)), time.monotonic()
        assert all(map(hit, keys))
        finish()
        return [start, time.monotonic()]

    times = in_workers(make(), work)
    return (max(times) - min(times)) / (WORKERS * calls) * 1e6


def busy_p99_ms(make: Callable[[], Contender], seconds: float) -> float:
    def work(contender: Contender) -> list[float]:
        hit, _ = contender
        waits, end, keys = [], time.monotonic() + seconds, cycle(KEYS)

        def handle() -> None:
            while (start := time.monotonic()) < end:
                hit(next(keys))
                waits.append(time.monotonic() - start)
                done = time.thread_time() + HANDLER_SECONDS
                while time.thread_time() < done:
                    sum(range(200))

        threads = [threading.Thread(target=handle) for _ in range(THREADS)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return waits

    waits = sorted(in_workers(make(), work))
    print(
        f"  {len(waits) / seconds:,.0f} requests a second, median {waits[len(waits) // 2] * 1e3:.3g} ms",
        file=sys.stderr,
    )
    return waits[len(waits) * 99 // 100] * 1e3


def run(quick: bool) -> Iterator[Row]:
    logging.getLogger("throttlewatch").setLevel(logging.ERROR)
    calls, rounds, seconds = (3000, 2, 3) if quick else (10_000, 3, 8)
    with surroundings() as url:
        for algorithm, form in PEER_FORMS.items():
            trials = {
                "ours": partial(cost_us, partial(ours, algorithm), 5 * calls),
                "quota": partial(cost_us, partial(ours, algorithm, "1000/day"), calls),
                "limits": partial(cost_us, partial(theirs, algorithm, url), calls),
            }
            costs = least(trials, rounds)
            what, peer = f"A decision shared by four workers, {algorithm}", f"limits {form} on Redis"
            yield Row(what, costs["ours"], costs["limits"], "µs", peer, 10)
            yield Row("The same for a quota, on disk", costs["quota"], costs["limits"], "µs", peer)
        shared = busy_p99_ms(partial(ours, algorithm), seconds)
        for name, make in {
            peer: partial(theirs, algorithm, url),
            "`store: memory`": partial(ours, algorithm, store="memory"),
        }.items():
            yield Row(
                "A shared decision with eight busy threads in each worker, p99",
                shared,
                busy_p99_ms(make, seconds),
                "ms",
                name,
            )
