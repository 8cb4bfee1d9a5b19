"""Four workers decide on one key while signal handlers raise in them, and they are paused and killed."""

import logging
import mmap
import os
import random
import signal
import time
from types import SimpleNamespace

from tests.support.forks import fork
from tests.support.services import wait_for
from throttlewatch.limiter import Limiter, Request

WORKERS, LIMIT = 4, 2**24
POLICIES = {
    "fixed": {"algorithm": "fixed_window", "limit": f"{LIMIT}/hour", "key": "user", "manual": True},
    "quota": {"algorithm": "fixed_window", "limit": f"{LIMIT}/day", "key": "user", "manual": True},
    "sliding": {"algorithm": "sliding_window", "limit": f"{LIMIT}/hour", "key": "user"},
    "slots": {"algorithm": "concurrency", "limit": WORKERS, "key": "user"},
}
RATES = ["fixed", "quota", "sliding"]
_INTERRUPTED, _ADMITTED = 0, len(RATES)
_CALLS, _REFUSED, _SPENT_TWICE, _FAULTS, _LONGEST_US, _RESUMED, _FIELDS = range(2 * len(RATES), 2 * len(RATES) + 7)


class Interrupted(Exception):
    """As Celery's `SoftTimeLimitExceeded`, it is an ordinary exception."""


def _work(limiter, own, spent, control, seed):
    """Only this function keeps the books, and no handler raises in it."""

    def interrupt(_, frame):
        if frame.f_code is not _work.__code__ and is_deciding:
            raise Interrupted

    chance, request, is_deciding = random.Random(seed), Request(user="k"), False
    signal.signal(signal.SIGALRM, interrupt)
    logging.disable()
    while control[0]:
        rate, decision, resumed, began = chance.randrange(len(RATES)), None, own[_RESUMED], time.monotonic()
        if control[1]:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 1e-4))
        try:
            is_deciding = True
            decision = limiter.check(request) if RATES[rate] == "sliding" else limiter.hit(RATES[rate], "k")
            decision.release()
            is_deciding = False
        except Interrupted:
            is_deciding = False
            own[_INTERRUPTED + rate] += 1
            if decision is not None:
                decision.release()
        else:
            own[_ADMITTED + rate if decision else _REFUSED] += 1
            if decision and RATES[rate] != "sliding":
                own[_SPENT_TWICE] += spent[rate * LIMIT + decision.remaining]
                spent[rate * LIMIT + decision.remaining] = 1
        if (took_us := round((time.monotonic() - began) * 1e6)) and own[_RESUMED] == resumed:  # Not its own pause.
            own[_LONGEST_US] = max(own[_LONGEST_US], took_us)
        own[_FAULTS] += bool(limiter.engine.store.faults())
        own[_CALLS] += 1
    signal.setitimer(signal.ITIMER_REAL, 0)
    limiter.close()


def disturb(*, interruptions, pauses, kills, pause_seconds, seed, **settings):
    """The seed fixes the order of the faults, not their timing. Each pause lasts until the others have carried on.

    With no `pause_seconds`, a paused worker is resumed at once. `lost` is what was admitted and is not in the counters,
    and `invented` what is in them beyond the calls that were admitted, interrupted or killed.
    """
    limiter, chance = Limiter({"service": f"disturbed-{seed}", "policies": POLICIES, **settings}), random.Random(seed)
    books, control = memoryview(mmap.mmap(-1, 8 * WORKERS * _FIELDS)).cast("q"), mmap.mmap(-1, 2)
    spent, control[:] = mmap.mmap(-1, 2 * LIMIT), b"\1\1"
    rows = [books[number * _FIELDS : (number + 1) * _FIELDS] for number in range(WORKERS)]

    def total(field, fields=1):
        return sum(sum(row[field : field + fields]) for row in rows)

    def start(number):
        worker = fork.Process(target=_work, args=(limiter, rows[number], spent, control, chance.random()))
        worker.start()
        return worker

    def carry_on(numbers):
        due = {number: rows[number][_CALLS] + 20 for number in numbers}
        wait_for(lambda: all(rows[each][_CALLS] > due[each] or workers[each].exitcode for each in due), "progress")
        assert [worker.exitcode for worker in workers] == [None] * WORKERS

    workers, faults = [start(number) for number in range(WORKERS)], ["pause"] * pauses + ["kill"] * kills
    try:
        for fault in chance.sample(faults, len(faults)):
            carry_on(range(WORKERS))
            worker = workers[number := chance.randrange(WORKERS)]
            if fault == "kill":
                worker.kill()
                worker.join()
                workers[number] = start(number)
                continue
            os.kill(worker.pid, signal.SIGSTOP)
            os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            rows[number][_RESUMED] += 1
            if pause_seconds:
                time.sleep(chance.uniform(*pause_seconds))
                carry_on(set(range(WORKERS)) - {number})
            os.kill(worker.pid, signal.SIGCONT)
        wait_for(lambda: total(_INTERRUPTED, len(RATES)) >= interruptions, "the interruptions", timeout=300)
        control[1] = 0
        carry_on(range(WORKERS))
        control[0] = 0
        for worker in workers:
            worker.join(60)
        assert [worker.exitcode for worker in workers] == [0] * WORKERS
    finally:
        for worker in workers:
            worker.kill()

    left = fork.SimpleQueue()
    fork.Process(target=lambda: left.put([limiter.peek(name, "k").remaining for name in POLICIES])).start()
    *remaining, free_slots = left.get()
    limiter.close()
    over = [LIMIT - remaining[rate] - total(_ADMITTED + rate) for rate in range(len(RATES))]
    return SimpleNamespace(
        calls=total(_CALLS),
        interrupted=total(_INTERRUPTED, len(RATES)),
        refused=total(_REFUSED),
        spent_twice=total(_SPENT_TWICE),
        lost=sum(max(0, -each) for each in over),
        invented=sum(max(0, each - total(_INTERRUPTED + rate) - kills) for rate, each in enumerate(over)),
        held_slots=WORKERS - free_slots,
        was_degraded=total(_FAULTS) > 0,
        longest_seconds=max(row[_LONGEST_US] for row in rows) / 1e6,
    )
