"""A real `serve`, its senders, a receiver and a watchdog, for the fault matrix in tests/faults/.

Probes and health rules run ten times as fast as by default. With THROTTLEWATCH_TEST_REAL_TIME=1 they do not, and each
wait for a notification then fails after the promised three minutes.
"""

import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from unittest import mock

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

import throttlewatch.alerts.rules
from tests.support.alerting import Hook
from tests.support.events import rejection
from tests.support.pipeline import TOKENS, api, rows
from tests.support.services import ROOT, THROTTLEWATCH, Process, free_port, unavailable, wait_for
from throttlewatch.events import encode_lines
from throttlewatch.events.delivery import SpoolingSink
from throttlewatch.events.delivery.spool import Spool
from throttlewatch.events.delivery.transports import transport_for

REAL_TIME = bool(os.environ.get("THROTTLEWATCH_TEST_REAL_TIME"))
PROMISED_SECONDS = 180
INGEST_TOKEN = TOKENS["THROTTLEWATCH_INGEST_TOKEN"]
_SHIPPED = yaml.safe_load(Path(throttlewatch.alerts.rules.__file__).with_name("shipped_rules.yaml").read_text("utf-8"))


def _quick_rules():
    health = {name: rule for name, rule in _SHIPPED["rules"].items() if rule.get("kind") == "health"}
    return {name: {"window": "3s" if rule["window"] else 0, "resolve_after": "1s"} for name, rule in health.items()}


class Server(Process):
    """`viewer` and `sender` are HTTP clients with those tokens."""

    def __init__(self, command, log, environment):
        port = free_port()
        super().__init__([*command, "--port", port], log, port=port, env=TOKENS | environment, cwd=ROOT)
        self.url = f"http://127.0.0.1:{port}"
        self.viewer, self.sender = api(self.url), api(self.url, INGEST_TOKEN)

    def readiness(self):
        return httpx.get(f"{self.url}/readyz", timeout=60, trust_env=False)

    def await_ready(self):
        wait_for(lambda: self.readiness().status_code == 200, "/readyz to answer 200", PROMISED_SECONDS)
        return self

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
    """Set `settings`, `rules` and `data` first, then call `serve`. All is torn down with the test."""

    def __init__(self, directory, migrated_engine, cleanup):
        self.directory, self.data, self.cleanup = directory, directory / "data", cleanup
        self.receiver, self.watchdog = cleanup.enter_context(Hook()), cleanup.enter_context(Hook())
        self.settings = {"receivers": {"soc": {"webhook": self.receiver.url}}, "watchdog": self.watchdog.url}
        self.settings |= {} if REAL_TIME else {"probe_every": "1s", "evaluate_every": "1s"}
        self.rules = {} if REAL_TIME else _quick_rules()
        self.servers, self.sent = [], 0
        self._migrated_engine, self._numbers, self._sinks = migrated_engine, itertools.count(), {}

    def serve(self, *only, command=THROTTLEWATCH, data=None, ready=True, **environment):
        """Start `serve`, or just these parts. Keywords in capitals are environment variables."""
        number, data = next(self._numbers), data or self.data
        if "clickhouse" not in self.settings and not (data / "clickhouse").exists():
            shutil.copytree(self._migrated_engine, data / "clickhouse", symlinks=True)
        rules, settings = self.directory / "rules.yaml", self.directory / f"settings-{number}.yaml"
        rules.write_text(yaml.safe_dump({"rules": self.rules}))
        settings.write_text(yaml.safe_dump(self.settings | {"rules": str(rules), "data": str(data)}))
        arguments = ["serve", "--config", settings, *(f"--only={part}" for part in only)]
        server = Server([*command, *arguments], self.directory / f"serve-{number}.log", environment)
        self.servers.append(self.cleanup.enter_context(server))
        return server.await_ready() if ready else server

    def refusals(self, count, **fields):
        """New events, dated now, each from a client of its own. `assert_exact_counts` expects them all."""
        first, self.sent = self.sent, self.sent + count
        fields = {"ts": datetime.now(UTC), **fields}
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

        began, timeout = time.monotonic(), (PROMISED_SECONDS if status == "firing" else 1200) if REAL_TIME else 90
        try:
            alert = wait_for(matching, f"{rule} to be {status} with {words}", timeout)[0]
        except AssertionError as error:
            heard = [(alert["labels"], alert["annotations"]["summary"]) for alert in self.alerts()]
            logs = "\n".join(server.output()[-3000:] for server in self.servers)
            raise AssertionError(f"{error}; heard {heard}\n{logs}") from None
        print(f"{rule} {status} after {time.monotonic() - began:.0f} s: {alert['annotations']['summary']}")
        return alert

    def assert_blind(self, server, rule, *words):
        """The whole promise: a notification with the cause and a next step, `/readyz`, the metric and the watchdog."""
        alert = self.await_notification(rule, "Next step: ", *words)
        answer = server.readiness()
        assert answer.status_code == 503
        assert rule in [fault["rule"] for fault in answer.json()["faults"]]
        assert server.metrics()["ready",] == 0
        assert server.viewer.get("/healthz").status_code == 200
        self.assert_watchdog_is_quiet()
        return alert

    def assert_watchdog_is_quiet(self):
        """Nothing shows that a ping was left out, so this watches for as long as two would take."""
        pings = len(self.watchdog.calls)
        assert not _comes_true(lambda: len(self.watchdog.calls) > pings, 10 if REAL_TIME else 2)

    def assert_recovers(self, server, rule=None):
        """The alert resolves, the watchdog is pinged again, nobody else was blamed, and no event is lost or doubled."""
        if rule:
            self.await_notification(rule, status="resolved")
        server.await_ready()
        pings = len(self.watchdog.calls)
        wait_for(lambda: len(self.watchdog.calls) > pings, "the watchdog's next ping")
        assert self.alerts("source-silent") == []
        self.assert_exact_counts(server)

    def assert_exact_counts(self, server):
        counts = "SELECT count(), uniqExact(source, seq) FROM rejections"
        wait_for(lambda: rows(server.viewer, counts)[0][0] >= self.sent, f"{self.sent} rejections", 120)
        assert rows(server.viewer, counts) == [[self.sent, self.sent]]

    def small_disk(self, name, megabytes=48):
        """A directory on a file system of its own."""
        path = self.directory / name
        path.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m,mode=700", "tmpfs", path]
        if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
            unavailable(f"needs the right to mount a tmpfs, as under `unshare -Urm`: {done.stderr}")
        self.cleanup.callback(subprocess.run, ["umount", "--lazy", path], check=True)
        return path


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
    try:
        yield
    finally:
        process.popen.send_signal(signal.SIGCONT)


def _comes_true(condition, seconds):
    with suppress(AssertionError):
        return wait_for(condition, timeout=seconds)
    return False
