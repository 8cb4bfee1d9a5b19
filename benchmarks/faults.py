"""The fault test: `python -m benchmarks.faults` sends 5 million events through 50 faults, and audits the store.

Two emitters share a small spool and send to a real Kafka broker. Two `throttlewatch serve --only ingest` processes
write to ClickHouse in a process of its own. The seed fixes the events and the order of faults, but not their timing.
"""

import argparse
import itertools
import multiprocessing
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from kafka import KafkaConsumer, KafkaProducer, TopicPartition

from benchmarks.event_stream import SNAPSHOT_EVERY, START, stream
from tests.support.clickhouse import StandIn
from tests.support.kafka import Broker
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from throttlewatch.analytics.engine.store import EventStore, StoreError
from throttlewatch.analytics.writing.pipeline_health import read_health
from throttlewatch.events import Heartbeat
from throttlewatch.events.delivery import open_sink

TOPIC, PARTITIONS, SESSION_SECONDS = "faults", 4, 6
SOURCES = ("emitter-a", "emitter-c")  # These fall to partitions of different workers.
TOKENS = {f"THROTTLEWATCH_{role}_TOKEN": f"{role}-token-of-the-fault-test" for role in ("INGEST", "VIEWER", "ADMIN")}
WEIGHTS = {
    "kill_worker": 13,
    "resend": 9,
    "refuse_inserts": 8,
    "pause_worker": 7,
    "kill_clickhouse": 5,
    "kill_broker": 5,
    "fill_spool_disk": 3,
}
FLOOD_SHARES = 4  # A full disk comes with this many faults' worth of events, so that some must be dropped.
ROLLUPS = {
    "rejections by hour": "SELECT toStartOfHour(ts), policy, endpoint, count() FROM rejections GROUP BY ALL",
    "rejections by caller": "SELECT client, ip, count() FROM rejections GROUP BY ALL",
    "snapshots by hour": "SELECT toStartOfHour(ts), policy, sum(requests), sum(rejected) FROM snapshots GROUP BY ALL",
    "rejections by source": "SELECT source, min(seq), max(seq) FROM rejections GROUP BY ALL",
}


@dataclass
class Audit:
    faults: Counter[str]
    sent: int
    stored: int
    dropped: int
    resent_and_skipped: int
    repaired: int
    problems: list[str]


