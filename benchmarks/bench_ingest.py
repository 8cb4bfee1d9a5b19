"""Ingest beside its peers, on the same bytes, into the same tables with the same rollups and fsync.

Each contender has a new process and a new embedded store, and is timed from its first byte until the last event can
be queried. The Kafka consumers read one topic of a real broker, 1,000 events to a zstd record. Joining the group is
left out, and the merges that follow the last insert are included. The peers check nothing and remove no duplicates.
They insert 50,000 events at a time, but for ClickHouse's Kafka engine, whose blocks may be as large as ours.

At a million events each figure is the better of two runs. The consumer that reads a record for each event is measured
once, on a million, for both sizes. Memory is the peak resident size of a worker that writes to ClickHouse by URL.
"""

import http.client
import inspect
import itertools
import json
import multiprocessing
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import datetime, timedelta
from pathlib import Path

from kafka import KafkaConsumer, KafkaProducer

from benchmarks import release
from benchmarks.event_stream import START, stream
from benchmarks.table import Row
from tests.support.clickhouse import StandIn
from tests.support.kafka import Broker
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Rejection, encode_lines
from throttlewatch.events.delivery.kafka_url import KafkaUrl

TOKEN = "the-benchmark-ingest-token"
TOKENS = {f"THROTTLEWATCH_{role}_TOKEN": f"{role}-{TOKEN}" for role in ("VIEWER", "ADMIN")}
TOKENS["THROTTLEWATCH_INGEST_TOKEN"] = TOKEN
RECORD_EVENTS, POST_EVENTS, PEER_BATCH = 1000, 10_000, 50_000
COLUMNS = "source seq ts service policy enforced endpoint client status key retry_after method path ip".split()  # noqa: SIM905


