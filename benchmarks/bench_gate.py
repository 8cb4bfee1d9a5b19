"""The CPU that a decision costs behind one Envoy: the gate, and envoyproxy/ratelimit with its Redis.

Set `RATELIMIT_BINARY` to that program. Without it, the bound is half its usual cost. Each has its own listener, one
fixed window for each of 10,000 addresses, and sends limit headers. The gate has events on. `wrk` calls with a
browser's headers. A figure is the CPU time of the service's processes and its Redis over the requests answered: the
least of several runs, taken in turns.
"""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import psutil
import yaml

from benchmarks.bench_limiter import surroundings
from benchmarks.bench_middleware import HEADERS
from benchmarks.table import Row
from tests.support import gated
from tests.support.log_writers import program
from tests.support.pipeline import run as command
from tests.support.services import Process, free_port, redis_server

BOUND_US, BACKEND = 40, free_port()
LIMITS = {"admitted": 10**6, "refused": 1}
SCRIPT = """n, requests = 0, {}
function init()
  for i = 1, 10000 do
    wrk.headers["x-forwarded-for"] = string.format("198.18.%d.%d", i / 256, i % 256)
    requests[i] = wrk.format()
  end
end
function request() n = n % 10000 + 1; return requests[n] end
"""

Contender = tuple[dict, list[Process]]
"""Its listener and cluster in Envoy, and the processes that it takes."""


def ours(stack: ExitStack, directory: Path, on_redis: bool) -> Contender:
    policies = {
        case: {"match": {"path": f"/{case}"}, "algorithm": "fixed_window", "limit": f"{limit}/hour", "key": "ip"}
        for case, limit in LIMITS.items()
    }
    file = {"service": directory.name, "events": os.environ["BENCH_INTAKE"], "overrides": "off", "policies": policies}
    redis = [stack.enter_context(redis_server(directory))] if on_redis else []
    file |= {"trusted_proxies": ["127.0.0.1"], "store": redis[0].url if redis else "host"}
    (directory / "limits.yaml").write_text(json.dumps(file))
    gate = stack.enter_context(gated.gate(directory))
    parts = yaml.safe_load(
        command("gate", "limits.yaml", "--print", "envoy", "--port", gate.port, cwd=directory).stdout
    )
    return gated.envoy(free_port(), parts["http_filters"], parts["clusters"], BACKEND), [gate, *redis]


def theirs(stack: ExitStack, directory: Path, binary: str) -> Contender:
    descriptors = [
        {"key": "path", "value": f"/{case}", "descriptors": [{"key": "ip", "rate_limit": rate}]}
        for case, limit in LIMITS.items()
        for rate in [{"unit": "hour", "requests_per_unit": limit}]
    ]
    (directory / "limits/config").mkdir(parents=True)
    (directory / "limits/config/shop.yaml").write_text(json.dumps({"domain": "shop", "descriptors": descriptors}))
    redis, port = stack.enter_context(redis_server(directory)), free_port()
    settings = dict.fromkeys(("HOST", "GRPC_HOST", "DEBUG_HOST"), "127.0.0.1") | {
        "PORT": str(free_port()),
        "GRPC_PORT": str(port),
        "DEBUG_PORT": str(free_port()),
        "USE_STATSD": "false",
        "REDIS_SOCKET_TYPE": "tcp",
        "REDIS_URL": f"127.0.0.1:{redis.port}",
        "DISABLE_STATS": "true",
        "RUNTIME_ROOT": str(directory),
        "RUNTIME_SUBDIRECTORY": "limits",
        "LIMIT_RESPONSE_HEADERS_ENABLED": "true",
    }
    service = stack.enter_context(Process([binary], directory / "log", port=port, env=settings))
    limit = {
        "@type": "type.googleapis.com/envoy.extensions.filters.http.ratelimit.v3.RateLimit",
        "domain": "shop",
        "timeout": "1s",
        "failure_mode_deny": True,
        "rate_limit_service": {"grpc_service": {"envoy_grpc": {"cluster_name": "peer"}}},
    }
    names = {":path": "path", "x-forwarded-for": "ip"}
    actions = [{"request_headers": {"header_name": name, "descriptor_key": key}} for name, key in names.items()]
    filters, cluster = [{"name": "limit", "typed_config": limit}], gated.envoy_cluster("peer", port)
    cluster["http2_protocol_options"] = {}
    return gated.envoy(free_port(), filters, [cluster], BACKEND, rate_limits=[{"actions": actions}]), [service, redis]


def port_of(contender: Contender) -> int:
    return contender[0]["static_resources"]["listeners"][0]["address"]["socket_address"]["port_value"]


def cost_us(contender: Contender, script: Path, case: str, connections: int) -> float:
    """A run is made again until the addresses that it reaches are all admitted, or all refused."""

    def cpu() -> float:
        tops = [psutil.Process(each.popen.pid) for each in contender[1]]
        return sum(sum(each.cpu_times()[:2]) for top in tops for each in (top, *top.children()))

    url, headers = f"http://127.0.0.1:{port_of(contender)}/{case}", [f"-H{k}: {v}" for k, v in HEADERS.items()]
    for _ in range(5):
        before = cpu()
        report = subprocess.check_output(
            ["wrk", "-t1", f"-c{connections}", "-d3s", "-s", script, *headers, url], text=True
        )
        time.sleep(1.3)  # The gate reports on each second once it is over.
        asked, refused = (int((re.findall(text, report) or [0])[0]) for text in (r"(\d+) requests in", r"3xx.*: (\d+)"))
        if abs(refused / asked - (case == "refused")) < 0.02:
            return (cpu() - before) / asked * 1e6
    raise RuntimeError(report)


def run(quick: bool) -> Iterator[Row]:
    binary = os.environ.get("RATELIMIT_BINARY")
    with ExitStack() as stack:
        stack.enter_context(surroundings())
        top = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in ("host", "redis", "peer"):
            (top / name).mkdir()
        contenders = {"": ours(stack, top / "host", False), ", on Redis": ours(stack, top / "redis", True)}
        contenders |= {"peer": theirs(stack, top / "peer", binary)} if binary else {}
        parts = [gated.envoy(BACKEND, [], []), *(config for config, _ in contenders.values())]
        resources = {
            kind: [*{str(each): each for part in parts for each in part["static_resources"][kind]}.values()]
            for kind in ("listeners", "clusters")
        }
        (top / "envoy.json").write_text(json.dumps({"static_resources": resources}))
        (script := top / "callers.lua").write_text(SCRIPT)
        envoy = [program("envoy"), "-c", top / "envoy.json", "--disable-hot-restart", "--concurrency", 1]
        stack.enter_context(Process(envoy, top / "envoy.log", port=port_of(contenders[""])))
        for case, connections in (("admitted", 32), ("refused", 32), ("admitted", 1))[: 2 if quick else 3]:
            for contender in contenders.values():
                reply = gated.send(port_of(contender), f"/{case}", "X-Forwarded-For: 192.0.2.1")
                assert "ratelimit-limit" in str(reply.headers), (reply, contender[1][0].output())
                cost_us(contender, script, case, 32)
            turns = [
                {name: cost_us(each, script, case, connections) for name, each in contenders.items()}
                for _ in range(1 if quick else 3)
            ]
            least = {name: min(turn[name] for turn in turns) for name in contenders}
            against = (least.pop("peer"), "µs", "envoyproxy/ratelimit", 2) if binary else (BOUND_US, "µs", "bound", 1)
            for name, cost in least.items():
                what = f"The gate behind Envoy, {case}{', one at a time' * (connections == 1)}{name}"
                yield Row(what, cost, *against)
