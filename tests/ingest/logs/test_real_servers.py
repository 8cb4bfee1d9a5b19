"""Lines that the real programs write, as they lie on disk."""

import socket
import time
from collections import Counter

import pytest

from tests.support import log_writers as real
from tests.support.log_writers import AGENT, CALLER, RSYSLOG_TEMPLATES
from tests.support.logs import access, empty, import_log, totals
from tests.support.services import wait_for
from tests.support.variants import long
from throttlewatch.ingest.logs.reader import LogReader

WITH_ROLLUPS = True
PEER, TRUSTED = "127.0.0.1", {"trusted_proxies": ["127.0.0.0/8"]}
TIME, REST = "[$time_local]", '"$request" $status $body_bytes_sent "$http_referer" "$http_user_agent"'
XFF, USUAL = "$http_x_forwarded_for", f"$remote_addr - $remote_user {TIME} {REST}"
FORWARDED = {
    "main": f'{USUAL} "{XFF}"',
    "later": f'{USUAL} $request_time "$host" "{XFF}" $upstream_addr',
    "named": f'{USUAL} rt=$request_time server="$server_addr" xff="{XFF}"',
    "bare": f"{USUAL} $proxy_add_x_forwarded_for $request_time",
    "first": f"{XFF} {USUAL}",
    "quoted_first": f'"{XFF}" {USUAL}',
    "second": f"$remote_addr ({XFF}) - $remote_user {TIME} {REST}",
    "bracketed": f"$remote_addr - [{XFF}] - $remote_user {TIME} {REST}",
    "as_identity": f"$remote_addr {XFF} $remote_user {TIME} {REST}",
    "after_user": f'$remote_addr - $remote_user "{XFF}" {TIME} {REST}',
    "before_request": f'$remote_addr - $remote_user {TIME} "{XFF}" {REST}',
}
INGRESS = (
    f"{USUAL} $request_length $request_time [default-shop-80] [] $upstream_addr $upstream_response_length "
    "$upstream_response_time $upstream_status $request_id"
)
JSON = (
    '{"time":"$time_iso8601","remote_addr":"$remote_addr","request":"$request","status":$status,'
    f'"http_x_forwarded_for":"{XFF}","http_user_agent":"$http_user_agent","limit_req_status":"$limit_req_status"}}'
)
NESTED = '{"at":$msec,"peer":{"ip":"$remote_addr"},"http":{"verb":"$request_method","url":"$uri","code":"$status"}}'


@pytest.fixture(scope="module")
def upstream():
    with real.backend() as port:
        yield port


@pytest.fixture(scope="module")
def nginx_logs(tmp_path_factory, upstream):
    directory = tmp_path_factory.mktemp("nginx")
    formats = {name: f"'{text}'" for name, text in {**FORWARDED, "ingress": INGRESS}.items()}
    formats |= {"json": f"escape=json '{JSON}'", "nested": f"escape=json '{NESTED}'"}
    with real.rsyslog(directory) as port:
        syslog = f"syslog:server=127.0.0.1:{port},facility=local0"
        more = f"error_log error.log; error_log stream.log; error_log {syslog}; access_log {syslog} main;"
        more += "".join(f"access_log {name}.log {name};" for name in formats) + "access_log stream.log ingress;"
        real.nginx(directory, upstream, formats, more)
        wait_for_syslog(directory, "/users/5", 2)
    return directory


def wait_for_syslog(directory, text, count=1):
    files = [directory / f"{name}.syslog" for name in RSYSLOG_TEMPLATES]
    wait_for(lambda: all(file.exists() and file.read_text().count(text) >= count for file in files), "rsyslog")


def entries(path, **options):
    reader = LogReader(path, **options)
    found = [entry for batch in reader.requests() for entry in batch]
    assert reader.unreadable.first == []
    return found


def rejections(store, columns="policy, client"):
    return Counter(store.query(f"SELECT {columns} FROM rejections"))


def imported(store, *paths, **options):
    empty(store)
    for path in paths:
        assert import_log(store, path, zone=None, **options).reader.unreadable.first == []
    assert store.value("SELECT max(abs(now() - toDateTime(ts))) FROM rejections") < 3000
    return totals(store)


@pytest.mark.parametrize("layout", FORWARDED)
def test_nginxs_forwarded_address_is_found_wherever_it_stands(nginx_logs, layout):
    found = entries(nginx_logs / f"{layout}.log")
    assert [entry.status for entry in found] == [429, 200, 200, 503, 503, 503, 503]
    callers = {(entry.ip, entry.forwarded_for.split(",")[0], entry.user, entry.user_agent) for entry in found}
    assert callers == {(PEER, CALLER, "", AGENT)}


