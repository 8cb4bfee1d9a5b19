"""What is recorded, who may read it, and where it is sent."""

import socket

import pytest
from pydantic import ValidationError

from tests.support.alerting import Hook
from tests.support.attack import attack
from tests.support.people import audited, logged_in, script
from throttlewatch.analytics.admin.audit_copy import copy_audit
from throttlewatch.server.settings import Settings

SILENCE = {"matchers": {"client": "<b>acme"}, "duration": "90m", "reason": "<script>"}


@pytest.fixture
def hook():
    with Hook() as hook:
        yield hook


@pytest.fixture
def syslog():
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.settimeout(30)
        yield listener


@pytest.fixture
def site_settings(hook, syslog):
    receivers = {
        "siem": {"webhook": hook.url},
        "syslog": {"syslog": f"udp://127.0.0.1:{syslog.getsockname()[1]}"},
        "chat": {"apprise": hook.url.replace("http", "json") + "/chat"},
    }
    return {
        "receivers": receivers,
        "routes": [{"to": []}],
        "audit": {"to": [*receivers], "actions": ["login", "silence"]},
    }


def test_each_action_is_recorded_under_the_authenticated_name(site):
    site.write(attack())
    site.evaluate()
    [alert] = [alert for alert in site.alert_api.firing() if alert.rule == "client-throttles"]
    ann, url = script(site, "ann", "responder"), f"/api/alerts/{alert.id}/acknowledge"
    acknowledged = ann.post(url, json={"by": "bob", "note": "on it"}).json()
    assert (acknowledged["acknowledged_by"], acknowledged["acknowledged_note"]) == ("ann", "on it")
    assert ann.delete(url).json()["acknowledged_at"] is None
    assert ann.delete(url).json() == {"detail": "this alert is not acknowledged"}
    acknowledged = site.admin.post(url, json={"by": "bob"}).json()
    assert (acknowledged["acknowledged_by"], acknowledged["acknowledged_note"]) == ("bob", "")
    ann.delete(f"/api/silences/{ann.post('/api/silences', json=SILENCE).json()['id']}")
    ann.post("/api/sql", content="SELECT 1")
    site.viewer.get("/panels/result", params={"sql": "DROP TABLE rejections"})
    ann.post("/clickhouse", content="SELECT 2")
    ann.get("/api/sql.csv", params={"sql": "SELECT 3"})
    ann.get("/api/offenders.csv?by=ip")
    ann.get("/api/panels/offenders")
    about = "rule=client-throttles, client=guesser"
    assert [sentence for (sentence,) in audited(site, "sentence")][1:] == [
        f"ann acknowledged the alert {about}: on it",
        f"ann undid the acknowledgement {about}",
        f"admin (as bob) acknowledged the alert {about}",
        f"ann silenced client=<b>acme until {site.alert_api.silences(True)[0].created_at:%F}T13:40:00Z: <script>",
        "ann ended the silence client=<b>acme",
        "ann ran a query: SELECT 1",
        "viewer ran a query: DROP TABLE rejections",
        "ann ran a query: SELECT 2",
        "ann ran a query: SELECT 3",
        "ann exported: /api/sql.csv?sql=SELECT 3",
        "ann exported: /api/offenders.csv?by=ip",
    ]
    page = site.admin.get("/panels/audit").text
    assert f'href="/alerts/{alert.id}"' in page
    assert "name=guesser" in page
    assert ("<b>acme" in page, "<script>" in page, "&lt;script&gt;" in page) == (False, False, True)
    assert "SELECT" not in site.viewer.get("/api/panels/silences").text


def test_pages_of_entries_made_at_one_moment_leave_none_out(site):
    for number in range(5):
        site.admin.post("/api/silences", json=SILENCE | {"reason": str(number)})
    seen, before = [], ""
    while before is not None:
        answer = site.admin.get("/api/panels/audit", params={"limit": 2, "before": before}).json()
        seen, before = seen + [row["detail"] for row in answer["rows"]], answer["older"]
    assert seen == list("43210")
    site.admin.post("/api/silences", json=SILENCE | {"by": "Robert", "reason": "100% sure"})
    for query in {"q": "rob"}, {"actor": "rob"}, {"q": "0% SURE"}:
        assert len(audited(site, "id", **query)) == 1
    assert audited(site, "id", actor="ann") == audited(site, "id", to="2020-01-01") == []


def test_only_admins_sql_reads_it(site):
    responder = script(site, "ann", "responder")
    for _ in range(2):
        copy_audit(site.alert_api.state, site.store)
    sql = "SELECT actor, action, labels['name'] FROM audit"
    assert site.admin.post("/api/sql", content=sql).json()["rows"] == [["admin", "create-token", "ann"]]
    assert site.admin.post("/clickhouse", content=sql).text == "admin\tcreate-token\tann\n"
    assert "audit" in site.admin.get("/api/panels/schema").json()["tables"]
    for client in (site.viewer, responder):
        for table in ("audit", "audit_entries"):
            assert f"no table {table}" in client.post("/api/sql", content=f"SELECT * FROM {table}").text
            assert f"no table {table}" in client.post("/clickhouse", content=f"SELECT * FROM {table}").text
        assert "audit" not in client.post("/api/sql", content="SHOW TABLES").text
        assert "audit" not in client.get("/api/panels/schema").json()["tables"]


def test_the_chosen_entries_reach_each_receiver_once_even_after_a_failure(site, hook, syslog):
    logged_in(site, "viewer-token")
    site.viewer.get("/api/offenders.csv")
    site.admin.post("/api/silences", json=SILENCE | {"reason": "@channel a=b\n"})
    hook.answers = [(503, {})]
    for _ in range(3):
        site.evaluate()
        for name in site.settings.receivers:
            site.deliver(name)
        site.now += 5
    [refused, taken] = [call for call in hook.calls if call.path == "/"]
    assert (refused.body, refused.headers["Idempotency-Key"]) == (taken.body, taken.headers["Idempotency-Key"])
    assert [(entry["actor"], entry["action"]) for entry in taken.json["entries"]] == [
        ("viewer", "login"),
        ("admin", "silence"),
    ]
    [chat] = [call.json["message"] for call in hook.calls if call.path == "/chat"]
    assert ("viewer logged in with the shared token" in chat, "@channel" in chat, "<b>" in chat) == (True, False, False)
    login, silence = (syslog.recv(9999).decode() for _ in range(2))
    assert "|audit-login|" in login
    assert "suser=viewer spriv=viewer" in login
    assert silence.endswith(r"@channel a\=b\n")


@pytest.mark.parametrize(
    ("audit", "cause"),
    [({"to": "seim"}, "no receiver is named seim"), ({"to": "am"}, "only alerts"), ({"actions": "logins"}, "'login'")],
)
def test_a_route_that_would_send_nothing_is_refused(audit, cause):
    with pytest.raises(ValidationError, match=cause):
        Settings(receivers={"am": {"alertmanager": "http://127.0.0.1:9093"}}, audit=audit)
