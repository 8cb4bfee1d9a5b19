"""ClickHouse as people run it: by URL, behind a balancer, with replicas, and with an account's grants."""

import base64
import tempfile
from urllib.parse import urlsplit

import httpx
import pytest
import urllib3

from tests.support.alerting import Hook
from tests.support.events import rejection
from throttlewatch import ThrottlewatchError
from throttlewatch.analytics.engine.store import ConnectionLost, EventStore, StoreError, StoreUnavailable
from throttlewatch.analytics.writing.maintenance import delete_rows
from throttlewatch.analytics.writing.probes import probe_line
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.times import to_time


def test_options_on_the_url_reach_the_driver_or_every_statement(tmp_path, clickhouse_url):
    options = "select_sequential_consistency=1&max_threads=3&connect_timeout=7&compress=false"
    with EventStore(tmp_path, f"{clickhouse_url}?{options}") as store:
        assert store.query("SELECT getSetting('select_sequential_consistency'), getSetting('max_threads')") == [(1, 3)]
        assert store.call(lambda client: client.timeout.connect_timeout) == 7
        assert EventWriter(store).write_events([rejection()], "live").stored == 1


@pytest.mark.parametrize("option", ["max_thread=3", "max_threads=many", "connect_timeout=soon", "password=x"])
def test_a_wrong_option_is_named(tmp_path, clickhouse_url, option):
    with EventStore(tmp_path, f"{clickhouse_url}?{option}") as store, pytest.raises(ThrottlewatchError) as raised:
        store.value("SELECT 1")
    assert any(word in str(raised.value) for word in option.split("="))
    assert not isinstance(raised.value, StoreUnavailable)


def test_https_means_tls_on_any_port(tmp_path):
    with Hook() as plain, EventStore(tmp_path, plain.url.replace("http://", "https://ann:hunter2@")) as store:
        with pytest.raises(StoreUnavailable, match="SSL"):
            store.value("SELECT 1")
        assert plain.calls == []


