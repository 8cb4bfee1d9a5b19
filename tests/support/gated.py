"""A real gate, and each real proxy set up to ask it as the how-to says."""

import http.client
import json
import re
import socket
from contextlib import contextmanager
from typing import NamedTuple

import yaml

from tests.support.log_writers import program
from tests.support.manual import blocks, page
from tests.support.pipeline import run
from tests.support.services import THROTTLEWATCH, Process, free_port, wait_for

HOW_TO = page("how-to/limit-any-service.md")
_TYPES = "type.googleapis.com/envoy.extensions.filters."


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


def send(port, target="/", *lines, method="GET", caller="127.0.0.1", body=b""):
    """`lines` are headers, as typed. `caller` is the loopback address to call from."""
    head = [f"{method} {target} HTTP/1.1", "Host: shop.example", *lines]
    head += [f"Content-Length: {len(body)}"] * (method == "POST" and "Transfer-Encoding: chunked" not in lines)
    with socket.create_connection(("127.0.0.1", port), 60, (caller, 0)) as connection:
        connection.sendall("\r\n".join([*head, "\r\n"]).encode("latin-1") + body)
        (response := http.client.HTTPResponse(connection, method=method)).begin()
        return Reply(
            response.status, {name.lower(): response.getheader(name) for name in response.headers}, response.read()
        )


def gate(directory, *options, env=None):
    """For the `limits.yaml` there."""
    command = [*THROTTLEWATCH, "gate", "limits.yaml", "--port", port := free_port(), *options]
    return Process(command, directory / "gate.log", port=port, env=env, cwd=directory)


@contextmanager
def proxy(name, asked, upstream, more=""):
    """Yields its port. `asked` is the gate, and `more` goes into nginx's `server` block."""
    port, directory = free_port(), asked.cwd / name
    (directory / "routes").mkdir(parents=True)
    options = "--print", name, "--port", asked.port, "--fallback-port", free_port()
    printed = run("gate", "limits.yaml", *options, env=asked.env, cwd=asked.cwd).stdout

    def example(language):
        [text] = blocks(HOW_TO, language)
        return text.replace(":3000", f":{upstream}").replace("8080", str(port))

    if name == "nginx":
        server = example("nginx").replace("listen ", f"{more} listen 127.0.0.1:")
        folders = "".join(f"{kind}_temp_path tmp;" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        whole = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {folders}\n{server} }}"
        files, options = (
            {"gate.conf": printed, "nginx.conf": whole},
            ["-p", directory, "-e", "stderr", "-c", "nginx.conf"],
        )
    elif name == "caddy":
        offline = "{\nadmin off\nauto_https off\npersist_config off\ndefault_bind 127.0.0.1\n}\n"
        files, options = {"gate.caddy": printed, "Caddyfile": offline + example("caddyfile")}, ["run"]
    elif name == "traefik":
        files = {"routes/gate.yaml": printed, "routes/shop.yaml": example("yml")}
        options = " ".join(re.findall(r"^# +(--.*)", printed + example("yml"), re.MULTILINE))
        options = options.replace("YOURS", "web").replace("=:", "=127.0.0.1:").split()
        options += ["--global.checknewversion=false", "--global.sendanonymoususage=false"]
    else:
        parts = yaml.safe_load(printed)
        files = {"envoy.json": json.dumps(envoy(port, parts["http_filters"], parts["clusters"], upstream))}
        options = ["-c", "envoy.json", "--disable-hot-restart", "--concurrency", 1]
    for path, text in files.items():
        (directory / path).write_text(text)
    home = dict.fromkeys(("HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"), str(directory))
    with Process([program(name), *options], directory / "log", port=port, env=home, cwd=directory):
        wait_for(lambda: send(port, "/ready").status == 200, f"the routes of {name}")
        yield port


def envoy_cluster(name, port, **more):
    endpoint = {"address": {"socket_address": {"address": "127.0.0.1", "port_value": port}}}
    assignment = {"cluster_name": name, "endpoints": [{"lb_endpoints": [{"endpoint": endpoint}]}]}
    return {"name": name, "load_assignment": assignment, **more}


def envoy(port, filters, clusters, upstream=None, **host):
    """An edge proxy. With no `upstream`, it answers by itself."""
    action = {"route": {"cluster": "app"}} if upstream else {"direct_response": {"status": 200}}
    host |= {"name": "all", "domains": ["*"], "routes": [{"match": {"prefix": "/"}, **action}]}
    manager = {
        "@type": f"{_TYPES}network.http_connection_manager.v3.HttpConnectionManager",
        "stat_prefix": "web",
        "use_remote_address": True,
        "upgrade_configs": [{"upgrade_type": "websocket"}],
        "route_config": {"virtual_hosts": [host]},
        "http_filters": [*filters, {"name": "router", "typed_config": {"@type": f"{_TYPES}http.router.v3.Router"}}],
    }
    listener = {
        "address": {"socket_address": {"address": "127.0.0.1", "port_value": port}},
        "filter_chains": [{"filters": [{"name": "http", "typed_config": manager}]}],
    }
    clusters = [*clusters, *([envoy_cluster("app", upstream)] if upstream else [])]
    return {"static_resources": {"listeners": [listener], "clusters": clusters}}