def _records(count: int) -> list[bytes]:
    """Rejections of eight sources, taking turns."""
    sources = [(e for e in stream(f"7f3a9c41d2e8b6f05a-{n}-000", n) if type(e) is Rejection) for n in range(8)]
    turns = itertools.islice(itertools.cycle(sources), count // RECORD_EVENTS)
    return [encode_lines(itertools.islice(source, RECORD_EVENTS)) for source in turns]


def _repeated(records: list[bytes], times: int) -> Iterator[bytes]:
    """The same traffic on later days, from new sources."""
    for day in range(times):
        first, date = (f'"{START + timedelta(days=days):%Y-%m-%d}T'.encode() for days in (0, day))
        for record in records:
            yield record.replace(b'-000"', b'-%03d"' % day).replace(first, date)


def _chunks(path: Path, events: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        size = len(b"".join(itertools.islice(file, events)))
        file.seek(0)
        while chunk := file.read(size) + file.readline():
            yield chunk


def _produce(url: str, records: Iterator[bytes]) -> None:
    from throttlewatch.ingest.partitions import create_topic

    topic = KafkaUrl.parse(url)
    create_topic(topic, 4)
    with closing(
        KafkaProducer(**topic.client_options, compression_type="zstd", batch_size=2**18, linger_ms=5)
    ) as kafka:
        for number, record in enumerate(records, 1):
            sent = kafka.send(topic.topic, record, record.split(b'"', 10)[9])
            if len(record) > 10_000 and number % 100 == 0:
                sent.get()


def _count(store: EventStore) -> int:
    return store.value("SELECT count() FROM rejections")


def _await_count(store: EventStore, events: int) -> None:
    wait_for(lambda: time.sleep(0.05) or _count(store) >= events, "the events", 600)


def _merged_at(store: EventStore) -> float:
    """When the last merge ended that began within a quarter of a second of another, or of now."""
    ended = time.perf_counter()
    while time.perf_counter() < ended + 0.25:
        time.sleep(0.05)
        if store.value("SELECT count() FROM system.merges"):
            ended = time.perf_counter()
    return ended


def raw_insert(store: EventStore, events: int, path: Path) -> float:
    started = time.perf_counter()
    for chunk in _chunks(path, PEER_BATCH):
        store.insert("rejections", chunk, {"date_time_input_format": "best_effort"})
    return time.perf_counter() - started


def import_file(store: EventStore, events: int, path: Path) -> float:
    from throttlewatch.ingest.event_files import import_events

    started = time.perf_counter()
    with path.open("rb") as file:
        import_events(store, file, path.name)
    return time.perf_counter() - started


def worker(store: EventStore, events: int, url: str) -> float:
    from throttlewatch.ingest.settings import IngestSettings
    from throttlewatch.ingest.worker import KafkaWorker

    ours = KafkaWorker(store, IngestSettings(kafka=url, kafka_group=f"ours-{time.time()}"))
    thread = threading.Thread(target=ours.run)
    thread.start()
    while not store.counters.kafka_lag:  # First measured on joining, before any record is read.
        time.sleep(0.001)
    started = time.perf_counter()
    while store.counters.read("stored").get(("rejections",), 0) < events:
        time.sleep(0.01)
    seconds = _merged_at(store) - started
    ours.stop.set()
    thread.join()
    return seconds


def plain_consumer(store: EventStore, events: int, url: str) -> float:
    topic, rows, read, started = KafkaUrl.parse(url), [], 0, None
    options = {"group_id": f"plain-{time.time()}", "auto_offset_reset": "earliest", "enable_auto_commit": False}
    with closing(KafkaConsumer(topic.topic, **topic.client_options, **options)) as consumer, store.client() as client:
        for record in consumer:
            started = started or time.perf_counter()
            for line in record.value.splitlines():
                event = json.loads(line)
                event["ts"] = datetime.fromisoformat(event["ts"])
                rows.append([event[name] for name in COLUMNS])
            if len(rows) >= min(PEER_BATCH, events - read):
                client.insert("rejections", rows, COLUMNS)
                consumer.commit()
                rows, read = [], read + len(rows)
                if read >= events:
                    break
        return _merged_at(store) - started


def kafka_engine(store: EventStore, events: int, url: str) -> float:
    """Timed from its first message, with its flush interval cut to ours so that it does not idle at the end."""
    topic = KafkaUrl.parse(url)
    types = {name: kind for name, kind, *_ in store.query("DESCRIBE rejections")}
    store.command(
        f"CREATE TABLE queue ({', '.join(f'{name} {types[name]}' for name in COLUMNS)}) "
        f"ENGINE = Kafka('{topic.brokers[0]}', '{topic.topic}', 'engine-{time.time()}', 'JSONEachRow') "
        "SETTINGS date_time_input_format = 'best_effort', kafka_flush_interval_ms = 400, "
        f"kafka_max_block_size = {EventWriter(store).backlog_lines}, "
        f"kafka_poll_max_batch_size = {PEER_BATCH // RECORD_EVENTS}"
    )
    store.command("CREATE MATERIALIZED VIEW pump TO rejections AS SELECT * FROM queue")
    while not store.value("SELECT sum(num_messages_read) FROM system.kafka_consumers"):
        time.sleep(0.01)
    started = time.perf_counter()
    _await_count(store, events)
    seconds = _merged_at(store) - started
    store.command("DROP TABLE pump")
    store.command("DROP TABLE queue SYNC")
    return seconds


def _in_child(contender, data: Path, url: str | None, events: int, argument) -> tuple[float, float, float]:
    with EventStore(data, url) as store:
        EventWriter(store).write_events(itertools.islice(stream("warm-up", 0), 99, 100), "live")
        seconds = contender(store, events, argument)
        assert _count(store) == events, f"{contender.__name__} stored {_count(store):,} of {events:,}"
        size = store.value("SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND table = 'rejections'")
    peak_kilobytes = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return seconds / events * 1e6, size / events, peak_kilobytes / 1024


def _measure(contender, directory: Path, events: int, argument, url: str | None = None) -> tuple[float, float, float]:
    """Microseconds and bytes on disk for each event, and peak megabytes."""
    print(f"ingest: {contender.__name__}, {events:,} events", file=sys.stderr)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        result = child.submit(_in_child, contender, directory / "data", url, events, argument).result()
    shutil.rmtree(directory / "data")
    return result


def _released_worker(directory: Path, events: int, url: str) -> float:
    """Microseconds for each event, with `worker` run on the last release's code."""
    print(f"ingest: the worker of {release.NAME}, {events:,} events", file=sys.stderr)
    script = "import sys, benchmarks.bench_ingest as theirs\nglobals().update(vars(theirs))\n"
    script += inspect.getsource(_merged_at) + inspect.getsource(worker)
    script += "print(_in_child(worker, Path(sys.argv[1]), None, int(sys.argv[2]), sys.argv[3])[0])"
    cost = float(release.python(release.checkout(), script, directory / "data", events, url))
    shutil.rmtree(directory / "data")
    return cost


@contextmanager
def _serving(directory: Path, settings: dict[str, str]) -> Iterator[tuple[int, EventStore]]:
    port, data = free_port(), directory / "served"
    command = [*THROTTLEWATCH, "serve", "--only", "ingest", "--port", port, "--data", data]
    with Process(command, directory / "serve.log", port=port, env=TOKENS | settings, cwd=directory):
        wait_for((data / "engine.url").exists, "the server to open its store")
        with EventStore(data) as store:
            _post(port, encode_lines(itertools.islice(stream("warm-up", 0), 99, 100)))
            yield port, store
    shutil.rmtree(data)


def _post(port: int, body: bytes) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/api/events", body, {"Authorization": f"Bearer {TOKEN}"})
        assert connection.getresponse().status == 200


def _intake(directory: Path, events: int, path: Path) -> float:
    """Eight clients post uncompressed bodies."""
    print(f"ingest: HTTP intake, {events:,} events", file=sys.stderr)
    bodies, turn = _chunks(path, POST_EVENTS), threading.Lock()

    def client(port: int) -> None:
        while True:
            with turn:
                body = next(bodies, None)
            if body is None:
                return
            _post(port, body)

    with _serving(directory, {}) as (port, store), ThreadPoolExecutor(8) as clients:
        started = time.perf_counter()
        list(clients.map(client, [port] * 8))
        seconds = time.perf_counter() - started
        assert _count(store) == events
    return seconds / events * 1e6


def _latencies(directory: Path, kafka: str, refusals: int) -> Iterator[Row]:
    from unittest.mock import patch

    from throttlewatch.limiter import Limiter

    environment = patch.dict("os.environ", TOKENS, THROTTLEWATCH_SPOOL_DIR=str(directory / "spool"))
    with environment, _serving(directory, {"THROTTLEWATCH_KAFKA": kafka}) as (port, store):
        wait_for(lambda: "reading partitions" in (directory / "serve.log").read_text(), "the worker")
        for name, url in (("HTTP", f"http://127.0.0.1:{port}"), ("Kafka", kafka)):
            limiter = Limiter({"service": "shop", "events": url, "policies": {"once": {"limit": "1/day"}}})
            limiter.hit("once", "key")
            waits = []
            for _ in range(refusals):
                before, started = _count(store), time.perf_counter()
                assert not limiter.hit("once", "key").allowed
                _await_count(store, before + 1)
                waits.append(time.perf_counter() - started)
            limiter.close()
            yield Row(f"Refusal to visible in SQL, by {name} (worst of {refusals})", max(waits), 3, "s", "bound", 1)


def run(quick: bool) -> Iterator[Row]:
    base, multiples = (500_000, [1]) if quick else (1_000_000, [1, 10])
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch, "kafka"), heap="1g") as broker:
        directory, records, memory = Path(scratch), _records(base), []
        singles_url, singles = f"kafka://{broker.address}/singles", records[:50] if quick else records
        _produce(singles_url, (line for record in singles for line in record.splitlines()))
        one_by_one = _measure(plain_consumer, directory, len(singles) * RECORD_EVENTS, singles_url)[0]
        for multiple in multiples:
            events, url, path = base * multiple, f"kafka://{broker.address}/x{multiple}", directory / "events.jsonl"
            with path.open("wb") as file:
                file.writelines(_repeated(records, multiple))
            _produce(url, _repeated(records, multiple))
            yield from _one_size(directory, events, url, path, one_by_one)
            if not quick:
                with StandIn(directory / f"server-{multiple}") as server:
                    memory.append(_measure(worker, directory, events, url, server.url)[2])
        if memory:
            yield Row(f"Worker memory, {events / 1e6:g}M events", memory[1], memory[0], "MB", "at 1M events", 0.9)
        yield from _latencies(directory, f"kafka://{broker.address}/latency", 3 if quick else 10)


def _one_size(directory: Path, events: int, url: str, path: Path, one_by_one: float) -> Iterator[Row]:
    runs, size = range(2 if events == 1_000_000 else 1), f"{events / 1e6:g}M events"

    def best(contender, argument) -> tuple[float, float, float]:
        return min(_measure(contender, directory, events, argument) for _ in runs)

    cost, disk, _ = best(worker, url)
    for peer, theirs, target in (
        ("plain consumer", best(plain_consumer, url)[0], 3),
        ("plain, a record an event", one_by_one, 10),
        ("Kafka table engine", best(kafka_engine, url)[0], 1.5),
        (release.NAME, min(_released_worker(directory, events, url) for _ in runs), 1.5),
    ):
        yield Row(f"Kafka to queryable, {size}", cost, theirs, "µs/event", peer, target)
    bare = best(raw_insert, path)[0]
    intake = min(_intake(directory, events, path) for _ in runs)
    for name, cost in ("HTTP intake", intake), ("`import`", best(import_file, path)[0]):
        yield Row(f"{name}, {size}", cost, bare, "µs/event", "bare `raw_insert`", 0.7)
    yield Row(f"Disk with rollups, {size}", disk, 40, "B/event", "bound", 1)
