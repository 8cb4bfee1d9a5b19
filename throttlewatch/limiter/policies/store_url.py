"""The URL of a Redis server, of its Sentinels or of its Cluster."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

_SCHEME = re.compile(r"(?:redis|valkey)(s?)(?:\+(sentinel|cluster))?", re.IGNORECASE)
_FORMS = (
    "write `memory`, `host`, or a URL like redis://host:6379/0, rediss://..., unix:///path, "
    "redis+sentinel://host1,host2/primary-name or redis+cluster://host1,host2"
)


class StoreUrl(NamedTuple):
    scheme: str
    topology: str
    """`sentinel`, `cluster`, or empty for one server."""
    credentials: str
    """With its `@`, and still percent-encoded."""
    nodes: list[tuple[str, int]]
    primary_name: str
    path: str
    query: str

    def of_node(self, host: str, port: int) -> str:
        """The same settings as a plain URL of one server."""
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}" if host else ""
        return f"{self.scheme}://{self.credentials}{address}{self.path}?{self.query}"


def parse_store_url(url: str) -> StoreUrl:
    """Raises `ValueError`, which never quotes the URL, since it may hold a password."""
    parts = re.fullmatch(r"([\w+]+)://([^/?#]*@)?([^/?#]*)([^?#]*)\??(.*)", url)
    if not parts:
        raise ValueError(_FORMS)
    scheme, credentials, addresses, path, query = parts.groups("")
    if scheme.lower() == "unix" and path:
        return StoreUrl("unix", "", credentials, [("", 0)], "", path, query)
    if not (kind := _SCHEME.fullmatch(scheme)):
        raise ValueError(_FORMS)
    topology, primary_name = (kind[2] or "").lower(), ""
    nodes = [_node(address.strip(), 26379 if topology == "sentinel" else 6379) for address in addresses.split(",")]
    if len(nodes) > 1 and not topology:
        raise ValueError("several hosts need redis+sentinel:// or redis+cluster://")
    if topology == "sentinel":
        primary_name, _, database = path.strip("/").partition("/")
        path = f"/{database}"
        if not primary_name:
            raise ValueError("name the primary that the Sentinels watch, as in redis+sentinel://host1,host2/mymaster")
    if topology == "cluster" and path.strip("/0"):
        raise ValueError("a Redis Cluster has only the database 0")
    return StoreUrl(f"redis{kind[1].lower()}", topology, credentials, nodes, unquote(primary_name), path, query)


def _node(address: str, default_port: int) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        raise ValueError(_FORMS) from None
    if not host or port == 0:
        raise ValueError(_FORMS)
    return host, port or default_port
