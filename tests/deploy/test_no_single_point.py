"""Two of each of the chart's parts, behind nginx, on Kafka and PostgreSQL. Each is killed in turn during an attack."""

from collections import Counter
from contextlib import ExitStack

import pytest

from tests.support.alerting import Hook
from tests.support.kubernetes import Pod, manual_values, render
from tests.support.pipeline import TOKENS, api, rows
from tests.support.services import Process, free_port, require, wait_for
from throttlewatch.limiter import Limiter
from throttlewatch.server import PARTS

NGINX = """daemon off; master_process off; pid nginx.pid; events {{}}
http {{
  access_log off; {folders}
  upstream ingest {{ {ingest} }}
  upstream dashboard {{ {dashboard} }}
  server {{
    listen 127.0.0.1:{port};
    location /api/events {{ proxy_pass http://ingest; }}
    location / {{ proxy_pass http://dashboard; }}
  }}
}}"""
REFUSALS_TO_PAGE = 121  # The manual's values change the rule.


def balancer(pods, directory):
    port = free_port()
    folders = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    upstreams = {part: "".join(f"server 127.0.0.1:{pods[part, n].port} max_fails=0;" for n in (0, 1)) for part in PARTS}
    (directory / "nginx.conf").write_text(NGINX.format(port=port, folders=folders, **upstreams))
    command = [require("nginx", "nginx-light"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    return Process(command, directory / "nginx.log", port=port)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_killing_any_one_loses_no_event_page_silence_or_block(
    tmp_path, kafka_url, clickhouse_url, postgres_url, monkeypatch
):
    monkeypatch.setenv("THROTTLEWATCH_INGEST_TOKEN", TOKENS["THROTTLEWATCH_INGEST_TOKEN"])
    objects, refused = render(tmp_path, manual_values()), Counter()
    with ExitStack() as stack:
        hook = stack.enter_context(Hook())
        urls = {
            "KAFKA": kafka_url,
            "CLICKHOUSE": clickhouse_url,
            "STATE": postgres_url,
            "RECEIVERS__SOC__WEBHOOK": hook.url,
        }
        secret = TOKENS | {f"THROTTLEWATCH_{name}": url for name, url in urls.items()}
        pods = {
            (part, n): stack.enter_context(Pod(objects, part, tmp_path / f"{part}-{n}", secret))
            for part in PARTS
            for n in (0, 1)
        }
        url = f"http://127.0.0.1:{stack.enter_context(balancer(pods, tmp_path)).port}"
        admin = stack.enter_context(api(url, TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]))
        limiters = [
            stack.enter_context(
                Limiter({"service": service, "events": events, "overrides": url, "policies": {"p": {"limit": "1/day"}}})
            )
            for service, events in (("by-kafka", kafka_url), ("by-http", url))
        ]

        def attack(client, times):
            """So many requests, spread over both services."""
            statuses = [limiters[n % 2].hit("p", client).status for n in range(times)]
            refused[client] += sum(status != 200 for status in statuses)
            return set(statuses)

        def respond(name):
            why = {"duration": "1h", "reason": "a test"}
            admin.post("/api/silences", json={"matchers": {"client": f"silenced-{name}"}, **why}).raise_for_status()
            admin.post(
                "/api/overrides", json={"action": "block", "client": f"blocked-{name}", **why}
            ).raise_for_status()

        def paged():
            return {
                alert["labels"]["client"]
                for message in hook.messages("client-throttles")
                for alert in message["alerts"]
            }

        def firing():
            return {alert["labels"].get("client") for alert in admin.get("/api/alerts?state=firing").json()}

        for pod in pods.values():
            wait_for(lambda pod=pod: pod.passes("livenessProbe") and pod.passes("readinessProbe"), "a ready pod", 180)
        for (part, n), pod in pods.items():
            before, after = f"{part}-{n}-before", f"{part}-{n}-after"
            respond(before)
            clients = [f"attacker-{part}-{n}", f"silenced-{before}", f"silenced-{after}"]
            for client in clients:
                attack(client, 63)
            pod.kill()
            respond(after)
            for client in reversed(clients):
                attack(client, REFUSALS_TO_PAGE - refused[client])
            for name in (before, after):
                wait_for(lambda name=name: attack(f"blocked-{name}", 2) == {403}, "the block")
            wait_for(
                lambda clients=clients: clients[0] in paged() and set(clients) <= firing(),
                f"the page, without {part}",
                180,
            )
            pod.start()
            wait_for(lambda pod=pod: pod.passes("readinessProbe"), "the pod to be ready again", 180)

        for limiter in limiters:
            limiter.close()
        counts = "SELECT client, count() FROM rejections GROUP BY client"
        wait_for(lambda: dict(rows(admin, counts)) == refused, "every event, once", 120)
        assert {client for client in paged() if not client.startswith("blocked")} == {
            f"attacker-{part}-{n}" for part, n in pods
        }
        assert rows(admin, "SELECT count() FROM alerts WHERE startsWith(labels['client'], 'attacker')") == [[len(pods)]]
        assert len(admin.get("/api/silences").json()) == len(admin.get("/api/overrides").json()) == 2 * len(pods)
        for pod in pods.values():
            assert pod.stop(60) == 0
            assert "Traceback" not in pod.output()
            assert "Read-only" not in pod.output()
