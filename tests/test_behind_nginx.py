"""An application behind real nginx. Callers come from different loopback addresses, and write what they like."""

import http.client
import json
import re
import sys
from collections import Counter
from contextlib import closing, contextmanager

import pytest

from tests.support.pipeline import TOKENS, api, rows, webhook
from tests.support.services import THROTTLEWATCH, Process, free_port, require, wait_for

APPLICATION = """
from starlette.responses import Response
from throttlewatch.limiter import Limiter, RateLimitMiddleware
app = RateLimitMiddleware(Response("welcome"), Limiter.from_file("limits.yaml"))
"""
NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    {more}
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    server {{
        listen 127.0.0.1:{port};
        location / {{ proxy_pass http://127.0.0.1:{upstream}; proxy_bind {source}; proxy_set_header {header}; }}
    }}
}}
"""
POLICIES = "service: shop\nsnapshot_seconds: 1\npolicies: {login: {limit: 10/hour, key: ip}}\n"


@contextmanager
def behind_nginx(directory, settings, header, source, more="access_log off;"):
    """nginx reaches uvicorn from `source`. Yields the application's process, and a function that logs in."""
    port, upstream = free_port(), free_port()
    (directory / "shop.py").write_text(APPLICATION)
    (directory / "limits.yaml").write_text(POLICIES + settings)
    (directory / "nginx.conf").write_text(
        NGINX.format(port=port, upstream=upstream, source=source, header=header, more=more)
    )
    uvicorn = [sys.executable, "-m", "uvicorn", "shop:app", "--port", upstream, "--no-access-log", "--lifespan", "off"]
    nginx = [require("nginx", "nginx-light"), "-p", directory, "-c", directory / "nginx.conf", "-e", "stderr"]

    def log_in(caller, headers=()):
        with closing(http.client.HTTPConnection("127.0.0.1", port, source_address=(caller, 0))) as connection:
            connection.request("POST", "/login", headers=dict(headers))
            return connection.getresponse().status

    with (
        Process(uvicorn, directory / "shop.log", port=upstream, env=TOKENS, cwd=directory) as shop,
        Process(nginx, directory / "nginx.log", port=port),
    ):
        yield shop, log_in


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("X-Real-IP", "$remote_addr"),
        ("Forwarded", """'$http_forwarded, for="$remote_addr:$remote_port";proto=$scheme'"""),
    ],
)
def test_each_caller_has_one_budget_whatever_else_it_sends(tmp_path, name, value):
    # uvicorn believes X-Forwarded-For from 127.0.0.1, and nginx passes on the caller's own.
    settings = f"trusted_proxies: [127.0.0.1]\nclient_address_header: {name}"
    with behind_nginx(tmp_path, settings, f"{name} {value}", "127.0.0.1") as (shop, log_in):
        for caller in ("127.0.1.1", "127.0.1.2"):
            forged = [f"198.51.100.{number}" for number in range(12)]
            sent = [{"X-Forwarded-For": ip, "X-Real-IP": ip, "Forwarded": f'for={ip};by="'} for ip in forged]
            assert Counter(log_in(caller, headers) for headers in sent) == {200: 10, 429: 2}
        assert "Next step" not in shop.output()


