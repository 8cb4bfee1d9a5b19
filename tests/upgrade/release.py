"""What each release left behind, as its `freeze_*.py` saved it. Never change `frozen/` to make a test pass."""

import json
import re
import sqlite3
import tarfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from tests.support.commands import command
from tests.support.services import THROTTLEWATCH, Process, free_port

DATA = Path("throttlewatch-data")


class Release:
    def __init__(self, version, progress_table):
        self.frozen = Path(__file__).parent / "frozen" / version
        self.expected = json.loads((self.frozen / "expected.json").read_text("utf-8"))
        self._progress_table = progress_table

    def unpack(self):
        """Into the current directory: the data directory, a backup of it, its rows, a spool and two logs."""
        with tarfile.open(self.frozen / "stored.tar.xz") as archive:
            archive.extractall(filter="tar")
        # Otherwise the scheduler would first go through all the empty time since, which grows with every year.
        with closing(sqlite3.connect(DATA / "alerts.sqlite")) as db, db:
            [(row, body)] = db.execute(
                f"SELECT rowid, body FROM {self._progress_table} WHERE instr(body, 'evaluated_')"
            )
            progress = json.loads(body)
            for rule in progress["rules"].values():
                rule["evaluated_until"] = int(time.time() * 1000)
            db.execute(
                f"UPDATE {self._progress_table} SET body = ? WHERE rowid = ?", [json.dumps(progress).encode(), row]
            )

    def examples(self, page, *languages):
        """The examples that were on a page of the manual, or on `*`, all of them."""
        text = "".join(path.read_text("utf-8") for path in sorted(self.frozen.glob(f"manual/{page}.txt")))
        found = re.findall(rf"^```(?:{'|'.join(languages)})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        assert found
        return found


RELEASES = {"0.1.0": Release("0.1.0", "progress"), "0.2.0": Release("0.2.0", "checkpoints")}
FIRST, SECOND = RELEASES.values()
FROZEN = FIRST.frozen


def token(role):
    return (DATA / f"{role}.token").read_text().strip()


def read(*arguments):
    return json.loads(command(*arguments, "--format", "json").stdout)


@contextmanager
def serve():
    """`throttlewatch serve` in the current directory. Yields its URL."""
    port = free_port()
    with Process([*THROTTLEWATCH, "serve", "--port", port], Path("serve.log").absolute(), port=port) as server:
        yield f"http://127.0.0.1:{port}"
        assert server.stop() == 0
        assert "Traceback" not in server.output()
