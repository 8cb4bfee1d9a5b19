"""Saves what the first release's ledger holds after importing logs that are now read differently.

Run once, with that release first on PYTHONPATH: `python tests/upgrade/freeze_log_ledger.py`.
"""

import json
import tempfile
from pathlib import Path

from throttlewatch.analytics.store import Store

from tests.support.logs import access, caddy, error, import_log, write
from throttlewatch.ingest.logs import files, importer

SYSLOG, CRI = "Mar  2 10:00:00 web1 nginx: ", "2026-03-02T10:00:00.123456789Z stdout F "
LINES = [access(second, 429, f"192.0.2.{second}") for second in range(40)]
LOGS = {
    "syslog": [SYSLOG + line for line in LINES],
    "cri": [CRI + line for line in LINES],
    "mixed": [line for second in range(12) for line in (access(second), error(second), access(second, 503))],
    "repeated": [SYSLOG + line for line in (LINES[0], f"message repeated 149 times: [ {LINES[0]}]", LINES[1])],
    "skipped": [
        line
        for second in range(40)
        for line in (SYSLOG + caddy(user_id=str(second)), "Mar  2 10:00:00 web1 last message repeated 2 times")
    ],
    "forwarded": [line.replace(" - ", " 203.0.113.1, 203.0.113.2 " if "7" in line else " - ", 1) for line in LINES],
    "traefik": [f'{line} {number} "api@file" "-" 0ms' for number, line in enumerate(LINES)],
}

if __name__ == "__main__":
    importer.PIECE_RECORDS, importer.CONTEXT_RECORDS, files.BLOCK_BYTES = 25, 12, 700
    frozen = {}
    for name, lines in LOGS.items():
        with tempfile.TemporaryDirectory() as directory, Store(Path(directory, "data")) as store:
            import_log(store, write(Path(directory, "log"), lines))
            frozen[name] = {"lines": lines}
            for table in ("log_pieces", "log_refusals"):
                rows = store.query(f"SELECT formatRowNoNewline('JSONEachRow', *) FROM {table}")
                frozen[name][table] = [json.loads(row) for (row,) in rows]
    Path(__file__).with_name("frozen").joinpath("0.1.0/log_ledger.json").write_text(json.dumps(frozen))
