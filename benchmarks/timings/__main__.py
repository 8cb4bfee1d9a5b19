"""Fills a store of each size, and prints the table."""

import json
import sys
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from benchmarks.bench_logs import write_log
from benchmarks.corpus import fill
from benchmarks.event_stream import stream
from benchmarks.surroundings import DEMAND, add_changes_and_usage
from benchmarks.timings import Timing, commands
from benchmarks.timings.served import served
from tests.support.pipeline import webhook
from tests.support.services import ROOT
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.events import encode_lines

# Rejections, days, clients, those of them with a quota, lines in a file, and blocks.
SIZES = {"small": (30_000, 2, 400, 400, 4_000, 10), "large": (15_000_000, 45, 350_000, 100_000, 1_500_000, 10_000)}
WEEKLY = {"builtin": "weekly", "at": "0 9 * * mon", "to": ["soc"]}
# One login attempt for every ten rejections. Nine in ten succeed, and each account keeps to its address.
ATTEMPTS = """
INSERT INTO attempts (source, seq, ts, service, policy, enforced, endpoint, client, ip, target, refunded)
WITH cityHash64(number) % {clients:UInt64} AS account
SELECT 'logins', number, now() - toUInt32({seconds:UInt64} * (1 - number / {rows:UInt64})), 'shop', 'account', true,
    '/login', ip, IPv4NumToString(toUInt32(toUInt32(toIPv4('198.18.0.0')) + account % 131072)) AS ip,
    concat('account-', toString(account)), cityHash64(number, 1) % 10 > 0
FROM numbers({rows:UInt64})
"""


def measure(rejections: int, days: int, clients: int, customers: int, lines: int, blocks: int) -> Iterator[Timing]:
    with tempfile.TemporaryDirectory() as scratch, webhook() as (hook, _):
        directory = Path(scratch)
        with EventStore(directory / "throttlewatch-data") as store:
            fill(store, rejections, days, clients, datetime.now(UTC))
            store.command(ATTEMPTS, {"rows": rejections // 10, "seconds": days * 86_400, "clients": clients})
            store.command(
                DEMAND, {"minutes": min(days, 7) * 1440, "clients": clients, "listed": min(500, clients // 20)}
            )
            add_changes_and_usage(store, days, customers, datetime.now(UTC))
        write_log(directory / "access.log", lines, seed=2, per_second=lines // 40_000 + 1)
        (directory / "events.jsonl").write_bytes(encode_lines(islice(stream("file", 2), lines)))
        for name, source in (("limits", "web-app"), ("strict", "public-api"), ("timelines", "alerts/shipped-test")):
            (directory / f"{name}.yaml").write_bytes((ROOT / "examples" / f"{source}.yaml").read_bytes())
        (directory / "gate.yaml").write_text("{service: shop, policies: {all: {limit: 100/minute, key: ip}}}")
        settings = {"receivers": {"soc": {"webhook": hook}}, "reports": {"weekly": WEEKLY}}
        (directory / "throttlewatch.yaml").write_text(json.dumps(settings))
        ids = yield from served(directory, days, blocks)
        yield from commands.alone(directory, ids)


if __name__ == "__main__":
    sizes, table = sys.argv[1:] or list(SIZES), {}
    for size in sizes:
        for what, seconds, megabytes in measure(*SIZES[size]):
            print(f"{size}: {what}: {seconds:.3f} s, {megabytes:.0f} MB", file=sys.stderr)
            table.setdefault(what, []).extend([f"{seconds * 1000:,.0f}", f"{megabytes:,.0f}"])
    print(f"| What | {' | '.join(f'{size}, ms | MB' for size in sizes)} |\n|---{'|--:|--:' * len(sizes)}|")
    for what, cells in table.items():
        print(f"| {what} | {' | '.join(cells)} |")
