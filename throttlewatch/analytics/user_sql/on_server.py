"""Runs a user's query on a ClickHouse server, and stops waiting for it whether or not the server can stop it."""

import secrets
import threading
from collections import UserString
from concurrent.futures import Future, wait
from contextlib import suppress

from throttlewatch.analytics.engine.statements import settings_list
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.user_sql.jobs import POLL_SECONDS, Job, while_wanted

_KILL_AGAIN_SECONDS = 2


def run_on_server(store: EventStore, job: Job) -> bytes:
    mark = f"throttlewatch {secrets.token_hex(8)}"  # Not in a comment, which filling in a parameter drops.
    sql = f"{job.sql}\nFORMAT {job.format_name} SETTINGS {settings_list({**job.settings, 'log_comment': mark})}"
    parameters = {name: UserString(value) for name, value in job.parameters.items()}  # A str would be escaped again.
    answer: Future[bytes] = Future()

    def run() -> None:
        try:
            answer.set_result(store.call(lambda client: client.raw_query(sql, parameters or None)))
        except Exception as error:
            answer.set_exception(error)

    def kill() -> None:
        while not answer.done():
            with suppress(StoreError):  # The query may still be on its way there, or on another replica.
                store.command("KILL QUERY WHERE Settings['log_comment'] = {mark:String} ASYNC", {"mark": mark})
            wait([answer], _KILL_AGAIN_SECONDS)

    threading.Thread(target=run, name="user-query", daemon=True).start()
    try:
        for _ in while_wanted(store, job.seconds):
            if wait([answer], POLL_SECONDS).done:
                break
    except BaseException:
        threading.Thread(target=kill, name="kill-query", daemon=True).start()
        raise
    return answer.result()
