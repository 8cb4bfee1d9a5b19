"""The failover test: `python -m benchmarks.failover` kills, pauses and cuts off the leading scheduler 50 times.

Two `throttlewatch serve --only alerts` processes share nothing but real PostgreSQL and ClickHouse in a process of its
own, while a new client breaches a rule every second. Every other fault strikes while a notification is on its way to
the webhook, and the rest while the leader is in a transaction. The seed fixes the order of faults, not their timing.
"""

import argparse
import itertools
import json
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psycopg

from tests.support.clickhouse import StandIn
from tests.support.events import rejection
from tests.support.pipeline import TOKENS
from tests.support.postgres import Postgres
from tests.support.relay import Relay
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from throttlewatch.alerts.evaluation.progress import load_progress
from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import Heartbeat
from throttlewatch.state.database import PostgresState
from throttlewatch.state.tables import leases

FAULTS = ("kill", "pause", "cut off")
RULES = [f"breach-{number}" for number in range(8)]  # Notifications are paced by rule, so several keep them coming.
ANSWER_SECONDS = 0.1


@dataclass
class Audit:
    faults: Counter[str] = field(default_factory=Counter)
    takeover_seconds: list[float] = field(default_factory=list)  # From a fault to the next leader's first evaluation.
    breaches: int = 0
    notifications: int = 0
    repeated: int = 0
    problems: list[str] = field(default_factory=list)


class Webhook(ThreadingHTTPServer):
    """Takes a notification and only then, slowly, answers: a leader struck in between does not know that it came."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.calls: list[tuple[str, dict]] = []
        self.called = threading.Event()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def keys(self) -> dict[tuple[str, str], list[str]]:
        """The idempotency keys under which each client was announced, and resolved, in the order of arrival."""
        found = defaultdict(list)
        for key, message in list(self.calls):
            for alert in message["alerts"]:
                if alert["labels"]["alertname"] in RULES:
                    found[alert["labels"]["client"], message["status"]].append(key)
        return found


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        with suppress(OSError, ValueError):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.calls.append((self.headers["Idempotency-Key"], message))
            self.server.called.set()
            time.sleep(ANSWER_SECONDS)
            self.send_response(204)
            self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


class Scheduler(Process):
    def __init__(self, directory: Path, relay: Relay, settings: dict) -> None:
        directory.mkdir()
        (directory / "throttlewatch.yaml").write_text(json.dumps(settings))
        port, self.relay = free_port(), relay
        command = [*THROTTLEWATCH, "serve", "--only", "alerts", "--port", port]
        super().__init__(command, directory / "log", port=port, env=TOKENS, cwd=directory)

    def leads(self) -> bool:
        return self.output().rfind("this scheduler leads") > self.output().rfind("this one stands by")

    @contextmanager
    def struck(self, fault: str) -> Iterator[None]:
        """Afterwards it stands by."""
        standing_by = self.output().count("this one stands by")
        strike, recover = {
            "kill": (self.kill, self.start),
            "pause": (lambda: self.popen.send_signal(signal.SIGSTOP), lambda: self.popen.send_signal(signal.SIGCONT)),
            "cut off": (self.relay.cut, self.relay.repair),
        }[fault]
        strike()
        yield
        recover()
        wait_for(lambda: self.output().count("this one stands by") > standing_by, f"a standby after the {fault}")


@contextmanager
def _breaching(store: EventStore, clients: list[str]) -> Iterator[threading.Event]:
    """Setting the event ends the breaches. Heartbeats go on, so that their alerts resolve."""
    enough, done = threading.Event(), threading.Event()

    def write() -> None:
        for number in itertools.count():
            now = datetime.now(UTC)
            events = [Heartbeat(1, "test", 10**9 + number, now, "shop", now)]
            if not enough.is_set():
                clients.append(f"client-{number}")
                events.append(rejection(ts=now, client=clients[-1], policy=RULES[number % len(RULES)]))
            EventWriter(store).write_events(events, "live")
            if done.wait(1):
                return

    (thread := threading.Thread(target=write)).start()
    try:
        yield enough
    finally:
        done.set()
        thread.join()


def _await_transaction(url: str) -> None:
    with psycopg.connect(url, autocommit=True) as watcher:
        deadline = time.monotonic() + 10
        writing = "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND classid = 8429 AND granted"
        while time.monotonic() < deadline and not watcher.execute(writing).fetchone():
            time.sleep(0.002)


def _standing(state: PostgresState) -> tuple[int, int]:
    """The lease's token, and when the last saved evaluation began."""
    with state.reading() as db:
        return leases.token(db, "scheduler") or 0, load_progress(db).evaluated_at_ms or 0


