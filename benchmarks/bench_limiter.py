"""The limiter beside `limits` and `throttled-py`.

Ours always has events on, posted through the spool to an intake in another process. A run's cost is the CPU time of
the whole process, background threads included, up to the end of `close()`. Each figure is the least of several runs,
taken in turns.

- `hit`: 10,000 keys in rotation at 1,000 an hour (admitted), or at 1 an hour and already spent (refused). The peer is
  whichever library is faster. `limits` has no token bucket. For the sliding
  window both peers are tried in every form they have, though only `limits`' moving window is exact as ours is.
  Ours remembers how it read the latest keys, so one row has more keys than that holds.
- Mostly refused: the peer's log line has six fields, and goes from `json.dumps` to a buffered file without `logging`.
- Redis: wall time on loopback, one request after another, fixed windows. `limits` stops at the first refusal.
- Memory: bytes allocated for a million keys, their text included, as `tracemalloc` counts them after `close()`.
  It rises and falls as caches fill and empty, so the figure is the most of 20 looks during the last fifth.
"""

import gc
import itertools
import json
import logging
import os
import random
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import limits
import throttled

from benchmarks.table import Row
from tests.support.services import Process, free_port, redis_server
from throttlewatch.limiter import Limiter, Request

KEYS = [f"user-{number}" for number in range(10_000)]
ADDRESSES = [f"198.18.{number // 250}.{number % 250}" for number in range(1000)]
PEER_FORMS = {
    "fixed_window": (["fixed-window"], ["fixed_window"]),
    "sliding_window": (["moving-window", "sliding-window-counter"], ["sliding_window"]),
    "token_bucket": ([], ["token_bucket", "gcra"]),
}

INTAKE = """
import http.server, sys
class Discard(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(204)
        self.end_headers()
http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Discard).serve_forever()
"""

Trial = Callable[[], float]
"""Sets up, runs, and returns microseconds for one operation."""


def least(trials: dict[str, Trial], rounds: int) -> dict[str, float]:
    costs = dict.fromkeys(trials, float("inf"))
    for _ in range(rounds):
        for name, trial in trials.items():
            gc.collect()
            costs[name] = min(costs[name], trial())
    print("  " + ", ".join(f"{name} {cost:.2f}" for name, cost in costs.items()), file=sys.stderr)
    return costs


def against_best(what: str, costs: dict[str, float], target: float | None) -> Row:
    ours = costs.pop("ours")
    peer = min(costs, key=costs.__getitem__)
    return Row(what, ours, costs[peer], "µs", peer, target)


def limiter_with(policies: dict, **settings) -> Limiter:
    return Limiter({"events": os.environ["BENCH_INTAKE"], "policies": policies, **settings})


def settle(limiter: Limiter) -> None:
    """Do now what the emitter would do once this second is over, so that no deferred work escapes a timing."""
    limiter.engine.recorder.end_second()
    limiter.flush()


def timed(call, arguments, count, *, warm=(), end=lambda: None, clock=time.process_time) -> float:
    """`arguments` is a list of items to call with in rotation, or a first argument and such a list."""
    *first, items = arguments
    for item in warm:
        call(*first, item)
    items = list(itertools.islice(itertools.cycle(items), count))
    start = clock()
    if first:
        fixed = first[0]
        for item in items:
            call(fixed, item)
    else:
        for item in items:
            call(item)
    end()
    return (clock() - start) / count * 1e6


def hits(algorithm: str, admitted: bool, count: int, rounds: int, keys: list[str] = KEYS) -> Row:
    amount = 1000 if admitted else 1

    def ours() -> float:
        limiter = limiter_with({"p": {"algorithm": algorithm, "limit": f"{amount}/hour"}})

        def end() -> None:
            assert not limiter.engine.recorder.dropped
            limiter.close()

        # Ours runs longer, or its one-off work at `close` would pass for a cost of each call.
        cost = timed(limiter.hit, ("p", keys), (12 if admitted else 8) * count, warm=keys, end=end)
        assert limiter.hit("p", keys[0]).allowed == admitted
        limiter.close()
        return cost

    def with_limits(form: str) -> float:
        storage = limits.storage.MemoryStorage()
        strategy, item = limits.strategies.STRATEGIES[form](storage), limits.parse(f"{amount}/hour")
        cost = timed(strategy.hit, (item, keys), count, warm=keys)
        storage.timer.join()
        return cost

    def with_throttled(form: str) -> float:
        store = throttled.MemoryStore(options={"MAX_SIZE": 100_000})
        peer = throttled.Throttled(using=form, quota=throttled.per_hour(amount), store=store)
        return timed(peer.limit, (keys,), count, warm=keys)

    limits_forms, throttled_forms = PEER_FORMS[algorithm]
    trials = {"ours": ours}
    trials |= {f"limits {form}": partial(with_limits, form) for form in limits_forms}
    trials |= {f"throttled-py {form}": partial(with_throttled, form) for form in throttled_forms}
    what = f"`hit`, {algorithm}, {'admitted' if admitted else 'refused'}"
    what += "" if keys is KEYS else f", {len(keys):,} keys"
    return against_best(what, least(trials, rounds), 4 if admitted else 2)


