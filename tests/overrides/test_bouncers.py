"""CrowdSec's bouncer protocol."""

import json

import pytest
from fastapi.testclient import TestClient

from tests.support.built import debian_program
from tests.support.dashboard import dashboard
from tests.support.people import new_token
from tests.support.services import Process, wait_for
from throttlewatch.server import bouncers
from throttlewatch.server.wiring import listen, serving, url_of
from throttlewatch.state.tables import overrides


@pytest.fixture
def site(store, monkeypatch):
    monkeypatch.setattr(bouncers, "_FRESH_SECONDS", 0)
    with dashboard(store) as site:
        site.app.include_router(bouncers.router(site.alert_api.state, site.app.state.access))
        site.key = new_token(site, "edge", "bouncer")
        yield site


def block(site, duration="1h", **fields):
    asked = {"action": "block", "duration": duration, "reason": "a secret reason", **fields}
    site.admin.post("/api/overrides", json=asked).raise_for_status()
    with site.alert_api.state.reading() as db:
        return overrides.everything(db)[0].id


def get(site, path, key=None, **query):
    return site.anonymous.get(f"/v1/{path}", params=query, headers={"X-Api-Key": key or site.key})


def poll(site, key=None, **query):
    answer = get(site, "decisions/stream", key, **query).raise_for_status().json()
    return {each["value"]: each["duration"] for each in answer["new"]}, {each["value"] for each in answer["deleted"]}


def test_a_stream_gives_each_change_once_and_an_address_until_its_last_block_ends(site):
    shop = new_token(site, "shop-edge", "bouncer", service="shop")
    assert poll(site, startup="true") == ({}, set())
    block(site, "10m", ip="192.0.2.1")
    block(site, "1h", ip="192.0.2.1", service="shop")
    network, erased = block(site, ip="2001:db8::/64"), block(site, ip="192.0.2.9")
    block(site, client="acme")
    everywhere = {"192.0.2.1": "600s", "2001:db8::/64": "3600s", "192.0.2.9": "3600s"}
    assert poll(site) == (everywhere, set())
    assert poll(site) == ({}, set())
    assert poll(site, shop) == (everywhere | {"192.0.2.1": "3600s"}, set())
    assert poll(site, scopes="Range", scenarios_not_containing="ssh")[0].keys() == {"2001:db8::/64"}
    assert poll(site, origins="cscli,CAPI") == ({}, set())

    site.now += 600
    site.admin.delete(f"/api/overrides/{network}").raise_for_status()
    with site.alert_api.state.writing() as db:
        overrides.delete(db, [erased], site.app.state.access.sessions.now())
    assert poll(site) == poll(site, startup="true") == ({}, set(everywhere))
    assert poll(site, shop) == ({"192.0.2.1": "3000s"}, {"2001:db8::/64", "192.0.2.9"})

    site.app.include_router(bouncers.router(site.alert_api.state, site.app.state.access), prefix="/restarted")
    answer = site.anonymous.get("/restarted/v1/decisions/stream", headers={"X-Api-Key": site.key}).json()
    assert {each["value"] for each in answer["deleted"]} == {"192.0.2.1", "2001:db8::/64"}


def test_a_proxy_asks_about_one_address(site):
    block(site, ip="192.0.2.0/24")
    block(site, "5s", ip="203.0.113.7")
    [decision] = get(site, "decisions", ip="192.0.2.200").json()
    assert decision == {
        "id": 1,
        "origin": "throttlewatch",
        "type": "ban",
        "scope": "Range",
        "value": "192.0.2.0/24",
        "scenario": "throttlewatch/block",
        "duration": "3600s",
    }
    assert [each["scope"] for each in get(site, "decisions", ip="::ffff:203.0.113.7").json()] == ["Ip"]
    assert len(get(site, "decisions").json()) == 2
    assert len(get(site, "decisions", range="203.0.0.0/16", contains="false").json()) == 1
    for query in {"ip": "192.0.3.1"}, {"ip": "2001:db8::1"}, {"range": "192.0.0.0/16"}, {"scope": "Country"}:
        assert get(site, "decisions", **query).text == "null"
    assert get(site, "decisions", ip="nonsense").status_code == 400
    site.now += 5
    assert get(site, "decisions", ip="203.0.113.7").text == "null"


def test_only_a_bouncers_token_reads_decisions_and_it_reads_nothing_else(site):
    for key in ("wrong", "twt_wrong", "viewer-token", "ingest-token", new_token(site, "shop", "ingest")):
        assert get(site, "decisions/stream", key).status_code == get(site, "decisions", key).status_code == 403
    holder = TestClient(site.app, headers={"Authorization": f"Bearer {site.key}"})
    for path in ("/api/overrides", "/api/alerts", "/api/panels/summary", "/api/tokens", "/clickhouse?query=SELECT+1"):
        assert holder.get(path).status_code == 403, path
    assert site.anonymous.post("/login", data={"token": site.key}).status_code != 303
    assert site.anonymous.post("/v1/usage-metrics", headers={"X-Api-Key": site.key}).status_code == 201
    site.admin.delete("/api/tokens/edge").raise_for_status()
    site.now += 1
    assert get(site, "decisions").status_code == 403


def test_debians_bouncer_enforces_a_block_and_lifts_it_on_time(site, tmp_path):
    """It is the one that calls a script, and ours only writes down its arguments."""
    (script := tmp_path / "enforce").write_text('#!/bin/sh\necho "$1 $2 $3" >> calls\n')
    (calls := tmp_path / "calls").touch()
    script.chmod(0o700)
    block(site, "10m", ip="192.0.2.1")
    with listen("127.0.0.1", 0) as listener, serving(site.app, listener):
        config = {"bin_path": str(script), "api_url": url_of(listener), "api_key": site.key, "piddir": str(tmp_path)}
        config |= {"update_frequency": "200ms", "daemonize": False, "log_mode": "stdout", "log_level": "info"}
        (tmp_path / "bouncer.yaml").write_text(json.dumps(config | {"prometheus": {"enabled": False}}))
        command = [debian_program("crowdsec-custom-bouncer"), "-c", "bouncer.yaml"]
        with Process(command, tmp_path / "log", cwd=tmp_path) as bouncer:
            wait_for(lambda: "add 192.0.2.1" in calls.read_text(), "the first block")
            block(site, ip="2001:db8::/48")
            wait_for(lambda: "add 2001:db8::/48" in calls.read_text(), "the second block")
            site.now += 600
            wait_for(lambda: "del" in calls.read_text(), "the first block's end")
    assert calls.read_text().splitlines() == ["add 192.0.2.1 600", "add 2001:db8::/48 3600", "del 192.0.2.1 0"]
    assert "level=error" not in bouncer.output()
