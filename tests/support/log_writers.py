"""Real proxies on loopback, each before a backend whose `/own` answers 429, and the logs that they write."""

import http.client
import json
import os
import shutil
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.services import ROOT, Process, free_port, unavailable, wait_for

CALLER, AGENT = "203.0.113.7", "probe/1.0"
PATHS = ["/own", *(f"/users/{number}?a=b" for number in range(6))]
"""Each proxy admits the first three of these, and refuses the other four."""

ISTIO_TEXT = (
    '[%START_TIME%] "%REQ(:METHOD)% %REQ(X-ENVOY-ORIGINAL-PATH?:PATH)% %PROTOCOL%" %RESPONSE_CODE% %RESPONSE_FLAGS% '
    '%RESPONSE_CODE_DETAILS% %CONNECTION_TERMINATION_DETAILS% "%UPSTREAM_TRANSPORT_FAILURE_REASON%" %BYTES_RECEIVED% '
    '%BYTES_SENT% %DURATION% %RESP(X-ENVOY-UPSTREAM-SERVICE-TIME)% "%REQ(X-FORWARDED-FOR)%" "%REQ(USER-AGENT)%" '
    '"%REQ(X-REQUEST-ID)%" "%REQ(:AUTHORITY)%" "%UPSTREAM_HOST%" %UPSTREAM_CLUSTER% %UPSTREAM_LOCAL_ADDRESS% '
    "%DOWNSTREAM_LOCAL_ADDRESS% %DOWNSTREAM_REMOTE_ADDRESS% %REQUESTED_SERVER_NAME% %ROUTE_NAME%\n"
)
ENVOY_KEYS = {
    "start_time": "%START_TIME%",
    "method": "%REQ(:METHOD)%",
    "path": "%REQ(X-ENVOY-ORIGINAL-PATH?:PATH)%",
    "response_code": "%RESPONSE_CODE%",
    "response_flags": "%RESPONSE_FLAGS%",
    "x_forwarded_for": "%REQ(X-FORWARDED-FOR)%",
    "user_agent": "%REQ(USER-AGENT)%",
    "request_id": "%REQ(X-REQUEST-ID)%",
    "downstream_remote_address": "%DOWNSTREAM_REMOTE_ADDRESS%",
}


def program(name):
    places = [Path(sys.executable).parent, ROOT / ".cache/proxies/bin", os.environ["PATH"], "/usr/sbin"]
    return shutil.which(name, path=os.pathsep.join(map(str, places))) or unavailable(f"needs {name}: see .ci/run")


class _Backend(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(429 if self.path == "/own" else 200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def backend():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Backend) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


def get(port, path, forwarded_for=CALLER):
    headers = {"User-Agent": AGENT} | ({"X-Forwarded-For": forwarded_for} if forwarded_for else {})
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status


def _drive(command, directory, port, *, forwarded_for=CALLER, ready=lambda: True, env=None):
    """Returns once the logs named `*.log` are whole."""
    with Process(command, directory / "output", port=port, env=env, cwd=directory) as server:
        wait_for(ready, "the proxy's routes")
        statuses = [get(port, path, forwarded_for) for path in PATHS]
        assert statuses[:3] == [429, 200, 200]
        assert set(statuses[3:]) in ({429}, {503})
        wait_for(lambda: all("/users/5" in log.read_text() for log in directory.glob("*.log")), "the last line")
        return server.output()


def nginx(directory, upstream, formats, more=""):
    """`formats` are `log_format` arguments by name, each for `NAME.log`. It refuses with 503."""
    port = free_port()
    logs = "".join(f"log_format {name} {text}; access_log {name}.log {name};" for name, text in formats.items())
    temporary = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (directory / "nginx.conf").write_text(
        f"""daemon off; master_process off; pid nginx.pid; error_log error.log; events {{}}
        http {{ {temporary} {logs} limit_req_zone $binary_remote_addr zone=shop:1m rate=1r/m;
            server {{ listen 127.0.0.1:{port}; {more}
                location / {{ limit_req zone=shop burst=2 nodelay; proxy_pass http://127.0.0.1:{upstream}; }} }} }}"""
    )
    _drive([program("nginx"), "-p", directory, "-e", "stderr", "-c", "nginx.conf"], directory, port)


def haproxy(directory, upstream, syslog_port):
    port = free_port()
    (directory / "haproxy.cfg").write_text(
        f"""global
            log stdout format raw local0
            log 127.0.0.1:{syslog_port} format rfc5424 local1
        defaults
            mode http
            log global
            option httplog
            option dontlognull
            timeout client 30s
            timeout connect 30s
            timeout server 30s
        frontend web
            bind 127.0.0.1:{port}
            capture request header Host len 40
            capture request header X-Forwarded-For len 100
            stick-table type ip size 100 expire 1h store http_req_cnt
            http-request track-sc0 src
            http-request deny deny_status 429 if {{ sc_http_req_cnt(0) gt 5 }}
            http-request return status 429 if {{ sc_http_req_cnt(0) gt 3 }}
            default_backend app
        backend app
            server one 127.0.0.1:{upstream}
        """.rstrip(" ")
    )
    (directory / "haproxy.log").symlink_to("output")
    _drive([program("haproxy"), "-db", "-f", "haproxy.cfg"], directory, port)


def caddy(directory, upstream):
    """It has no limiter without a plugin, so it answers 429 by path."""
    port = free_port()
    logs = "".join(
        f"log {name} {{\noutput file {directory}/{name}.log\nformat json {{\n{option}\n}}\n}}\n"
        for name, option in {"default_time": "", "wall": "time_format wall_milli"}.items()
    )
    (directory / "Caddyfile").write_text(
        f"{{\nadmin off\nauto_https off\npersist_config off\nocsp_stapling off\n}}\n"
        f"http://127.0.0.1:{port} {{\nbind 127.0.0.1\n{logs}@over path_regexp /users/[2-5]\nrespond @over 429\n"
        f"reverse_proxy 127.0.0.1:{upstream}\n}}\n"
    )
    own = dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(directory)) | {"TZ": "Asia/Tokyo"}
    _drive([program("caddy"), "run", "--config", "Caddyfile"], directory, port, env=own)


