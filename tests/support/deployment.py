"""A real `serve`, its senders, a receiver and a watchdog, for the fault matrix in tests/faults/.

Time passes only in steps, so probes and windows have their default lengths, and a busy machine changes nothing. Each
wait for a notification fails after the promised three minutes.
"""

import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from unittest import mock

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.support import shifted
from tests.support.alerting import Hook
from tests.support.clickhouse import StandIn
from tests.support.events import rejection
from tests.support.pipeline import TOKENS, api
from tests.support.services import ROOT, THROTTLEWATCH, Process, free_port, listening, require, unavailable, wait_for
from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.events import encode_lines
from throttlewatch.events.delivery import SpoolingSink
from throttlewatch.events.delivery.spool import Spool
from throttlewatch.events.delivery.transports import transport_for

PROMISED_SECONDS, STEP_SECONDS = 180, 30
EVERY_JOB = [""]
INGEST_TOKEN = TOKENS["THROTTLEWATCH_INGEST_TOKEN"]


def _rules():
    """Of those that read events, one is enough. No alert lingers for longer than a step."""
    rules = {
        rule.name: {"resolve_after": "30s"} if rule.kind == "health" else {"enabled": False} for rule in load_rules()
    }
    return rules | {"client-throttles": {}, "source-silent": {}}


class Program(Process):
    """One of `shifted`'s, or with `is_stepped` false `throttlewatch` itself."""

    def __init__(self, deployment, arguments, environment, is_stepped=True):
        self._deployment, self._step_port, self.is_paused = deployment, is_stepped and free_port(), False
        command = [*(shifted.COMMAND if is_stepped else THROTTLEWATCH), *arguments]
        log = deployment.directory / f"{arguments[0]}-{len(deployment.programs)}.log"
        super().__init__(command, log, env=TOKENS | environment, cwd=ROOT)
        deployment.programs.append(self)

    def start(self):
        options = {"port": self._step_port, "now": self._deployment.now, "constants": self._deployment.constants}
        self.env[shifted.VARIABLE] = json.dumps(options)
        super().start()
        wait_for(lambda: self.popen.poll() is not None or listening(self._step_port or self.port), "the start")
        assert self.popen.poll() is None, self.output()[-3000:]
        return self

    def step(self, seconds, again=None):
        if self._step_port and not self.is_paused and self.popen.poll() is None:
            now, hanging = self._deployment.now, [] if again else self._deployment.hanging
            with socket.create_connection(("127.0.0.1", self._step_port), timeout=120) as steps:
                steps.sendall(json.dumps([now - seconds, now, hanging, again]).encode() + b"\n")
                assert steps.recv(1), self.output()[-3000:]