@pytest.mark.parametrize("order", ["main error", *long("error main", "json error", "error json")])
def test_nginxs_two_logs_give_the_forwarded_caller_in_either_order(store, nginx_logs, order):
    assert imported(store, *(nginx_logs / f"{name}.log" for name in order.split()), **TRUSTED) == (7, 5)
    assert rejections(store, "policy, client, user_agent, status") == {
        ("shop", CALLER, AGENT, 503): 4,
        ("access-log", CALLER, AGENT, 429): 1,
    }


def test_both_of_nginxs_logs_in_one_stream(store, nginx_logs):
    job = import_log(store, nginx_logs / "stream.log", zone=None)
    assert (job.counts.requests, job.counts.refused) == totals(store) == (7, 5)
    assert rejections(store, "policy, length(request_id)") == {("shop", 32): 4, ("access-log", 32): 1}
    for name in ("stream", "ingress", "error"):
        import_log(store, nginx_logs / f"{name}.log", zone=None)
    assert totals(store) == (7, 5)


@pytest.mark.parametrize("template", [RSYSLOG_TEMPLATES[0], *long(*RSYSLOG_TEMPLATES[1:])])
def test_nginx_through_rsyslog_is_the_plain_logs(store, nginx_logs, template):
    assert imported(store, nginx_logs / f"{template}.syslog", **TRUSTED) == (7, 5)
    assert rejections(store) == {("shop", CALLER): 4, ("access-log", CALLER): 1}
    assert import_log(store, nginx_logs / "main.log", zone=None, **TRUSTED).known == 7


def test_nginxs_json_by_its_preset_and_by_a_field_map(store, nginx_logs):
    assert imported(store, nginx_logs / "json.log") == (7, 5)
    fields = {"time": "at", "ip": "peer.ip", "method": "http.verb", "path": "http.url", "status": "http.code"}
    assert imported(store, nginx_logs / "nested.log", fields=fields, statuses=(503,)) == (7, 4)
    assert rejections(store, "client, method, endpoint") == {(PEER, "GET", "/users/{id}"): 4}


def test_what_rsyslog_folds_counts_as_often_as_it_came(store, tmp_path):
    with real.rsyslog(tmp_path) as port, socket.socket(type=socket.SOCK_DGRAM) as sender:
        for line in [access(0, 429)] * 150 + [access(1, path="/last")]:
            sender.sendto(f"<134>Mar  2 10:00:00 web1 nginx: {line}".encode(), ("127.0.0.1", port))
        wait_for_syslog(tmp_path, "/last")
    for template in RSYSLOG_TEMPLATES:
        log = tmp_path / f"{template}.syslog"
        assert "message repeated 149 times" in log.read_text()
        import_log(store, log)
        assert (totals(store), len(entries(log))) == ((151, 150), 151)


def test_haproxy(store, tmp_path, upstream):
    with real.rsyslog(tmp_path) as port:
        real.haproxy(tmp_path, upstream, port)
        wait_for_syslog(tmp_path, "/users/5")
    for name in ("haproxy.log", "FileFormat.syslog", "SyslogProtocol23Format.syslog"):
        assert imported(store, tmp_path / name, **TRUSTED) == (7, 4)
        assert rejections(store, "policy, client, endpoint") == {("web", CALLER, "/users/{id}"): 4}


def test_caddys_wall_time_is_utc_wherever_it_is_read(store, tmp_path, upstream, monkeypatch):
    real.caddy(tmp_path, upstream)
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        results = [imported(store, tmp_path / f"{name}.log", **TRUSTED) for name in ("default_time", "wall")]
    time.tzset()
    assert (results, rejections(store)) == ([(7, 5)] * 2, {("caddy", CALLER): 5})


@pytest.mark.parametrize("format", ["common", *long("json")])
def test_traefik(store, tmp_path, upstream, format):
    real.traefik(tmp_path, upstream, format)
    assert imported(store, tmp_path / f"{format}.log") == (7, 4)
    assert rejections(store) == {("api@file", PEER): 4}


@pytest.mark.parametrize("is_edge", [True, *long(False)], ids=["edge", "sidecar"])
def test_envoy_and_istio(store, tmp_path, upstream, is_edge):
    real.envoy(tmp_path, upstream, is_edge=is_edge)
    for name in ("istio", "json", "sparse"):
        assert imported(store, tmp_path / f"{name}.log") == (7, 4)
        first_hop = "splitByChar(',', forwarded_for)[1]"
        assert rejections(store, f"policy, client, {first_hop}, user_agent, length(request_id)") == {
            ("envoy", PEER, CALLER if is_edge else "", AGENT, 36): 4
        }
    if is_edge:  # For a peer on loopback, Envoy appends the host's own address.
        appended = store.value("SELECT any(splitByChar(',', forwarded_for)[-1]) FROM rejections")
        assert imported(store, tmp_path / "default.log") == (7, 4)
        assert rejections(store) == {("envoy", PEER if appended == CALLER else appended): 4}