def traefik(directory, upstream, format):
    port, log = free_port(), directory / f"{format}.log"
    router = {"rule": "PathPrefix(`/`)", "service": "app", "middlewares": ["limit"]}
    ready = {"rule": "Path(`/ready`)", "priority": 99, "service": "app", "observability": {"accessLogs": False}}
    routes = {
        "routers": {"api": router, "ready": ready},
        "middlewares": {"limit": {"rateLimit": {"average": 1, "period": "1h", "burst": 3}}},
        "services": {"app": {"loadBalancer": {"servers": [{"url": f"http://127.0.0.1:{upstream}"}]}}},
    }
    (directory / "routes.yaml").write_text(json.dumps({"http": routes}))
    command = [
        program("traefik"),
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
        f"--entrypoints.web.address=127.0.0.1:{port}",
        "--providers.file.filename=routes.yaml",
        f"--accesslog.filepath={log}",
        f"--accesslog.format={format}",
    ]
    _drive(command, directory, port, ready=lambda: get(port, "/ready") == 200)
    # Until the routes are loaded, requests for `/ready` are logged as not found.
    log.write_text("".join(line for line in log.read_text().splitlines(keepends=True) if "/ready" not in line))


def envoy(directory, upstream, *, is_edge):
    """An edge appends its peer to X-Forwarded-For. A sidecar does not, and its callers here send none."""
    port, types = free_port(), "type.googleapis.com/envoy.extensions."
    formats = {
        "istio": {"text_format_source": {"inline_string": ISTIO_TEXT}},
        "json": {"json_format": ENVOY_KEYS},
        "sparse": {"json_format": ENVOY_KEYS, "omit_empty_values": True},
    }
    logs = [{"path": f"{name}.log", "log_format": format} for name, format in formats.items()]
    logs += [{"path": "default.log"}] * is_edge
    always = {"default_value": {"numerator": 100}, "runtime_key": "limit"}
    limit = {
        "@type": f"{types}filters.http.local_ratelimit.v3.LocalRateLimit",
        "stat_prefix": "limit",
        "token_bucket": {"max_tokens": 3, "fill_interval": "3600s"},
        "filter_enabled": always,
        "filter_enforced": always,
    }
    route = {"match": {"prefix": "/"}, "route": {"cluster": "app"}}
    manager = {
        "@type": f"{types}filters.network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "web",
        "use_remote_address": is_edge,
        "access_log": [
            {"name": "file", "typed_config": {"@type": f"{types}access_loggers.file.v3.FileAccessLog", **log}}
            for log in logs
        ],
        "route_config": {"virtual_hosts": [{"name": "all", "domains": ["*"], "routes": [route]}]},
        "http_filters": [
            {"name": "limit", "typed_config": limit},
            {"name": "router", "typed_config": {"@type": f"{types}filters.http.router.v3.Router"}},
        ],
    }

    def address(port):
        return {"address": {"socket_address": {"address": "127.0.0.1", "port_value": port}}}

    listener = {**address(port), "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}]}
    assignment = {"cluster_name": "app", "endpoints": [{"lb_endpoints": [{"endpoint": address(upstream)}]}]}
    resources = {"listeners": [listener], "clusters": [{"name": "app", "load_assignment": assignment}]}
    (directory / "envoy.json").write_text(json.dumps({"static_resources": resources}))
    options = ["--disable-hot-restart", "--concurrency", 1, "--file-flush-interval-msec", 20]
    _drive([program("envoy"), "-c", "envoy.json", *options], directory, port, forwarded_for=CALLER if is_edge else None)


RSYSLOG_TEMPLATES = ("TraditionalFileFormat", "FileFormat", "SyslogProtocol23Format", "SysklogdFileFormat")


@contextmanager
def rsyslog(directory):
    """Takes UDP on the port that it yields, and writes `TEMPLATE.syslog` in each of its own formats."""
    port, ready = free_port(), free_port()
    actions = "".join(
        f'local0,local1.* action(type="omfile" file="{directory}/{name}.syslog" template="RSYSLOG_{name}")\n'
        for name in RSYSLOG_TEMPLATES
    )
    (directory / "rsyslog.conf").write_text(
        f'global(workDirectory="{directory}" localHostname="web1" net.enableDNS="off")\n$RepeatedMsgReduction on\n'
        f'module(load="imudp")\ninput(type="imudp" address="127.0.0.1" port="{port}")\n'
        f'module(load="imtcp")\ninput(type="imtcp" address="127.0.0.1" port="{ready}")\n{actions}'
    )
    command = [program("rsyslogd"), "-n", "-f", directory / "rsyslog.conf", "-i", "NONE"]
    with Process(command, directory / "rsyslog.out", port=ready):
        yield port
