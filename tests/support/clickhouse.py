"""The embedded engine behind ClickHouse's HTTP interface, in a process of its own, standing in for a server."""

import signal
import sys
from pathlib import Path

from tests.support.services import ROOT, Process, free_port

PASSWORD = "for-tests"


class StandIn(Process):
    """`kill` and `start` keep its data. `config` is a ClickHouse configuration file."""

    def __init__(self, directory, config=None):
        directory = Path(directory)
        directory.mkdir(parents=True, exist_ok=True)
        port = free_port()
        self.url = f"http://default:{PASSWORD}@127.0.0.1:{port}"
        command = [sys.executable, "-m", __name__, directory / "engine", port]
        if config:
            command.append(config)
        super().__init__(command, directory / "clickhouse.log", port=port, cwd=ROOT)


if __name__ == "__main__":
    from throttlewatch.analytics.engine.http_interface import HttpInterface

    HttpInterface(Path(sys.argv[1]), int(sys.argv[2]), PASSWORD, *sys.argv[3:])
    signal.pause()