class Serve(Program):
    """`viewer` and `sender` are HTTP clients with those tokens."""

    def __init__(self, deployment, arguments, environment, is_stepped):
        port = free_port()
        super().__init__(deployment, ["serve", *arguments, "--port", port], environment, is_stepped)
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.viewer, self.sender = api(self.url, verify=False), api(self.url, INGEST_TOKEN, verify=False)

    def readiness(self):
        return self.viewer.get("/readyz", headers={"Authorization": ""})

    def metrics(self):
        """By the name without `throttlewatch_`, and the labels' values."""
        return {
            (sample.name.removeprefix("throttlewatch_"), *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(self.viewer.get("/metrics").raise_for_status().text)
            for sample in family.samples
        }

    def health(self):
        """The sources, losses and processes on the Health page."""
        return self.viewer.get("/api/panels/pipeline").raise_for_status().json()

    def faults(self):
        """The faults on the Health page."""
        return self.viewer.get("/api/panels/faults").raise_for_status().json()["rows"]

    def __exit__(self, *_):
        self.viewer.close()
        self.sender.close()
        self.kill()


class Deployment:
    """Set `settings`, `rules`, `constants` and `data` first, then call `serve`. All is torn down with the test.

    `hanging` has words from the names of the jobs that a step must not wait for. `after_step` waits for whatever
    happens in real time, such as a record's way through Kafka.
    """

    def __init__(self, directory, migrated_engine, cleanup):
        self.directory, self.data, self.cleanup = directory, directory / "data", cleanup
        self.receiver, self.watchdog = cleanup.enter_context(Hook()), cleanup.enter_context(Hook())
        self.settings = {"receivers": {"soc": {"webhook": self.receiver.url}}, "watchdog": self.watchdog.url}
        self.rules, self.constants, self.hanging, self.after_step = _rules(), {}, [], lambda: None
        self.now = time.time() // 3600 * 3600 - 7200  # So that no event is dated ahead of ClickHouse's clock.
        self.programs, self.sent = [], 0
        self._migrated_engine, self._numbers, self._sinks, self._stores = migrated_engine, itertools.count(), {}, {}

    def start_clickhouse(self):
        """A server for the store, in place of the embedded one."""
        shutil.copytree(self._migrated_engine, self.directory / "clickhouse/engine", symlinks=True)
        server = self.cleanup.enter_context(StandIn(self.directory / "clickhouse"))
        self.settings["clickhouse"] = server.url
        return server

    def serve(self, *only, data=None, ready=True, is_stepped=True, **environment):
        """Start `serve`, or just these parts. Keywords in capitals are environment variables."""
        data = data or self.data
        if "clickhouse" not in self.settings and not (data / "clickhouse").exists():
            shutil.copytree(self._migrated_engine, data / "clickhouse", symlinks=True)
        rules, settings = self.directory / "rules.yaml", self.directory / f"settings-{next(self._numbers)}.yaml"
        rules.write_text(yaml.safe_dump({"rules": self.rules}))
        settings.write_text(yaml.safe_dump(self.settings | {"rules": str(rules), "data": str(data)}))
        arguments = ["--config", settings, *(f"--only={part}" for part in only)]
        server = self.cleanup.enter_context(Serve(self, arguments, environment, is_stepped))
        return self.await_ready(server) if ready else server

    def application(self, destination, service="shop", refusals=5):
        """A limiter that refuses so many requests, and then only sends heartbeats."""
        self.sent += refusals
        return self.cleanup.enter_context(Program(self, ["application", destination, service, refusals], {}))

    def step(self, seconds=STEP_SECONDS):
        """Applications go first and schedulers last, so that each finds what the others have done."""
        self.now += seconds
        for program in sorted(
            self.programs, key=lambda each: ("serve" in each.command, "--only=alerts" in each.command)
        ):
            program.step(seconds)
        self.after_step()

    def await_probes(self, *partitions):
        """From now on, each step ends only when its probes of these Kafka partitions are stored."""

        def stamps():
            return dict(self.store.query("SELECT route, max(stored_at) FROM probes GROUP BY route"))

        def wait():
            wait_for(lambda: all(stamps().get(route) != seen.get(route) for route in routes), "the probes")
            seen.update(stamps())

        routes, seen = [f"kafka/{number}" for number in partitions], stamps()
        self.after_step = wait

    def step_until(self, condition, what, seconds=PROMISED_SECONDS):
        deadline = self.now + seconds
        while not (value := condition()):
            if self.now >= deadline:
                heard = [(alert["labels"], alert["annotations"]["summary"]) for alert in self.alerts()]
                logs = "\n".join(program.output()[-3000:] for program in self.programs)
                raise AssertionError(f"waited {seconds} s for {what}; heard {heard}\n{logs}")
            self.step()
        return value

    def await_ready(self, server):
        self.step_until(lambda: server.readiness().status_code == 200, "/readyz to answer 200")
        return server

    @property
    def store(self):
        """For the test's own statements. It reaches an embedded engine as a server, so it never takes that over."""
        url = self.settings.get("clickhouse") or (self.data / "engine.url").read_text()
        if url not in self._stores:
            self._stores[url] = self.cleanup.enter_context(EventStore(self.directory / "operator", url))
        return self._stores[url]

    def refusals(self, count, **fields):
        """New events, dated now, each from a client of its own. `assert_exact_counts` expects them all."""
        first, self.sent = self.sent, self.sent + count
        fields = {"ts": datetime.fromtimestamp(self.now, UTC), **fields}
        return [rejection(**{"client": f"client-{n}", **fields}) for n in range(first, self.sent)]

    def send(self, destination, count=10, **fields):
        """Send refusals as an application does: through a spool, again and again until they are taken."""
        if destination not in self._sinks:
            with mock.patch.dict(os.environ, THROTTLEWATCH_INGEST_TOKEN=INGEST_TOKEN):
                transport = transport_for(destination)
            spool = Spool(self.directory / f"spool-{len(self._sinks)}", 2**24)
            self._sinks[destination] = self.cleanup.enter_context(closing(SpoolingSink(transport, spool)))
        self._sinks[destination].send(self.refusals(count, **fields))

    def post(self, server, events):
        """One attempt, whose answer is returned."""
        return server.sender.post("/api/events", content=encode_lines(events))

    def alerts(self, rule=None, status="firing"):
        """What the receiver has heard, in Alertmanager's format."""
        heard = [alert for message in self.receiver.messages(rule) for alert in message["alerts"]]
        return [alert for alert in heard if alert["status"] == status]

    def await_notification(self, rule, *words, status="firing"):
        """The first alert of this rule whose summary has all these words."""

        def matching():
            found = self.alerts(rule, status)
            return [alert for alert in found if all(word in alert["annotations"]["summary"] for word in words)]

        return self.step_until(matching, f"{rule} to be {status} with {words}")[0]

    def assert_blind(self, server, rule, *words):
        """The whole promise: a notification with the cause and a next step, `/readyz`, the metric and the watchdog."""
        alert = self.await_notification(rule, "Next step: ", *words)
        answer = server.readiness()
        assert answer.status_code == 503
        assert rule in [fault["rule"] for fault in answer.json()["faults"]]
        assert server.metrics()["ready",] == 0
        assert server.viewer.get("/healthz").status_code == 200
        assert not self.is_watchdog_pinged()
        return alert

    def is_watchdog_pinged(self):
        """In the next step."""
        pings = len(self.watchdog.calls)
        self.step()
        return len(self.watchdog.calls) > pings

    def assert_recovers(self, server, rule=None):
        """No event is lost or doubled, the alert resolves, the watchdog is pinged again, and nobody else was blamed."""
        self.hanging = []
        self.assert_exact_counts()
        if rule:
            self.await_notification(rule, status="resolved")
        self.await_ready(server)
        assert self.is_watchdog_pinged()
        assert self.alerts("source-silent") == []
        self.assert_exact_counts()

    def assert_exact_counts(self):
        def counts():
            for sink in self._sinks.values():
                sink.wait_delivered(1)  # It retries at once.
            return self.store.query("SELECT count(), uniqExact(source, seq) FROM rejections")[0]

        wait_for(lambda: counts()[0] >= self.sent, f"{self.sent} rejections", 120)
        assert counts() == (self.sent, self.sent)

    def small_disk(self, name, megabytes=48):
        """A directory on a file system of its own."""
        path = self.directory / name
        path.mkdir()
        command = [require("mount"), "-t", "tmpfs", "-o", f"size={megabytes}m,mode=700", "tmpfs", path]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            unavailable(f"needs the right to mount a tmpfs, as under `unshare -Urm`: {done.stderr}")
        self.cleanup.callback(subprocess.run, ["umount", "--lazy", path], check=True)
        return path


def serve_with_kafka(deployment, partitions):
    deployment.constants["ingest.worker._LINGER_SECONDS"] = 0
    server = deployment.serve(ready=False)
    wait_for(lambda: "reading partitions" in server.output(), "the worker", 120)
    await_kafka(deployment, partitions)
    return deployment.await_ready(server)


def await_kafka(deployment, partitions):
    """Until a probe has come through every partition. The clock stands still meanwhile, and steps then wait for it."""

    def probe_and_count():
        for program in deployment.programs:
            program.step(0, again="probe of kafka")
        time.sleep(0.1)
        return deployment.store.value(f"SELECT uniqExact(route) FROM probes WHERE route != 'http' AND {since}")

    since = f"toUnixTimestamp64Milli(stored_at) > {time.time() * 1000:.0f}"
    wait_for(lambda: probe_and_count() >= partitions, "a probe through each partition", 120)
    deployment.await_probes(*range(partitions))


@contextmanager
def filled(disk, leaving_bytes=0):
    """Keeps a `small_disk` full, even as others remove files from it."""
    done = threading.Event()

    def top_up():
        with suppress(OSError):
            file.write(bytes(max(0, shutil.disk_usage(disk).free - leaving_bytes)))

    def keep_full():
        while not done.wait(0.02):
            top_up()

    with tempfile.TemporaryFile(dir=disk, buffering=0) as file, ThreadPoolExecutor(1) as filler:
        top_up()
        filler.submit(keep_full)
        try:
            yield
        finally:
            done.set()


@contextmanager
def paused(process):
    process.popen.send_signal(signal.SIGSTOP)
    process.is_paused = True
    try:
        yield
    finally:
        process.popen.send_signal(signal.SIGCONT)
        process.is_paused = False
