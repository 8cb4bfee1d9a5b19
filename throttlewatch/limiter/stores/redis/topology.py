"""Finds the server that takes a service's writes: the one named, the Sentinels' primary, or a node of a Cluster."""

from urllib.parse import parse_qsl, quote, urlencode

import redis
from redis.crc import key_slot
from redis.sentinel import Sentinel

from throttlewatch.limiter.policies.store_url import StoreUrl
from throttlewatch.limiter.stores.redis.link import FAILURES, connection_options


class Topology:
    """It asks through short-lived connections, so it is safe across threads and forks."""

    def __init__(self, url: StoreUrl, timeout_seconds: float) -> None:
        options = dict(parse_qsl(url.query))
        username, password = (quote(options.pop(f"sentinel_{name}", ""), safe="") for name in ("username", "password"))
        self._url, self._options = url._replace(query=urlencode(options)), connection_options(timeout_seconds)
        self._sentinel_url = url._replace(
            credentials=f"{username}:{password}@" if password else "",
            path="",
            query=urlencode({name: value for name, value in options.items() if name.startswith("ssl_")}),
        )
        self._nodes = url.nodes
        self.kind = url.topology
        self.first_url = self._url.of_node(*url.nodes[0])

    def locate(self, key: bytes) -> str:
        """The URL of the server that holds `key`. Raises one of `FAILURES`."""
        if not self.kind:
            return self.first_url
        failure: Exception = redis.ConnectionError("no node serves the keys")
        for node in self._nodes:
            try:
                return self._url.of_node(
                    *(self._ask_sentinel(node) if self.kind == "sentinel" else self._ask_cluster(node, key))
                )
            except FAILURES as error:
                failure = error
                self._nodes = [*(other for other in self._nodes if other != node), node]
        raise failure

    def _ask_sentinel(self, node: tuple[str, int]) -> tuple[str, int]:
        with redis.Redis.from_url(self._sentinel_url.of_node(*node), **self._options) as client:
            sentinel = Sentinel([])
            sentinel.sentinels = [client]
            host, port = sentinel.discover_master(self._url.primary_name)
        return host, port

    def _ask_cluster(self, node: tuple[str, int], key: bytes) -> tuple[str, int]:
        with redis.Redis.from_url(self._url.of_node(*node), **self._options) as client:
            ranges = client.execute_command("CLUSTER", "SLOTS")
        owners, known = [], []
        for first_slot, last_slot, *members in ranges:
            # A node that does not know its own address leaves it out.
            addresses = [((host or b"").decode() or node[0], port) for host, port, *_ in members]
            known += addresses
            owners += addresses[:1] if first_slot <= key_slot(key) <= last_slot else []
        # The node that was asked goes last, since one that is cut off from the rest would name a stale owner for good.
        others = dict.fromkeys([*self._nodes, *known])
        self._nodes = [
            *(other for other in others if other != node and (other in known or other in self._url.nodes)),
            node,
        ]
        if not owners:
            raise redis.ConnectionError("no node of the Cluster serves the keys")
        return owners[0]