def _await_takeover(state: PostgresState, token: int, struck_at: float) -> float:
    def taken_over() -> bool:
        new_token, evaluated_at_ms = _standing(state)
        return new_token > token and evaluated_at_ms > (struck_at + 1) * 1000

    wait_for(taken_over, "another scheduler to take over")
    return time.time() - struck_at


def _write_rules(path: Path) -> None:
    shipped = {rule.name: {"enabled": False} for rule in load_rules() if rule.reads_events}
    each = {"kind": "count", "group_by": "client", "above": 0, "window": "2s", "resolve_after": 0}
    path.write_text(json.dumps({"rules": shipped | {name: each | {"where": {"policy": name}} for name in RULES}}))


def run(directory: Path, faults: int, seed: int) -> Audit:
    audit, clients, dice = Audit(), [], random.Random(seed)
    plan = list(itertools.islice(itertools.cycle(FAULTS), faults))
    dice.shuffle(plan)
    _write_rules(directory / "rules.yaml")
    with ExitStack() as stack:
        postgres, clickhouse = (stack.enter_context(each) for each in (Postgres(), StandIn(directory / "clickhouse")))
        stack.callback((hook := stack.enter_context(Webhook())).shutdown)
        url = postgres.new_url()
        state = stack.enter_context(PostgresState(url))
        store = stack.enter_context(EventStore(directory / "writer", clickhouse.url))
        store.value("SELECT 1")
        settings = {
            "clickhouse": clickhouse.url,
            "rules": str(directory / "rules.yaml"),
            "evaluate_every": "2s",
            "receivers": {"soc": {"webhook": f"http://127.0.0.1:{hook.server_port}"}},
        }
        schedulers = []
        for name in ("first", "second"):
            relay = stack.enter_context(Relay(postgres.port))
            own = settings | {"state": url.replace(f":{postgres.port}/", f":{relay.port}/")}
            schedulers.append(stack.enter_context(Scheduler(directory / name, relay, own)))
            wait_for(lambda: _standing(state)[1], "the first evaluation")
        wait_for(lambda: "this one stands by" in schedulers[1].output(), "the standby")
        enough = stack.enter_context(_breaching(store, clients))
        for number, fault in enumerate(plan):
            if number % 2:
                _await_transaction(url)
            else:
                hook.called.clear()
                hook.called.wait(10)
            leader = wait_for(lambda: next((one for one in schedulers if one.leads()), None), "a leader")
            token, struck_at = _standing(state)[0], time.time()
            try:
                with leader.struck(fault):
                    audit.takeover_seconds.append(_await_takeover(state, token, struck_at))
            except AssertionError as error:
                raise AssertionError(
                    "\n".join([f"{fault}: {error}", *(one.output()[-3000:] for one in schedulers)])
                ) from None
            print(f"{number + 1}. {fault}: taken over in {audit.takeover_seconds[-1]:.1f} s", file=sys.stderr)
            audit.faults[fault] += 1
        enough.set()
        with suppress(AssertionError):  # The audit says what is missing.
            wait_for(lambda: all(hook.keys()[client, "resolved"] for client in clients), timeout=150)
        return _judge(audit, clients, hook)


def _judge(audit: Audit, clients: list[str], hook: Webhook) -> Audit:
    keys, arrivals = hook.keys(), list(dict.fromkeys(key for key, _ in hook.calls))
    audit.breaches, audit.notifications = len(clients), len(arrivals)
    audit.repeated = len(hook.calls) - len(arrivals)
    for client in clients:
        firing, resolved = (set(keys[client, status]) for status in ("firing", "resolved"))
        if len(firing) != 1 or len(resolved) != 1:
            audit.problems.append(f"{client} fired under {len(firing)} keys and resolved under {len(resolved)}")
        elif arrivals.index(*firing) > arrivals.index(*resolved):
            audit.problems.append(f"{client} resolved before it fired")
    return audit


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.failover", description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        audit = run(Path(directory), options.faults, options.seed)
    print(", ".join(f"{fault}: {count}" for fault, count in audit.faults.items()))
    print(
        f"takeover: median {statistics.median(audit.takeover_seconds):.1f} s, most {max(audit.takeover_seconds):.1f} s"
    )
    print(
        f"{audit.breaches} breaches, {audit.notifications} notifications, {audit.repeated} sent again under their key"
    )
    print("\n".join(audit.problems) or "Every alert fired and resolved, each under one idempotency key.")
    sys.exit(bool(audit.problems))


if __name__ == "__main__":
    main()