def emit(source, seed, url, spool, spool_bytes, total, pace, allowed):
    """An application's process. It sends `pace` events every fifth of a second, up to what is `allowed` so far."""
    sink, events, sent = open_sink(url, spool_directory=spool, spool_bytes=spool_bytes), stream(source, seed), 0
    while sent < total:
        count = min(max(pace, (allowed.value - sent) // 10), allowed.value - sent)
        sink.send(list(itertools.islice(events, count)))
        sent += count
        time.sleep(0.2)
    while not sink.wait_delivered(5):
        time.sleep(0.2)
    now, (rejections, snapshots) = datetime.now(UTC), sink.dropped()
    last = Heartbeat(1, source, total, now, "shop", now, 10, True)
    last.dropped_rejections, last.dropped_snapshots = rejections, snapshots
    sink.send([last])
    while not sink.wait_delivered(5):
        time.sleep(0.2)
    sink.close()


class Pipeline:
    """Each name in `WEIGHTS` is a method that does the harm, and then undoes it."""

    def __init__(self, stack: ExitStack, directory: Path, seed: int, per_source: int, share: int) -> None:
        self.random = random.Random(seed)
        self.broker = stack.enter_context(Broker(directory / "kafka"))
        self.clickhouse = stack.enter_context(StandIn(directory / "clickhouse"))
        self.store = stack.enter_context(EventStore(directory / "audit", self.clickhouse.url))
        url = f"kafka://{self.broker.address}/{TOPIC}"
        settings = {
            "THROTTLEWATCH_KAFKA": url,
            "THROTTLEWATCH_KAFKA_PARTITIONS": str(PARTITIONS),
            "THROTTLEWATCH_KAFKA_SESSION_SECONDS": str(SESSION_SECONDS),
            "THROTTLEWATCH_CLICKHOUSE": self.clickhouse.url,
        }
        self.workers = []
        for name in ("worker-a", "worker-b"):
            command = [*THROTTLEWATCH, "serve", "--only", "ingest", "--port", free_port(), "--data", directory / name]
            worker = Process(command, directory / f"{name}.log", env=settings | TOKENS, cwd=directory)
            self.workers.append(stack.enter_context(worker))
        wait_for(lambda: all("reading partitions" in worker.output() for worker in self.workers), "the workers", 120)
        processes = multiprocessing.get_context("spawn")
        self.allowed = processes.RawValue("q", 0)
        sizes = (share * 50, per_source, share // 20 + 1)
        self.emitters = [
            processes.Process(target=emit, args=(source, seed + n, url, directory / "spool", *sizes, self.allowed))
            for n, source in enumerate(SOURCES)
        ]
        for emitter in self.emitters:
            emitter.start()
            stack.callback(emitter.kill)

    def stored(self) -> int:
        with suppress(StoreError):
            return self.store.value("SELECT count() FROM rejections")
        return 0

    def await_progress(self, seconds: float) -> None:
        """So that the next fault finds work under way."""
        before, deadline = self.stored(), time.monotonic() + seconds
        while self.stored() == before and time.monotonic() < deadline:
            time.sleep(0.1)
        time.sleep(self.random.random() * 0.5)

    def kill_worker(self) -> None:
        worker = self.random.choice(self.workers)
        worker.kill()
        worker.start()

    def pause_worker(self) -> None:
        worker = self.random.choice(self.workers)
        worker.popen.send_signal(signal.SIGSTOP)
        time.sleep(SESSION_SECONDS + 1.5 + self.random.random())
        worker.popen.send_signal(signal.SIGCONT)

    def kill_broker(self) -> None:
        self.broker.kill()
        self.broker.start()

    def kill_clickhouse(self) -> None:
        self.clickhouse.kill()
        self.clickhouse.start()

    def refuse_inserts(self) -> None:
        table = self.random.choice(["rejections", "snapshots"])
        self.store.command(f"ALTER TABLE {table} MODIFY SETTING max_parts_in_total = 0")
        time.sleep(2)
        self.store.command(f"ALTER TABLE {table} RESET SETTING max_parts_in_total")

    def fill_spool_disk(self) -> None:
        """The kernel refuses to let the emitters' files grow, while the broker is down."""
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        for emitter in self.emitters:
            resource.prlimit(emitter.pid, resource.RLIMIT_FSIZE, (1000, limits[1]))
        self.kill_broker()
        for emitter in self.emitters:
            resource.prlimit(emitter.pid, resource.RLIMIT_FSIZE, limits)

    def resend(self) -> None:
        """Sends each partition's last records again, shuffled and cut up differently."""
        with (
            closing(KafkaConsumer(bootstrap_servers=self.broker.address, auto_offset_reset="earliest")) as consumer,
            closing(KafkaProducer(bootstrap_servers=self.broker.address, enable_idempotence=False)) as producer,
        ):
            for partition, end in consumer.end_offsets([TopicPartition(TOPIC, n) for n in range(PARTITIONS)]).items():
                if end:
                    consumer.assign([partition])
                    consumer.seek(partition, max(0, end - 10))
                    records = consumer.poll(5000, 10).get(partition, [])
                    lines = [line for record in records for line in record.value.splitlines(keepends=True)]
                    self.random.shuffle(lines)
                    while lines:
                        count = self.random.randint(1, 2000)
                        producer.send(TOPIC, b"".join(lines[:count]), records[0].key)
                        del lines[:count]


def run(directory: Path, events: int, faults: int, seed: int) -> Audit:
    """Every kind of fault happens at least once, if there are enough."""
    spread = sorted((n / weight, name) for name, weight in WEIGHTS.items() for n in range(weight))
    plan = [name for _, name in itertools.islice(itertools.cycle(spread), faults)]
    random.Random(seed).shuffle(plan)
    per_source = events // len(SOURCES)
    share = per_source // (faults + (FLOOD_SHARES - 1) * plan.count("fill_spool_disk") + 1)
    with ExitStack() as stack:
        pipeline = Pipeline(stack, directory, seed, per_source, share)
        for number, fault in enumerate(plan, 1):
            pipeline.allowed.value += share
            pipeline.await_progress(60 if number == 1 else 8)
            if fault == "fill_spool_disk":
                pipeline.allowed.value += share * (FLOOD_SHARES - 1)
            print(f"fault {number} of {faults}: {fault}, at {pipeline.stored():,} rejections", file=sys.stderr)
            getattr(pipeline, fault)()
        pipeline.allowed.value = per_source
        finished = "SELECT count() FROM heartbeats WHERE final"
        wait_for(lambda: time.sleep(0.5) or pipeline.store.value(finished) >= len(SOURCES), "the last events", 180)
        statuses = [worker.stop() for worker in pipeline.workers]
        audit = _audit(pipeline.store, per_source, Counter(plan))
        if any(statuses):
            audit.problems.append(f"on SIGTERM the workers exited with {statuses}")
        return audit


def _audit(store: EventStore, per_source: int, faults: Counter[str]) -> Audit:
    problems, stored, dropped = [], 0, 0
    snapshots = per_source // SNAPSHOT_EVERY
    for table, sent in (("rejections", per_source - snapshots), ("snapshots", snapshots)):
        rows, distinct = store.query(f"SELECT count(), uniqExact(source, seq) FROM {table}")[0]
        lost = store.value(f"SELECT sum(dropped_{table}) FROM heartbeats WHERE final")
        if rows != distinct:
            problems.append(f"{rows - distinct:,} {table} are stored twice")
        if distinct + lost != sent * len(SOURCES):
            problems.append(f"of {sent * len(SOURCES):,} {table}, {distinct:,} are stored and {lost:,} dropped")
        stored, dropped = stored + rows, dropped + lost
    for name, query in ROLLUPS.items():
        rolled_up = store.query(query, settings={"force_optimize_projection": 1})
        if sorted(rolled_up) != sorted(store.query(query, settings={"optimize_use_projections": 0})):
            problems.append(f"the rollup of {name} differs from its table")
    if dead_letters := store.value("SELECT count() FROM dead_letters"):
        problems.append(f"{dead_letters:,} lines were set aside")
    health = read_health(store, START)
    repaired = sum(note.count for note in health.repairs)
    return Audit(faults, per_source * len(SOURCES), stored, dropped, health.duplicates, repaired, problems)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--events", type=int, default=5_000_000)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new directory in which to leave the logs and the data")
    options, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        audit = run(options.keep or Path(scratch), options.events, options.faults, options.seed)
    print(", ".join(f"{name}: {count}" for name, count in audit.faults.most_common()))
    print("| Sent | Stored | Counted as dropped | Came again and skipped | Repaired | Seconds |\n" + "|--:" * 6 + "|")
    figures = (audit.sent, audit.stored, audit.dropped, audit.resent_and_skipped, audit.repaired)
    print("".join(f"| {figure:,} " for figure in (*figures, round(time.monotonic() - started))) + "|")
    if audit.problems:
        sys.exit("\n".join(audit.problems))
    print("Every event is stored once or counted as dropped, and every rollup equals its table.")


if __name__ == "__main__":
    main()