def mostly_refused(count: int, rounds: int) -> Iterator[Row]:
    """7,000 keys at 3 an hour, so about six calls in seven are refused."""
    keys, item = random.Random(1).choices(KEYS[:7000], k=count), limits.parse("3/hour")

    def ours() -> float:
        limiter = limiter_with({"p": {"algorithm": "fixed_window", "limit": "3/hour"}})
        return timed(limiter.hit, ("p", keys), count, end=limiter.close)

    def with_limits(logs: bool) -> float:
        strategy = limits.strategies.FixedWindowRateLimiter(storage := limits.storage.MemoryStorage())

        def hit_and_log(item, key: str) -> None:
            if not strategy.hit(item, key):
                line = {"ts": time.time(), "service": "shop", "policy": "p", "key": key, "limit": 3, "status": 429}
                log.write(json.dumps(line) + "\n")

        with tempfile.TemporaryFile("w") as log:
            return timed(hit_and_log if logs else strategy.hit, (item, keys), count, end=lambda: storage.timer.join())

    costs = least({"ours": ours, "alone": partial(with_limits, False), "logs": partial(with_limits, True)}, rounds)
    what = "`hit`, fixed_window, mostly refused, 7,000 keys"
    yield Row(what, costs["ours"], costs["alone"], "µs", "limits fixed-window", 1)
    yield Row(what, costs["ours"], costs["logs"], "µs", "limits, and a JSON line for each refusal", 2)


def on_redis(url: str, admitted: bool, count: int, rounds: int) -> Row:
    rate, addresses = ("1000000/hour", ADDRESSES) if admitted else ("1/hour", ADDRESSES[:1])
    names, run = ("a", "b", "c"), itertools.count()

    def ours() -> float:
        policies = {name: {"algorithm": "fixed_window", "limit": rate, "key": "ip"} for name in names}
        limiter = limiter_with(policies, store=url, store_timeout=10, service=f"run-{next(run)}")
        requests = [Request("GET", "/items", address) for address in addresses]
        runs = count if admitted else 10 * count
        return timed(limiter.check, (requests,), runs, warm=requests[:1], end=limiter.close, clock=time.perf_counter)

    def with_limits() -> float:
        strategy = limits.strategies.FixedWindowRateLimiter(limits.storage.storage_from_string(url))
        item, service = limits.parse(rate), f"run-{next(run)}"

        def check(address: str) -> bool:
            return all(strategy.hit(item, service, name, address) for name in names)

        return timed(check, (addresses,), count, warm=addresses[:1], clock=time.perf_counter)

    what = f"Three policies on Redis, {'admitted' if admitted else 'a client known to be refused'}"
    return against_best(what, least({"ours": ours, "limits": with_limits}, rounds), 2 if admitted else 10)


def many_policies(count: int, rounds: int) -> Row:
    """Every path is new, so no cached match helps."""
    requests = [Request("GET", f"/api/items/{number}", ADDRESSES[number % 1000]) for number in range(count)]

    def trial(total: int) -> float:
        matches = [{}, {"path": "/api"}, {"path": "/api/items/{id}"}]
        matches += [{"path": f"/api/other{n}"} if n % 2 else {"regex": f"/api/v{n}/.*"} for n in range(total - 3)]
        limiter = limiter_with({f"p{n}": {"limit": "1000/hour", "match": match} for n, match in enumerate(matches)})
        return timed(limiter.check, (requests,), count, end=limiter.close)

    costs = least({"200": partial(trial, 200), "3": partial(trial, 3)}, rounds)
    return Row("`check`, 200 policies of which 3 match", costs["200"], costs["3"], "µs", "3 policies", 1 / 1.5)


def memory(keys: int, max_keys: int) -> float:
    limiter = limiter_with({"p": {"algorithm": "token_bucket", "limit": "4/hour"}}, max_keys=max_keys)
    tracemalloc.start()
    most = 0
    for number in range(1, keys + 1):
        limiter.hit("p", f"user-{number}")
        if number > keys * 0.8 and not number % (keys // 100):
            limiter.close()
            gc.collect()
            most = max(most, tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return most


def run(quick: bool) -> Iterator[Row]:
    logging.getLogger("throttlewatch").setLevel(logging.ERROR)
    count, rounds, keys = (30_000, 2, 100_000) if quick else (150_000, 4, 1_000_000)
    with surroundings() as redis_url:
        for admitted, algorithm in itertools.product((True, False), PEER_FORMS):
            yield hits(algorithm, admitted, count, rounds)
        yield hits("fixed_window", True, count, rounds, [f"user-{number}" for number in range(30_000)])
        yield from mostly_refused(150_000, rounds)
        yield on_redis(redis_url, True, count // 30, rounds)
        yield on_redis(redis_url, False, count // 30, rounds)
        yield many_policies(count // 3, rounds)
        yield Row(
            f"Memory for each of {keys:,} keys, token bucket", memory(keys, keys + 1) / keys, 200, "B", "bound", 1
        )
        cap = keys // 4
        yield Row(
            f"The same flood at a cap of {cap:,} keys", memory(keys, cap) / 1e6, cap * 200 / 1e6, "MB", "bound", 1
        )


@contextmanager
def surroundings() -> Iterator[str]:
    """Starts an intake that discards events, and Redis, whose URL it gives."""
    with tempfile.TemporaryDirectory() as directory, redis_server(directory) as server:
        port = free_port()
        os.environ.update(THROTTLEWATCH_SPOOL_DIR=directory, BENCH_INTAKE=f"http://127.0.0.1:{port}")
        with Process([sys.executable, "-c", INTAKE, port], Path(directory, "intake.log"), port=port):
            yield server.url
