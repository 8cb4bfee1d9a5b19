"""A PostgreSQL state that is shut down or says nothing, and a data directory that its scheduler has left."""

from tests.support.deployment import paused
from tests.support.pipeline import TOKENS, api
from tests.support.postgres import Postgres
from tests.support.relay import Relay
from throttlewatch.state.database import PostgresState
from throttlewatch.state.tables import leases

ADMIN = TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]
SILENCE = {"matchers": {"client": "acme"}, "duration": "1h", "reason": "load test"}


def test_postgresql_that_is_shut_down_and_then_one_that_is_cut_off(deployment):
    deployment.start_clickhouse()
    postgres = deployment.cleanup.enter_context(Postgres())
    relay = deployment.cleanup.enter_context(Relay(postgres.port))
    url = postgres.new_url().replace(f":{postgres.port}/", f":{relay.port}/")
    deployment.settings |= {"state": url}
    server = deployment.serve()

    def cut():
        relay.cut()
        deployment.hanging = ["audit", "election", "evaluation", "a delivery"]

    for strike, recover, client in ((postgres.shut_down, postgres.start, "first"), (cut, relay.reset, "second")):
        strike()
        assert deployment.post(server, deployment.refusals(101, client=client)).status_code == 200
        deployment.assert_blind(server, "state-unavailable", "`state` setting")
        recover()
        deployment.hanging = []
        assert deployment.await_notification("client-throttles")["labels"]["client"] == client
        deployment.assert_recovers(server, "state-unavailable")
        deployment.receiver.calls.clear()
    with api(server.url, ADMIN, verify=False) as admin:
        outages = admin.get("/api/alerts", params={"rule": "state-unavailable"}).json()
    assert [(one["notice"], one["status"]) for one in outages[-1]["deliveries"]] == [
        ("firing", "delivered"),
        ("resolved", "delivered"),
    ]


def test_a_standby_takes_over_from_a_paused_leader_which_then_repeats_nothing(deployment, postgres_url):
    deployment.start_clickhouse()
    deployment.settings["state"] = postgres_url
    ingest, leader, standby = (deployment.serve(part, ready=False) for part in ("ingest", "alerts", "alerts"))
    deployment.await_ready(standby)
    with paused(leader), PostgresState(postgres_url) as state:
        deployment.post(ingest, deployment.refusals(101, client="mallory")).raise_for_status()
        with state.writing() as db:  # The lease runs on PostgreSQL's clock.
            leases.renew(db, "scheduler", leases.token(db, "scheduler"), 0)
        deployment.await_notification("client-throttles")
    deployment.assert_recovers(standby)
    assert deployment.receiver.heard() == [("firing", "client-throttles")]
    assert "this one stands by" in leader.output()


def test_a_dashboard_takes_a_silence_only_while_a_scheduler_reads_its_state(deployment):
    deployment.start_clickhouse()
    scheduler, dashboard = deployment.serve("alerts", ready=False), deployment.serve("dashboard", ready=False)
    with api(dashboard.url, ADMIN, verify=False) as admin:
        assert admin.post("/api/silences", json=SILENCE).status_code == 201
        scheduler.kill()
        refused = admin.post("/api/silences", json=SILENCE)
        assert (refused.status_code, "no alert scheduler" in refused.text) == (400, True)
        assert len(admin.get("/api/silences").json()) == 1
