"""The recommended setup under traffic: `python -m benchmarks.production` runs two of each part for ten minutes.

They have default settings, real Kafka, a PostgreSQL primary with its standby, and the stand-in for a replicated
ClickHouse database. One application reports by Kafka and one by HTTP, and a new client breaches every 20 seconds.
The primary is killed at three tenths of the run, and one receiver trickles its answers from five tenths to seven.
"""

import argparse
import itertools
import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

from tests.support.alerting import Hook
from tests.support.clickhouse import StandIn
from tests.support.kafka import Broker
from tests.support.pipeline import TOKENS, api, rows
from tests.support.postgres import Postgres
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for
from throttlewatch.limiter import Limiter, Request

TRUE_FAULTS = {"state-unavailable", "receiver-failing"}
COUNTS = "SELECT sum(requests), sum(rejected), (SELECT count() FROM rejections) FROM traffic"


def _start_parts(stack: ExitStack, directory: Path, settings: dict) -> dict[str, list[str]]:
    urls: dict[str, list[str]] = {}
    for part, number in itertools.product(("ingest", "alerts", "dashboard"), (1, 2)):
        (host := directory / f"{part}-{number}").mkdir()
        (host / "throttlewatch.yaml").write_text(json.dumps(settings))
        command = [*THROTTLEWATCH, "serve", "--only", part, "--port", port := free_port()]
        stack.enter_context(Process(command, host / "log", port=port, env=TOKENS, cwd=host))
        urls.setdefault(part, []).append(f"http://127.0.0.1:{port}")
    return urls


def _are_ready(urls: dict[str, list[str]]) -> bool:
    def is_ready(url: str) -> bool:
        with api(url) as client:
            return client.get("/readyz").is_success

    return all(map(is_ready, itertools.chain(*urls.values())))


def _heard(receiver: Hook) -> list[dict[str, str]]:
    """The labels of the firing alerts in the messages that it answered."""
    messages = [call.json for call in list(receiver.calls) if call.answer != "trickle"]
    return [alert["labels"] for message in messages for alert in message["alerts"] if alert["status"] == "firing"]


def run(directory: Path, seconds: int) -> list[str]:
    with ExitStack() as stack:
        broker, clickhouse = (stack.enter_context(kind(directory / kind.__name__)) for kind in (Broker, StandIn))
        primary = stack.enter_context(Postgres())
        standby = stack.enter_context(Postgres(standby_of=primary.port))
        steady, slow, watchdog = (stack.enter_context(Hook()) for _ in range(3))
        settings = {
            "kafka": f"kafka://{broker.address}/events",
            "clickhouse": f"{clickhouse.url}/replicated_events",
            "state": f"postgresql://watch@127.0.0.1:{primary.port},127.0.0.1:{standby.port}/postgres",
            "receivers": {"steady": {"webhook": steady.url}, "slow": {"webhook": slow.url}},
            "watchdog": watchdog.url,
        }
        urls = _start_parts(stack, directory, settings)
        wait_for(lambda: _are_ready(urls), "every part to be ready", 180)

        statuses, breaching, unready_seconds = Counter(), set(), 0
        with ExitStack() as applications:
            policies = {"api": {"limit": "20/minute", "key": "user"}}
            limiters = [
                applications.enter_context(Limiter({"service": service, "events": events, "policies": policies}))
                for service, events in {"shop": settings["kafka"], "blog": urls["ingest"][0]}.items()
            ]
            began = time.monotonic()
            for second in range(seconds):
                users = [f"user-{second % 50}-{number}" for number in range(100)] * 2
                if second % 20 == 10:
                    breaching.add(f"runaway-{second}")
                    users += [f"runaway-{second}"] * 150
                limiter = limiters[second // 20 % 2]
                for number, user in enumerate(users):
                    request = Request(method="GET", path="/", ip=f"10.{second % 250}.0.{number % 250}", user=user)
                    statuses[bool(limiter.check(request))] += 1
                if second == seconds * 3 // 10:
                    primary.kill()
                if second == seconds * 3 // 10 + 10:
                    standby.ask("SELECT pg_promote()")
                slow.answers = ["trickle"] * 100 if seconds * 5 // 10 <= second < seconds * 7 // 10 else []
                unready_seconds += second % 5 == 0 and 5 * (not _are_ready({"ingest": urls["ingest"]}))
                time.sleep(max(0, began + second + 1 - time.monotonic()))

        def missed() -> set[str]:
            return {name for each in (steady, slow) for name in breaching - {one.get("client") for one in _heard(each)}}

        sent, problems = [[statuses.total(), statuses[False], statuses[False]]], []
        with suppress(AssertionError):
            wait_for(lambda: not missed(), timeout=120)
        for url in urls["dashboard"]:
            with api(url) as dashboard:
                if (stored := rows(dashboard, COUNTS)) != sent:
                    problems.append(f"{sent} were sent, and {stored} are stored")
        pages = [labels for each in (steady, slow) for labels in _heard(each)]
        false = [one for one in pages if one["alertname"] not in TRUE_FAULTS and one.get("client") not in breaching]
        problems += [f"a lost page: {name}" for name in missed()] + [f"a false page: {labels}" for labels in false]
        problems += [f"ingest was not ready for {unready_seconds} s"] * bool(unready_seconds)
        problems += ["a part is not ready at the end"] * (not _are_ready(urls))
        print(f"{sent[0][0]:,} requests, {sent[0][1]:,} refusals, {len(breaching)} breaches")
        print(f"firing alerts heard by both receivers: {dict(Counter(labels['alertname'] for labels in pages))}")
        print(f"{sum(call.answer == 'trickle' for call in slow.calls)} trickled answers, {len(watchdog.calls)} pings")
        return problems


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.production", description=__doc__)
    parser.add_argument("--seconds", type=int, default=600)
    with tempfile.TemporaryDirectory() as directory:
        os.environ |= TOKENS | {"XDG_STATE_HOME": directory}
        problems = run(Path(directory), parser.parse_args().seconds)
    print("\n".join(problems) or "The counts are exact, and no page was false or lost.")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
