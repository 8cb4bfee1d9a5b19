"""Fills in the configuration with which each proxy asks the gate."""

import math
import re
from importlib.resources import files

from throttlewatch.gate.adapter import longest_wait
from throttlewatch.gate.policy_file import with_profiles
from throttlewatch.limiter.headers import EXPOSED
from throttlewatch.limiter.policies.ranges import expand
from throttlewatch.limiter.policies.schema import ConfigError, LimiterConfig
from throttlewatch.limiter.policies.values import UNIX_SOCKET

_PLACE = re.compile(r"<(\w+)>")
_ADMITTED_HEADERS = [*EXPOSED.split(", ")[1:], "Access-Control-Expose-Headers"]
_REFUSED_HEADERS = (
    "Retry-After Content-Type Cache-Control Vary Access-Control-Allow-Origin Access-Control-Allow-Credentials"
)
_USUAL_STATUSES = {200, 403, 413, 423, 503}


def configuration(proxy: str, config: LimiterConfig, host: str, port: int, token: str, fallback_port: int) -> str:
    """A template's line is repeated for each row of the list whose names it uses."""
    if proxy == "traefik" and config.limits_endpoint:
        raise ConfigError("limits_endpoint: Traefik takes the gate's 200 for consent, and cannot send it to the caller")
    policies = [policy for each in with_profiles(config) for policy in each.policies.values()]
    wait = math.ceil(max(map(longest_wait, policies), default=0))
    trusted = config.trusted_proxies or []
    networks = ["0.0.0.0/0", "::/0"] if isinstance(trusted, int) else [*expand(set(trusted) - {UNIX_SOCKET})]
    values = {
        "name": "throttlewatch-" + re.sub(r"[^A-Za-z0-9]", "-", config.service),
        "host": host,
        "port": port,
        "address": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "fallback_port": fallback_port,
        "token": token,
        "wait": wait,
        "timeout": wait + math.ceil(config.store_timeout + 0.5),
    }
    lists: list[list[dict[str, object]]] = [
        [{"admitted_header": name.title()} for name in _ADMITTED_HEADERS],
        [
            {"header": name, "variable": name.lower().replace("-", "_")}
            for name in (*_ADMITTED_HEADERS, *_REFUSED_HEADERS.split())
        ],
        [{"status": status} for status in sorted({*_USUAL_STATUSES, *(policy.status for policy in policies)} - {429})],
        [{"trusted": ",".join(sorted(networks))}] if networks else [],
    ]
    lines = []
    for line in (files(__package__) / "templates" / proxy).read_text("utf-8").splitlines():
        names = set(_PLACE.findall(line)) - values.keys()
        for row in [row for rows in lists for row in rows if names <= row.keys()] if names else [{}]:
            lines.append(_PLACE.sub(lambda place: str((values | row)[place[1]]), line))  # noqa: B023
    return "\n".join(lines)
