"""Background jobs, on the real scheduler."""

import threading
from datetime import datetime, timedelta

from tests.support.services import wait_for
from throttlewatch import ThrottlewatchError, jobs
from throttlewatch.jobs import Jobs

HOUR = 3600


def test_a_job_that_is_woken_during_a_run_runs_again_and_never_beside_itself():
    runs, began, go_on = [], threading.Event(), threading.Event()

    def work():
        runs.append("begins")
        began.set()
        go_on.wait()
        runs.append("ends")

    job = (group := Jobs()).add("work", work, HOUR)
    group.start()
    began.wait()
    job.wake()
    go_on.set()
    wait_for(lambda: len(runs) >= 4)
    group.stop()
    assert runs == ["begins", "ends"] * (len(runs) // 2)


def test_a_failure_is_logged_once_and_retried_sooner(caplog):
    errors = []

    def work():
        errors.append(job.error)
        if len(errors) < 3:
            raise ThrottlewatchError("no")

    job = (group := Jobs()).add("work", work, HOUR, retry_seconds=0.05)
    group.start()
    wait_for(lambda: len(errors) == 3)
    group.stop()
    assert (errors, job.error) == (["", "no", "no"], "")
    assert [record.message for record in caplog.records] == ["work failed, and will be retried: no"]


def test_a_job_that_hangs_holds_up_neither_another_nor_the_stop():
    released, runs, group = threading.Event(), [], Jobs()
    stuck = group.add("stuck", released.wait, 0.01)
    group.add("other", lambda: runs.append(stuck.running_seconds), 0.01)
    group.start()
    wait_for(lambda: sum(map(bool, runs)) > 2)
    group.stop(0)
    assert {thread.daemon for thread in threading.enumerate() if thread.name == "stuck"} == {True}
    released.set()


def test_jobs_go_on_when_the_wall_clock_is_set_back(monkeypatch):
    class SetBack(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) - timedelta(hours=bool(runs))

    runs, group = [], Jobs()
    monkeypatch.setattr("apscheduler.schedulers.base.datetime", SetBack)
    monkeypatch.setattr(jobs, "datetime", SetBack)
    group.add("work", lambda: runs.append(1), 0.01)
    group.start()
    wait_for(lambda: len(runs) > 3)
    group.stop()
