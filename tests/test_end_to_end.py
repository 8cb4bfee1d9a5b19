"""Real requests to a real application, through each transport, to SQL, the page and a webhook."""

import json
import time
from collections import Counter

import httpx
import pytest
import slowapi.errors
import slowapi.util
from fastapi import FastAPI, Request

from tests.support.browser import settled
from tests.support.pipeline import TOKENS, api, rows, run, webhook
from tests.support.services import THROTTLEWATCH, Process, wait_for
from tests.support.variants import long
from throttlewatch.limiter import Limiter, RateLimitMiddleware
from throttlewatch.server.wiring import listen, serving, url_of

POLICIES = """
service: shop
events: {events}
trusted_proxies: [127.0.0.1]
policies: {policies}
"""
OURS = "{login: {match: {path: /login}, algorithm: fixed_window, limit: 10/minute, key: ip}}"


def with_slowapi():
    app = FastAPI()
    app.state.limiter = theirs = slowapi.Limiter(key_func=slowapi.util.get_remote_address)
    app.add_exception_handler(slowapi.errors.RateLimitExceeded, slowapi._rate_limit_exceeded_handler)

    @app.post("/login")
    @theirs.limit("10/hour")
    def login(request: Request):
        return "welcome"

    return app


def with_no_limiter():
    app = FastAPI()
    app.post("/login")(lambda: "welcome")
    return app


def attack(policy_file, app):
    """Six minutes, on the limiter's clock, of 40 guesses and 5 ordinary logins each. Returns the statuses."""
    start = time.time() // 60 * 60 - 7 * 60
    now, statuses = start, Counter()
    with Limiter.from_file(policy_file, clock=lambda: now) as limiter, listen("127.0.0.1", 0) as listener:
        app.add_middleware(RateLimitMiddleware, limiter=limiter)
        with serving(app, listener), httpx.Client(base_url=url_of(listener), trust_env=False) as client:
            for minute in range(6):
                for second, ip in enumerate(["203.0.113.7"] * 40 + [f"192.0.2.{n}" for n in range(5)]):
                    now = start + 60 * minute + second
                    statuses[client.post("/login", headers={"X-Forwarded-For": ip}).status_code] += 1
            now = time.time()
    return statuses


def tiles(page):
    """The overview's requests, rejections, rate, throttled clients and alerts."""
    return page.locator(".tile .value").all_inner_texts()


@pytest.mark.parametrize(
    ("transport", "app", "policy", "refused", "rate"),
    [
        ("kafka", with_no_limiter, "login", 180, "66.7%"),
        *long(("http", with_no_limiter, "login", 180, "66.7%")),
        *long(("http", with_slowapi, "application", 230, "85.2%")),
    ],
)
def test_counts_are_exact_and_both_alerts_page(
    transport, app, policy, refused, rate, tmp_path, request, monkeypatch, browser
):
    port = browser.port
    url = f"http://127.0.0.1:{port}"
    events = request.getfixturevalue("kafka_url") if transport == "kafka" else url
    monkeypatch.setenv("THROTTLEWATCH_INGEST_TOKEN", TOKENS["THROTTLEWATCH_INGEST_TOKEN"])
    (tmp_path / "limits.yaml").write_text(POLICIES.format(events=events, policies=OURS if policy == "login" else "{}"))
    with webhook() as (hook, alerts):
        settings = {"receivers": {"soc": {"webhook": hook}}, **({"kafka": events} if transport == "kafka" else {})}
        (tmp_path / "throttlewatch.yaml").write_text(json.dumps(settings))
        command = [*THROTTLEWATCH, "serve", "--port", port]
        with (
            Process(command, tmp_path / "serve.log", port=port, env=TOKENS, cwd=tmp_path) as server,
            api(url) as client,
        ):
            wait_for(lambda: client.get("/readyz").is_success, "the topic to take events")
            assert attack(tmp_path / "limits.yaml", app()) == {200: 270 - refused, 429: refused}

            wait_for(lambda: rows(client, "SELECT count() FROM heartbeats WHERE final") == [[1]], "the last event")
            assert rows(client, "SELECT sum(requests), sum(rejected) FROM traffic") == [[270, refused]]
            assert client.get("/api/panels/customer-limits?client=203.0.113.7").json()["unreported"] == []
            offenders = run(
                "sql", "SELECT client, count() n FROM rejections GROUP BY 1", "--format", "json", cwd=tmp_path
            )
            assert json.loads(offenders.stdout) == [{"client": "203.0.113.7", "n": refused}]

            wait_for(lambda: len({alert["labels"]["alertname"] for alert in alerts}) >= 2, "both alerts")
            paged = {alert["labels"]["alertname"]: alert["labels"] for alert in alerts}
            assert paged.keys() == {"sustained-429-rate", "client-throttles"}
            assert paged["sustained-429-rate"].items() >= {"service": "shop", "policy": policy}.items()
            assert paged["client-throttles"]["client"] == "203.0.113.7"

            link = f"{url}/login#token={TOKENS['THROTTLEWATCH_VIEWER_TOKEN']}"
            with browser.visit(link) as page:
                assert tiles(page) == ["270", str(refused), rate, "1", "2"]
                assert "203.0.113.7" in page.get_by_role("region", name="Top clients").inner_text()

            assert server.stop() == 0
            assert "Traceback" not in server.output()


@pytest.mark.long
def test_a_real_log_gives_its_known_values_on_the_pages(access_log, tmp_path, browser):
    (tmp_path / "limits.yaml").write_text("policies: {all: {algorithm: fixed_window, limit: 10/minute, key: ip}}")
    run("replay", access_log, "--policy", "limits.yaml", cwd=tmp_path)
    port = browser.port
    link = f"http://127.0.0.1:{port}/login#token={TOKENS['THROTTLEWATCH_VIEWER_TOKEN']}"
    with (
        Process([*THROTTLEWATCH, "serve", "--port", port], tmp_path / "log", port=port, env=TOKENS, cwd=tmp_path),
        browser.visit(link) as page,
    ):
        assert tiles(page) == ["4,775", "1,722", "36.1%", "30", "7"]
        assert "303" in page.get_by_role("region", name="Top addresses").locator("tbody tr").first.inner_text()

        page.goto("/tuning")
        slider = settled(page).get_by_role("slider")
        slider.press("Home")
        for _ in range(7):
            slider.press("ArrowRight")
        for _ in range(2):
            assert settled(page).locator("output").inner_text() == "A limit of 10 would touch 30 of 881 keys."
            page.reload()
