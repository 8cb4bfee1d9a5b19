"""The server's background work: jobs that APScheduler repeats, each on a thread of its own."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from apscheduler.executors.base import BaseExecutor
from apscheduler.jobstores.base import JobLookupError
from apscheduler.jobstores.memory import MemoryJobStore
from apscheduler.schedulers.background import BackgroundScheduler

from throttlewatch import ThrottlewatchError

_DELAY_SECONDS = 10
_LATE_SECONDS = 2  # How late a busy machine may start a job.

log = logging.getLogger(__name__)
_scheduler_log = logging.getLogger(f"{__name__}.scheduler")
_scheduler_log.setLevel(logging.ERROR)


class BackgroundJob:
    """One run at a time. A run that raises is logged and kept in `error`, and the job goes on."""

    def __init__(
        self, jobs: "Jobs", name: str, work: Callable[[], object], every_seconds: float, retry_seconds: float
    ) -> None:
        self.name, self.every_seconds, self._retry_seconds = name, every_seconds, retry_seconds
        self.first_after_seconds = 0
        self.error = ""
        self.has_run = False
        self._jobs, self._work = jobs, work
        self._running = threading.Lock()
        self._began: float | None = None
        self._is_woken = False

    @property
    def running_seconds(self) -> float:
        """How long the present run has taken, or 0 between runs."""
        began = self._began
        return 0 if began is None else self._jobs.clock() - began

    def wake(self) -> None:
        """Run now, or as soon as the present run is over. From any thread."""
        self._is_woken = True
        self.run_within(0)

    def run_within(self, seconds: float) -> None:
        self._jobs.bring_forward(self, seconds)

    def run(self) -> None:
        """On the caller's thread, unless a run is under way."""
        self._jobs.clock()
        while not self._jobs.stopping.is_set() and self._running.acquire(blocking=False):
            self._is_woken, self._began = False, self._jobs.clock()
            try:
                self._attempt()
            finally:
                self._began, self.has_run = None, True
                self._running.release()
            if not self._is_woken:
                return

    def wait_idle(self, seconds: float | None) -> bool:
        if is_idle := self._running.acquire(timeout=-1 if seconds is None else max(0, seconds)):
            self._running.release()
        return is_idle

    def _attempt(self) -> None:
        try:
            self._work()
        except Exception as cause:
            is_expected = isinstance(cause, ThrottlewatchError | OSError)
            error = str(cause) if isinstance(cause, ThrottlewatchError) else f"{type(cause).__name__}: {cause}"
            if not self.error:
                log.warning("%s failed, and will be retried: %s", self.name, error, exc_info=not is_expected)
            self.error = error
            self.run_within(self._retry_seconds)
        else:
            self.error = ""


class Jobs:
    """Jobs that start and stop together."""

    def __init__(self, monotonic: Callable[[], float] = time.monotonic) -> None:
        self.all: list[BackgroundJob] = []
        self.stopping = threading.Event()
        self._scheduler: BackgroundScheduler | None = None
        self._monotonic, self._reading = monotonic, threading.Lock()
        self._last_read, self._paused_seconds, self._longest_gap = monotonic(), 0.0, math.inf

    def clock(self) -> float:
        """Monotonic seconds, less any for which the process was paused. Nothing can be overdue for those.

        Every job reads it whenever it is due, so a long gap between readings is a pause.
        """
        with self._reading:
            now = self._monotonic()
            self._paused_seconds += max(0, now - self._last_read - self._longest_gap)
            self._last_read = now
            return now - self._paused_seconds

    def add(
        self,
        name: str,
        work: Callable[[], object],
        every_seconds: float,
        *,
        retry_seconds: float = 0,
        is_delayed: bool = False,
    ) -> BackgroundJob:
        """It first runs at `start`, or once the process is under way. A failure is retried within `retry_seconds`."""
        job = BackgroundJob(self, name, work, every_seconds, retry_seconds or every_seconds)
        job.first_after_seconds = _DELAY_SECONDS * is_delayed
        self.all.append(job)
        return job

    def start(self) -> None:
        self.stopping.clear()
        self.clock()
        self._longest_gap = min(job.every_seconds for job in self.all) + _LATE_SECONDS
        self._schedule()

    def _schedule(self) -> None:
        self._scheduler = scheduler = BackgroundScheduler(
            executors={"default": _DaemonExecutor()},
            jobstores={"default": _SteadyJobStore()},
            job_defaults={"coalesce": True},
            timezone=UTC,
            logger=_scheduler_log,
        )
        for job in self.all:
            first = _in(job.first_after_seconds)
            scheduler.add_job(job.run, "interval", seconds=job.every_seconds, next_run_time=first, id=job.name)
        scheduler.start()

    def stop(self, wait_seconds: float | None = None) -> None:
        """Waits for the runs under way: for that long at most, if it is given."""
        self.stopping.set()
        scheduler, self._scheduler = self._scheduler, None
        if scheduler:
            scheduler.shutdown()
        began = time.monotonic()
        for job in self.all:
            job.wait_idle(None if wait_seconds is None else began + wait_seconds - time.monotonic())

    def bring_forward(self, job: BackgroundJob, seconds: float) -> None:
        scheduler, due = self._scheduler, _in(seconds)
        if scheduler and (entry := scheduler.get_job(job.name)) and due < entry.next_run_time:
            with suppress(JobLookupError):  # It has stopped meanwhile.
                entry.modify(next_run_time=due)


def _in(seconds: float) -> datetime:
    return datetime.now(UTC) + timedelta(seconds=seconds)


class _DaemonExecutor(BaseExecutor):  # type: ignore[misc]
    """A pool's threads are joined at exit, so a job that hangs on a dead server would keep the process alive."""

    def submit_job(self, job: Any, run_times: list[datetime]) -> None:
        self._do_submit_job(job, run_times)

    def _do_submit_job(self, job: Any, run_times: list[datetime]) -> None:
        threading.Thread(target=job.func, name=job.id, daemon=True).start()


class _SteadyJobStore(MemoryJobStore):  # type: ignore[misc]
    """APScheduler goes by the wall clock. When that is set back, every job would wait for it to catch up."""

    def get_next_run_time(self) -> Any:
        for job in self.get_all_jobs():
            if job.next_run_time > _in(2 * job.trigger.interval.total_seconds()):
                job.next_run_time = _in(0)
                self.update_job(job)
        return super().get_next_run_time()
