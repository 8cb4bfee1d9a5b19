"""Probes, and the reports that processes make on themselves. Neither is in a table that users count or query.

A probe is a final heartbeat, so it is a valid event to everything that it passes on the way here.
"""

from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.identities import string_literal
from throttlewatch.events import Heartbeat, encode_lines

PROBE_PREFIX = "throttlewatch-probe:"
TRANSIENT_TABLES = ["probes", "process_reports"]
"""They describe running processes, so no backup has them."""


def probe_line(route: str) -> bytes:
    """`route` is `http`, or `kafka/` and a partition's number."""
    now = datetime.now(UTC)
    seq = int(now.timestamp() * 1e6)
    return encode_lines([Heartbeat(1, PROBE_PREFIX + route, seq, now, "throttlewatch", now, final=True)])


def split_probes(heartbeats: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The real heartbeats, and the probes as rows of their own table."""
    is_probe = pc.starts_with(heartbeats["source"], PROBE_PREFIX)
    routes = pc.utf8_slice_codeunits(heartbeats["source"].filter(is_probe), len(PROBE_PREFIX))
    return heartbeats.filter(pc.invert(is_probe)), pa.table({"route": pc.unique(routes)})


def write_process_report(store: EventStore, process: str, report: str) -> None:
    """It goes round the writer, so that it can say what is wrong with the writer."""
    values = f"{string_literal(process)}, {string_literal(report)}"
    store.command(f"INSERT INTO process_reports (process, report) SELECT {values}")
