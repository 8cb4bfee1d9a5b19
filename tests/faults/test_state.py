"""A PostgreSQL state that is shut down or says nothing, and a data directory that its scheduler has left."""

from tests.support.pipeline import TOKENS, api
from tests.support.postgres import Postgres
from tests.support.relay import Relay
from tests.support.services import wait_for

ADMIN = TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]
SILENCE = {"matchers": {"client": "acme"}, "duration": "1h", "reason": "load test"}


def test_postgresql_that_is_shut_down_and_then_one_that_is_cut_off(deployment, clickhouse_url):
    postgres = deployment.cleanup.enter_context(Postgres())
    relay = deployment.cleanup.enter_context(Relay(postgres.port))
    url = postgres.new_url().replace(f":{postgres.port}/", f":{relay.port}/")
    deployment.settings |= {"clickhouse": clickhouse_url, "state": url}
    server = deployment.serve()

    for strike, recover, client in ((postgres.shut_down, postgres.start, "first"), (relay.cut, relay.mend, "second")):
        strike()
        assert deployment.post(server, deployment.refusals(101, client=client)).status_code == 200
        deployment.assert_blind(server, "state-unavailable", "`state` setting")
        recover()
        assert deployment.await_notification("client-throttles")["labels"]["client"] == client
        deployment.assert_recovers(server, "state-unavailable")
        deployment.receiver.calls.clear()
    with api(server.url, ADMIN) as admin:
        outages = wait_for(lambda: admin.get("/api/alerts", params={"rule": "state-unavailable"}).json())
    assert [(one["notice"], one["status"]) for one in outages[-1]["deliveries"]] == [
        ("firing", "delivered"),
        ("resolved", "delivered"),
    ]


def test_a_dashboard_takes_a_silence_only_while_a_scheduler_reads_its_state(deployment, clickhouse_url):
    deployment.settings["clickhouse"] = clickhouse_url
    scheduler, dashboard = deployment.serve("alerts", ready=False), deployment.serve("dashboard", ready=False)
    with api(dashboard.url, ADMIN) as admin:
        assert admin.post("/api/silences", json=SILENCE).status_code == 201
        scheduler.kill()
        refused = admin.post("/api/silences", json=SILENCE)
        assert (refused.status_code, "no alert scheduler" in refused.text) == (400, True)
        assert len(admin.get("/api/silences").json()) == 1
