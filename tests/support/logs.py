"""Lines as other limiters log them, and importing them with no command line."""

import gzip
import json
from datetime import UTC, datetime

from throttlewatch.ingest.logs.files import open_log
from throttlewatch.ingest.logs.importer import Importer
from throttlewatch.ingest.logs.log_import import LogImport
from throttlewatch.ingest.logs.rejections import ImportOptions

START = datetime(2026, 3, 2, 10, tzinfo=UTC).timestamp()
IP = "203.0.113.7"


def at(second):
    return datetime.fromtimestamp(START + second, UTC)


def access(second=0, status=200, ip=IP, path="/login", user="-"):
    return f'{ip} - {user} [{at(second):%d/%b/%Y:%T %z}] "POST {path} HTTP/1.1" {status} 12 "-" "curl/8.5"'


def error(second=0, ip=IP, path="/login", zone="login", what="limiting requests, excess: 3.000"):
    return (
        f'{at(second):%Y/%m/%d %T} [error] 9#9: *4 {what} by zone "{zone}", client: {ip}, server: a.example, '
        f'request: "POST {path} HTTP/1.1", host: "a.example"'
    )


def envoy(status=429, flags="RL", forwarded_for=IP, istio=""):
    return (
        f'[2026-03-02T10:00:00.250Z] "GET /api/7?key=secret HTTP/2" {status} {flags} {istio}0 18 3 - '
        f'"{forwarded_for}" "curl/8.5" "req-1" "a.example" "-"'
    )


def caddy(**fields):
    request = {"remote_ip": "192.0.2.1", "client_ip": IP, "method": "GET", "uri": "/api/7?key=secret"}
    line = {"ts": START + 0.25, "logger": "http.log.access.log0", "msg": "handled request", "request": request}
    return json.dumps({**line, "status": 429, **fields})


def traefik(**fields):
    line = {"ClientHost": IP, "DownstreamStatus": 429, "RequestMethod": "GET", "RequestPath": "/api/7?key=secret"}
    return json.dumps({**line, "RouterName": "api@docker", "StartUTC": "2026-03-02T10:00:00.250000001Z", **fields})


def pleasanter(event_type="RateLimitRejected", **fields):
    event = {"EventType": event_type, "PolicyName": "General", "PartitionKey": "user:ann", **fields}
    return json.dumps({"timestamp": "2026-03-02T19:00:00.2500000+09:00", "level": "WARN", "ratelimitlog": event})


def haproxy(status=429, ended="PR--", captured="", request="GET /api/7?key=secret HTTP/1.1"):
    return (
        f"{IP}:41808 [02/Mar/2026:10:00:00.250] web~ web/<NOSRV> 0/-1/-1/-1/0 {status} 225 - - {ended} 1/1/0/0/0 0/0 "
        f'{captured}"{request}"'
    )


def nginx_json(**fields):
    line = {"time": "2026-03-02T10:00:00+00:00", "remote_addr": IP, "request": "GET /api/7?key=secret HTTP/1.1"}
    return json.dumps({**line, "status": "429", **fields})


def envoy_json(**fields):
    line = {"start_time": "2026-03-02T10:00:00.250Z", "method": "GET", "path": "/api/7?key=secret"}
    caller = {"downstream_remote_address": f"{IP}:5001", "x_forwarded_for": None}
    return json.dumps({**line, **caller, "response_code": 429, "response_flags": "RL", **fields})


def alb(client=f"{IP}:2817", statuses="429 429", request="GET https://a.example:443/api/7?key=secret HTTP/2.0"):
    return (
        f"h2 2026-03-02T10:00:00.250000Z app/shop/50dc6c49 {client} 10.0.0.1:80 0.001 0.002 0.000 {statuses} "
        f'34 366 "{request}" '
        r'"curl/8.5 \x22x\x22" TLS_AES_128_GCM_SHA256 TLSv1.3 arn:aws:elasticloadbalancing:eu-west-1:1:targetgroup/a/7 '
        '"Root=1-5-3" "a.example" "-" 0 2026-03-02T10:00:00.247000Z "waf,forward" "-" "-" "10.0.0.1:80" "429"'
    )


CLOUDFRONT = {
    "date": "2026-03-02",
    "time": "10:00:00",
    "x-edge-location": "FRA56-P4",
    "sc-bytes": "392",
    "c-ip": IP,
    "cs-method": "GET",
    "cs(Host)": "d1.cloudfront.net",
    "cs-uri-stem": "/caf%25C3%25A9/7",
    "sc-status": "429",
    "cs(Referer)": "-",
    "cs(User-Agent)": "curl/8.5%20%22x%22",
    "cs-uri-query": "key=secret",
    "cs(Cookie)": "-",
    "x-edge-result-type": "Error",
    "x-edge-request-id": "SOX4==",
    "x-host-header": "a.example",
    "cs-protocol": "https",
    "cs-bytes": "23",
    "time-taken": "0.001",
    "x-forwarded-for": r"192.0.2.1,\x20192.0.2.2",
    "ssl-protocol": "TLSv1.3",
    "ssl-cipher": "TLS_AES_128_GCM_SHA256",
    "x-edge-response-result-type": "Error",
}


def records_of(reader, lines):
    return [record for parsed in reader.read(lines) for record in parsed.records]


def text(lines):
    return "".join(f"{line}\n" for line in lines)


def write(path, lines):
    data = (lines if isinstance(lines, str) else text(lines)).encode()
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path


def append(path, lines):
    with path.open("a") as file:
        file.write(lines if isinstance(lines, str) else text(lines))


def import_log(store, path, destination=None, **options):
    options = ImportOptions(**{"zone": UTC, **options})
    importer = Importer(store, options, destination)
    job = LogImport(importer, importer.reader(path))
    with open_log(path) as stream:
        job.run(stream)
    return job


def totals(store, where="1"):
    """Requests, and refusals, which the rejections and both kinds of snapshot must agree on."""
    [(requests, rejected, by_policy, rejections)] = store.query(
        f"""SELECT sum(ifNull(requests, 0)), sum(rejected),
            (SELECT sum(rejected) FROM snapshots WHERE policy != '*' AND {where}),
            (SELECT count() FROM rejections WHERE enforced AND {where})
        FROM traffic WHERE {where}"""
    )
    assert rejected == by_policy == rejections
    return requests, rejected


def empty(store):
    for table in ("rejections", "snapshots", "log_pieces", "log_refusals"):
        store.command(f"TRUNCATE TABLE {table}")
