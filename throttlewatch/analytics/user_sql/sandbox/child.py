"""The sandbox's own process. It runs one request at a time, and exits as soon as its parent has gone."""

import json
import os
import shutil
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

import chdb


class _Engine:
    def __init__(self, parent: Connection) -> None:
        self.parent = parent
        self.directory: str | None = None
        self._keep_open: Any = None

    def answer(self, request: dict[str, Any]) -> None:
        """Sends an error, which is empty on success, and then a result."""
        try:
            error, result = "", getattr(self, request.pop("do"))(**request) or b""
        except Exception as failure:
            error, result = str(failure) or repr(failure), b""
        self.parent.send_bytes(error.encode(errors="replace"))
        self.parent.send_bytes(result)

    def open(self, directory: str, statements: list[str]) -> None:
        self.directory = directory
        self._keep_open = chdb.connect(directory)  # type: ignore[no-untyped-call]
        for statement in statements:
            self._keep_open.query(statement)

    def query(self, preamble: list[str], sql: str, format_name: str, parameters: dict[str, str], most: int) -> bytes:
        with chdb.connect(self.directory) as connection:  # type: ignore[no-untyped-call]
            for statement in preamble:
                connection.query(statement)
            result = connection.query(sql, format_name, params=parameters)
            if result.size() > most:
                raise ValueError("Code: 396. DB::Exception: the result is too large")
            return bytes(result.bytes())

    def close(self) -> None:
        self._keep_open.close()
        self.directory = None


def main(parent: Connection) -> None:
    engine = _Engine(parent)
    try:
        while True:
            threading.Thread(target=engine.answer, args=[json.loads(parent.recv_bytes())], daemon=True).start()
    finally:
        if engine.directory:
            shutil.rmtree(engine.directory, ignore_errors=True)
        os._exit(0)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
