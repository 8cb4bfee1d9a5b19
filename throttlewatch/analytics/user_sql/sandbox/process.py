"""One sandbox, seen from its parent, which kills it at a query's limits."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import psutil
from clickhouse_connect.driver.binding import quote_identifier

from throttlewatch.analytics.engine.errors import from_engine
from throttlewatch.analytics.engine.statements import settings_list
from throttlewatch.analytics.engine.store import StoreError, StoreUnavailable
from throttlewatch.analytics.user_sql.jobs import MEMORY_LIMIT, POLL_SECONDS, TIMEOUT, Job, while_wanted
from throttlewatch.analytics.user_sql.sandbox.snapshots import Contents, snapshot

_OPEN_SECONDS = 120
_CLOSE_SECONDS = 10
_ENGINE_BYTES = 400 * 2**20  # What the process takes before any query, most of it the library's shared pages.


class Sandbox:
    """Not thread-safe. `contents` is what it has open."""

    def __init__(self) -> None:
        self.contents: Contents | None = None
        self._snapshot = ExitStack()
        self._pipe, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("child.py"), str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env={**os.environ, "TZ": "UTC"},
                process_group=0,  # Ctrl+C is for the parent.
            )
        self._usage = psutil.Process(self._process.pid)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    @property
    def reusable(self) -> bool:
        """One that has grown is better replaced than kept idle."""
        return self.alive and self._usage.memory_info().rss < 1.5 * _ENGINE_BYTES

    def open(self, contents: Contents) -> None:
        self.close()
        try:
            directory = self._snapshot.enter_context(snapshot(contents))
            request = {"do": "open", "directory": str(directory), "statements": contents.statements()}
            self._ask(request, while_wanted(contents.store, _OPEN_SECONDS))
        except BaseException as error:
            self.kill()
            if isinstance(error, StoreError) and not isinstance(error, StoreUnavailable):
                cause = "it took too long" if error.code == TIMEOUT else error
                raise StoreUnavailable(f"cannot prepare the tables for a query: {cause}") from None
            raise
        self.contents = contents

    def run(self, job: Job) -> bytes:
        assert self.contents
        store = self.contents.store
        request = {
            "do": "query",
            "preamble": [f"USE {quote_identifier(store.database)}", f"SET {settings_list(job.settings)}"],
            "sql": job.sql,
            "format_name": job.format_name,
            "parameters": job.parameters,
            "most": job.result_bytes,
        }
        return self._ask(request, while_wanted(store, job.seconds), job.memory_bytes + _ENGINE_BYTES)

    def close(self) -> None:
        """Lets go of the snapshot, and stays ready for another."""
        if self.contents:
            try:
                self._ask({"do": "close"}, iter([None] * int(_CLOSE_SECONDS / POLL_SECONDS)))
            except StoreError:
                self.kill()
            self.contents = None
            self._snapshot.close()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()
        self.contents = None
        self._snapshot.close()

    def _ask(self, request: dict[str, Any], patience: Iterator[None], most_bytes: float = math.inf) -> bytes:
        try:
            self._pipe.send_bytes(json.dumps(request).encode())
            for _ in patience:
                if self._pipe.poll(POLL_SECONDS):
                    break
                if self._usage.memory_info().rss > most_bytes:
                    raise StoreError("the query ran past its memory limit", MEMORY_LIMIT)
            else:
                raise EOFError
            error, result = self._pipe.recv_bytes(), self._pipe.recv_bytes()
        except (EOFError, OSError, psutil.Error):
            self.kill()
            raise StoreError(f"the query's process ended, with status {self._process.returncode}") from None
        except BaseException:
            self.kill()
            raise
        if error:
            raise from_engine(error.decode())
        return result