def test_a_guest_of_the_embedded_engine_goes_through_no_proxy(tmp_path, monkeypatch):
    with Hook() as proxy, EventStore(tmp_path) as owner, EventStore(tmp_path) as guest:
        monkeypatch.setenv("http_proxy", proxy.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert (owner.value("SELECT 1"), guest.value("SELECT 1"), proxy.calls) == (1, 1, [])


@pytest.mark.parametrize(
    ("status", "code", "kind"),
    [
        *((status, None, ConnectionLost) for status in (408, 500, 502, 503, 504, 524)),
        (500, 319, ConnectionLost),
        (500, 252, StoreUnavailable),
        (400, 62, StoreError),
    ],
)
def test_only_clickhouse_s_own_answer_tells_how_an_insert_ended(server_store, status, code, kind):
    with Hook() as balancer:
        balancer.answers = [(status, {"X-ClickHouse-Exception-Code": str(code)} if code else {})] * 3
        _answer_from(balancer, server_store)
        with pytest.raises(StoreError) as raised:
            server_store.insert("migrations", b'{"version": 1}')
        assert (raised.type, len(balancer.calls)) == (kind, 1)


def test_a_statement_is_repeated_while_a_replica_is_not_ready(server_store):
    with Hook() as replica:
        replica.answers = [(500, {"X-ClickHouse-Exception-Code": code}) for code in ("286", "289", "517")]
        _answer_from(replica, server_store)
        server_store.insert("migrations", b'{"version": 1}')
        assert len(replica.calls) == 4


def test_a_block_that_equals_an_earlier_one_is_stored(server_store):
    counts = "SELECT (SELECT count() FROM log_pieces), toUnixTimestamp64Milli(max(stored_at)) FROM probes"
    seen = []
    for _ in range(2):
        server_store.insert("log_pieces", b'{"log": "a"}')
        EventWriter(server_store).write_lines(probe_line("http"), "live", "a probe")
        seen += server_store.query(counts)
        delete_rows(server_store, "log_pieces", "log = 'a'")
    assert (seen[0][0], seen[1][0], seen[1][1] > seen[0][1]) == (1, 1, True)


def test_the_stand_in_skips_such_a_block_as_a_replicated_table_does(clickhouse_url, tmp_path):
    with EventStore(tmp_path, f"{clickhouse_url}?deduplicate_insert=enable") as store:
        stamps = set()
        for _ in range(2):
            store.insert("log_pieces", b'{"log": "a"}')
            EventWriter(store).write_lines(probe_line("http"), "live", "a probe")
            stamps.add(store.value("SELECT max(stored_at) FROM probes"))
        assert (store.value("SELECT count() FROM log_pieces"), len(stamps)) == (1, 1)


def test_parameters_may_be_longer_than_a_server_s_limit_on_a_field(server_store):
    names = [f"{{n:UInt8}} it's \\ %s é {number:0250}" for number in range(1000)]
    found = server_store.query("SELECT {names:Array(String)}, {n:UInt8}, '%'", {"names": names, "n": 7})
    assert found == [(names, 7, "%")]


def _answer_from(other, store):
    """Sends the requests of the store's one connection to `other` from now on."""
    with store.client() as client:

        class Detour(urllib3.PoolManager):
            def request(self, method, url, **options):
                return super().request(method, f"{other.url}/?{urlsplit(url).query}", **options)

        client.http = Detour()


def test_storing_needs_no_temporary_directory_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with EventStore(tmp_path / "data") as owner, EventStore(tmp_path / "data") as guest:
        for store in (owner, guest):
            assert EventWriter(store).write_events([rejection()], "live").stored == 1
            store.insert("pipeline_health", b'{"kind": "gap", "ts": "2100-01-01 00:00:00"}')
        assert owner.query("SELECT count(), (SELECT count() FROM pipeline_health) FROM rejections") == [(2, 2)]
        assert list((owner.engine_directory / "tmp").iterdir()) == []
    (owner.engine_directory / "tmp" / "tmp_of_a_crash").touch()
    with EventStore(tmp_path / "data") as store:
        store.value("SELECT 1")
        assert list((store.engine_directory / "tmp").iterdir()) == []


def test_the_http_interface_behaves_as_clickhouse_documents(clickhouse_server):
    server = urlsplit(clickhouse_server)
    key = {"X-ClickHouse-User": server.username, "X-ClickHouse-Key": server.password}
    with httpx.Client(base_url=f"{server.scheme}://{server.hostname}:{server.port}", trust_env=False) as http:

        def ask(body="", headers=key, method="POST", **options):
            answer = http.request(method, "/", params=options, content=body, headers=headers)
            return answer.status_code, answer.headers.get("X-ClickHouse-Exception-Code", answer.text)

        assert (http.get("/ping").text, http.get("/").text) == ("Ok.\n", "Ok.\n")
        assert ask(method="GET", query="SELECT 1") == ask("1", query="SELECT") == (200, "1\n")
        assert ask("SELECT 1", {}, user=server.username, password=server.password) == (200, "1\n")
        basic = base64.b64encode(f"{server.username}:wrong".encode()).decode()
        assert ask("SELECT 1", {"Authorization": f"Basic {basic}"}) == (403, "516")
        assert ask(method="GET", query="CREATE DATABASE never") == (500, "164")
        assert (ask("SELECT ("), ask("SELECT * FROM nope"), ask("SELECT 1", nope=1)) == (
            (400, "62"),
            (404, "60"),
            (404, "115"),
        )
        assert ask("SELECT {a:String}, getSetting('max_threads')", param_a="x\\ty", max_threads=3) == (
            200,
            "x\\ty\t3\n",
        )
        assert ask("SELECT 'a'", default_format="CSV") == ask("SELECT 'a'", key | {"X-ClickHouse-Format": "CSV"})
        assert ask("SELECT currentDatabase()", key | {"X-ClickHouse-Database": "system"}) == (200, "system\n")
        form = http.post("/", headers=key, files={"query": (None, "SELECT {a:String}"), "param_a": (None, "é\r")})
        assert form.text == "é\\r\n"
        answer = http.post("/", params={"query_id": "mine"}, content="SELECT 1 FORMAT JSON", headers=key)
        assert (answer.headers["X-ClickHouse-Query-Id"], answer.headers["X-ClickHouse-Format"]) == ("mine", "JSON")


def test_a_time_beside_a_long_parameter_reaches_a_server_whole(server_store):
    sql = "SELECT toUnixTimestamp64Milli({at:DateTime64(3, 'UTC')}), length({text:String})"
    assert server_store.query(sql, {"at": to_time(1_800_000_000_123), "text": "x" * 999}) == [(1_800_000_000_123, 999)]
