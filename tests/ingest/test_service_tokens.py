"""Named ingest tokens, which may be kept to one service."""

from contextlib import closing

import msgspec
import pytest
from fastapi import Depends

from tests.support.commands import command
from tests.support.dashboard import dashboard
from tests.support.events import rejection, snapshot
from tests.support.people import audited, new_token
from tests.support.services import wait_for
from throttlewatch.analytics.writing.probes import probe_line
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import encode_lines
from throttlewatch.events.delivery import open_sink
from throttlewatch.events.overrides import FEED_PATH, FeedReport
from throttlewatch.ingest.intake import Intake
from throttlewatch.server import override_feed
from throttlewatch.server.wiring import listen, serving, url_of


@pytest.fixture
def site(store):
    with dashboard(store) as site, closing(Intake(EventWriter(store))) as intake:
        access = site.app.state.access
        site.app.include_router(intake.router, dependencies=[Depends(access.require("ingest"))])
        site.app.include_router(override_feed.router(site.alert_api.state, access, site.clock))
        site.staging = new_token(site, "staging-web", "ingest", service="staging")
        yield site


def ask(site, token, path, body=None):
    headers = {"Authorization": f"Bearer {token}"}
    return site.anonymous.request("GET" if body is None else "POST", path, content=body, headers=headers)


def stored(site):
    return dict(site.store.query("SELECT service, count() FROM rejections GROUP BY service"))


def test_it_writes_only_its_own_service_s_events_and_a_mixed_post_is_refused_whole(site):
    own = encode_lines([rejection(service="staging")])
    for other in (encode_lines([rejection()]), encode_lines([snapshot(service="Staging")]), probe_line("http")):
        answer = ask(site, site.staging, "/api/events", own + other)
        assert (answer.status_code, "is for the service staging, and not for" in answer.text) == (403, True)
    assert stored(site) == {}
    assert ask(site, site.staging, "/api/events", own + b"bad\n").json()["accepted"] == 1
    for token in ("ingest-token", new_token(site, "collector", "ingest")):
        ask(site, token, "/api/events", encode_lines([rejection(), rejection(service="staging")])).raise_for_status()
    assert stored(site) == {"shop": 2, "staging": 3}


def test_it_reads_only_the_overrides_that_hold_for_its_service_and_nothing_else(site):
    for service, ip in {"": "192.0.2.1", "staging": "192.0.2.2", "shop": "192.0.2.3"}.items():
        block = {"action": "block", "ip": ip, "service": service, "duration": "1h", "reason": "bots"}
        site.admin.post("/api/overrides", json=block).raise_for_status()

    def report(token, service, proxy):
        body = msgspec.json.encode(FeedReport(service, service, "web", 7, "", [proxy]))
        return ask(site, token, FEED_PATH, body).status_code

    assert [report("ingest-token", "shop", "10.1.0.0/16"), report(site.staging, "staging", "10.2.0.0/16")] == [204, 204]
    assert report(site.staging, "shop", "10.3.0.0/16") == 403
    feed = ask(site, site.staging, f"{FEED_PATH}?service=staging").json()
    assert {each["ip"] for each in feed["added"]} == {"192.0.2.1", "192.0.2.2"}
    assert ask(site, site.staging, "/api/blocks.txt").text.split() == ["192.0.2.1", "192.0.2.2"]
    for_nginx = ask(site, site.staging, "/api/blocks.conf").text
    assert [text in for_nginx for text in ("192.0.2.2", "10.2.0.0", "192.0.2.3", "10.1.0.0")] == [
        True,
        True,
        False,
        False,
    ]
    others = [f"{path}?service=shop" for path in (FEED_PATH, "/api/blocks.txt", "/api/blocks.conf")]
    for path in [*others, f"{FEED_PATH}?service=", "/api/overrides", "/api/panels/events", "/"]:
        assert ask(site, site.staging, path).status_code == 403, path
    assert site.anonymous.post("/clickhouse", content="SELECT 1", auth=("", site.staging)).status_code == 403
    assert site.anonymous.post("/login", data={"token": site.staging}).status_code == 401


def test_it_is_made_listed_and_revoked_and_waits_out_an_outage_of_the_state(site):
    def status(token):
        site.now += 1
        return ask(site, token, "/api/events", b"").status_code

    def tokens(*arguments):
        return command("tokens", *arguments, "--data", site.store.data).stdout

    shop = tokens("create", "shop-web", "--role", "ingest", "--service", "shop").strip()
    assert "staging" in tokens("list").partition("staging-web")[2]
    assert "ingest for <bdi>shop" in site.admin.get("/panels/tokens").text
    assert ("admin gave the role ingest to the new token name=staging-web, service=staging",) in audited(
        site, "sentence"
    )
    assert status(shop) == status(site.staging) == 200
    tokens("revoke", "shop-web")
    assert (status(shop), status(site.staging)) == (401, 200)
    (site.store.data / "alerts.sqlite").write_bytes(b"damaged" * 1000)
    assert [status(token) for token in (shop, site.staging, "ingest-token")] == [503, 503, 200]


def test_two_services_on_one_host_do_not_hold_each_other_up_and_the_right_token_finds_the_spool(site, monkeypatch):
    def sink_with(token, service):
        monkeypatch.setenv("THROTTLEWATCH_INGEST_TOKEN", token)
        return closing(open_sink(url_of(listener), service))

    with listen("127.0.0.1", 0) as listener, serving(site.app, listener):
        with sink_with(site.staging, "shop") as shop:  # By mistake.
            shop.send([rejection()])
        with sink_with(site.staging, "staging") as staging:
            staging.send([rejection(service="staging")])
            assert staging.wait_delivered(60)
        assert stored(site) == {"staging": 1}
        with sink_with(new_token(site, "new", "ingest", service="shop"), "shop"):
            wait_for(lambda: stored(site) == {"staging": 1, "shop": 1}, "the spooled event")
