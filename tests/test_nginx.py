"""Real nginx limits real traffic, and its followed logs give exact counts and an alert."""

import http.client
import signal
from collections import Counter
from contextlib import closing

import pytest

from tests.support.pipeline import TOKENS, api, rows, webhook
from tests.support.services import THROTTLEWATCH, Process, free_port, require, wait_for
from tests.support.variants import long

NGINX = """
daemon off;
master_process off;
pid nginx.pid;
error_log error.log warn;
events {{}}
http {{
    access_log access.log;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    set_real_ip_from 127.0.0.1;
    limit_req_zone $binary_remote_addr zone=login:1m rate=1r/m;
    limit_req_zone $binary_remote_addr zone=trial:1m rate=1r/m;
    limit_req_zone $binary_remote_addr zone=slow:1m rate=100r/s;
    limit_req_status {status};
    server {{
        listen 127.0.0.1:{port};
        location /login {{ limit_req zone=login burst=9 nodelay; empty_gif; }}
        location /trial {{ limit_req zone=trial; limit_req_dry_run on; empty_gif; }}
        location /slow {{ limit_req zone=slow burst=50; empty_gif; }}
        location /down {{ return 503; }}
    }}
}}
"""
COUNTS = """
SELECT sum(requests), sum(rejected), sum(would_reject), (SELECT count() FROM rejections WHERE enforced) FROM traffic
"""


def send(port, path, count, address="203.0.113.7"):
    statuses = Counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        for _ in range(count):
            connection.request("GET", path, headers={"X-Real-IP": address})
            response = connection.getresponse()
            response.read()
            statuses[response.status] += 1
    return statuses


@pytest.mark.long
@pytest.mark.parametrize(("route", "status"), [*long(("store", 503)), ("http", 429), *long(("kafka", 503))])
def test_following_nginx_through_a_rotation_and_a_kill(tmp_path, request, route, status):
    site, port = free_port(), free_port()
    url, logs = f"http://127.0.0.1:{port}", [tmp_path / "access.log", tmp_path / "error.log"]
    (tmp_path / "nginx.conf").write_text(NGINX.format(port=site, status=status))
    nginx_command = [require("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "error.log"]
    follow, settings = [*THROTTLEWATCH, "import", "--follow", *logs, "--service", "shop"], ""
    if route == "kafka":
        settings = f"kafka: {request.getfixturevalue('kafka_url')}"
    if route != "store":
        follow += ["--data", "edge", "--to", url if route == "http" else request.getfixturevalue("kafka_url")]
    options = {"env": {**TOKENS, "TZ": "Asia/Tokyo"}, "cwd": tmp_path}

    with webhook() as (hook, alerts), Process(nginx_command, tmp_path / "nginx.out", port=site, **options) as nginx:
        (tmp_path / "throttlewatch.yaml").write_text(f"receivers: {{soc: {{webhook: '{hook}'}}}}\n{settings}")
        assert send(site, "/login", 130, "198.51.100.1") == {200: 10, status: 120}  # History, which pages nobody.
        with (
            Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "serve.out", port=port, **options),
            Process(follow, tmp_path / "follow.out", **options) as follower,
            api(url) as client,
        ):
            wait_for(lambda: "Following" in follower.output(), "the follower to start")
            assert send(site, "/login?password=secret", 60) == {200: 10, status: 50}
            assert send(site, "/trial", 4) + send(site, "/slow", 5) + send(site, "/down", 2) == {200: 9, 503: 2}
            wait_for(lambda: rows(client, COUNTS) == [[201, 170, 3, 170]], "the first requests")

            assert send(site, "/login", 30) == {status: 30}
            follower.kill()
            for log in logs:
                log.rename(f"{log}.1")
            nginx.popen.send_signal(signal.SIGUSR1)
            wait_for(lambda: all(log.exists() for log in logs), "nginx to open new logs")
            assert send(site, "/login", 30) == {status: 30}
            follower.start()

            wait_for(lambda: alerts, "an alert")
            assert follower.stop() == 0
            wait_for(lambda: rows(client, "SELECT count() FROM heartbeats WHERE final") == [[1]], "the last event")
            wait_for(lambda: rows(client, COUNTS) == [[261, 230, 3, 230]], "all requests")
            assert rows(
                client, "SELECT policy, client, path, origin, count() FROM rejections GROUP BY ALL ORDER BY ALL"
            ) == [
                ["login", "198.51.100.1", "/login", "import", 120],
                ["login", "203.0.113.7", "/login", "live", 110],
                ["trial", "203.0.113.7", "/trial", "live", 3],
            ]
    assert {(alert["labels"]["alertname"], alert["labels"].get("client")) for alert in alerts} == {
        ("client-throttles", "203.0.113.7")
    }
    assert "could not be read" not in follower.output()