@pytest.mark.long
def test_an_unlisted_proxy_raises_a_health_alert_and_is_no_offender(tmp_path):
    port, line, callers = free_port(), "trusted_proxies: [127.0.0.2]", [f"127.0.1.{n}" for n in range(1, 201)]
    (tmp_path / "rules.yaml").write_text("rules: {limiter-misconfigured: {window: 0, resolve_after: 0}}")
    serve, events = [*THROTTLEWATCH, "serve", "--port", port], f"events: http://127.0.0.1:{port}\n"
    with webhook() as (hook, alerts):
        settings = f"rules: rules.yaml\nevaluate_every: 500ms\nreceivers: {{soc: {{webhook: '{hook}'}}}}"
        (tmp_path / "throttlewatch.yaml").write_text(settings)
        with (
            Process(serve, tmp_path / "serve.log", port=port, env=TOKENS, cwd=tmp_path),
            behind_nginx(tmp_path, events, "X-Forwarded-For $proxy_add_x_forwarded_for", "127.0.0.2") as (shop, log_in),
            api(f"http://127.0.0.1:{port}") as client,
        ):
            assert Counter(map(log_in, callers)) == {200: 10, 429: 190}
            assert shop.output().count(line) == 1
            [alert] = wait_for(lambda: alerts, "the health alert")
            assert (alert["labels"]["alertname"], alert["labels"]["service"]) == ("limiter-misconfigured", "shop")
            assert line in alert["annotations"]["summary"]
            wait_for(lambda: rows(client, "SELECT count() FROM rejections") == [[190]], "the rejections")
            for by in ("client", "ip", "network"):
                assert client.get("/api/panels/offenders", params={"by": by}).json()["rows"] == []

            (tmp_path / "limits.yaml").write_text(POLICIES + events + line)
            wait_for(lambda: "reloaded" in shop.output(), "the reload")
            assert Counter(map(log_in, callers)) == {200: 200}
            wait_for(lambda: alerts[1:], "the alert's end")
            assert [(each["labels"]["alertname"], each["status"]) for each in alerts[1:]] == [
                ("limiter-misconfigured", "resolved")
            ]


@pytest.mark.long
def test_a_followed_log_and_the_limiter_behind_it_count_each_refusal_once(tmp_path):
    """The application refuses twelve requests, and nginx five more of the same caller's."""
    port, count = free_port(), {"kind": "count", "group_by": ["client"], "window": "1h"}
    (tmp_path / "rules.yaml").write_text(json.dumps({"rules": {f"over-{n}": count | {"above": n} for n in (16, 17)}}))
    limit = """access_log access.log; error_log error.log; limit_req_zone $binary_remote_addr zone=edge:1m rate=1r/m;
        limit_req zone=edge burst=21 nodelay; limit_req_status 429;"""
    settings = f"events: http://127.0.0.1:{port}\ntrusted_proxies: [127.0.0.1]"
    follow = [*THROTTLEWATCH, "import", "--follow", "access.log", "error.log"]
    with webhook() as (hook, alerts):
        (tmp_path / "throttlewatch.yaml").write_text(f"rules: rules.yaml\nreceivers: {{soc: {{webhook: '{hook}'}}}}")
        with (
            Process(
                [*THROTTLEWATCH, "serve", "--port", port], tmp_path / "serve.log", port=port, env=TOKENS, cwd=tmp_path
            ),
            behind_nginx(tmp_path, settings, "X-Forwarded-For $remote_addr", "127.0.0.1", limit) as (_, log_in),
            Process(follow, tmp_path / "follow.log", cwd=tmp_path) as follower,
            api(f"http://127.0.0.1:{port}") as client,
        ):
            wait_for(lambda: "Following" in follower.output(), "the follower")
            assert Counter(log_in("127.0.1.1") for _ in range(27)) == {200: 10, 429: 17}
            totals = "SELECT sum(requests), sum(rejected) FROM traffic"
            wait_for(lambda: (rows(client, totals)[0][0] or 0) >= 27, "the counts")
            assert rows(client, totals) == [[27, 17]]
            scraped = re.findall(r'service_rejections_total{service="(.*)"} (.*)', client.get("/metrics").text)
            assert dict(scraped) == {"shop": "12.0", "web": "5.0"}
            by_policy = rows(client, "SELECT service, policy, count() FROM rejections GROUP BY ALL ORDER BY ALL")
            assert by_policy == [["shop", "login", 12], ["web", "edge", 5]]
            wait_for(lambda: alerts, "the alert")
    assert {alert["labels"]["alertname"] for alert in alerts} == {"over-16"}
