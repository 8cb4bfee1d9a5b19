"""Real Redis and Valkey on loopback: alone, behind a Sentinel, and as a Cluster."""

import os
import signal
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import redis
from redis.crc import key_slot

from tests.support.services import ROOT, Process, free_port, require, wait_for

VALKEY = ROOT / ".cache/valkey/bin/valkey-server"


class Node(Process):
    def __init__(self, directory, *lines, program="redis-server", sentinel=False):
        port = free_port()
        home = Path(directory, str(port))
        home.mkdir()
        storage = [] if sentinel else ['save ""', "repl-diskless-sync-delay 0"]
        (home / "conf").write_text("\n".join([f"port {port}", "bind 127.0.0.1", f"dir {home}", *storage, *lines, ""]))
        path = VALKEY if program == "valkey-server" and VALKEY.exists() else require(program)
        super().__init__([path, home / "conf", *(["--sentinel"] if sentinel else [])], home / "log", port=port)
        self.address = f"127.0.0.1:{port}"
        self.url = f"redis://{self.address}"
        self.client = redis.Redis.from_url(self.url, socket_timeout=30, protocol=2)

    def run(self, *command):
        return self.client.execute_command(*command)

    def is_in_sync(self):
        return self.client.info("replication").get("master_link_status") == "up"

    @contextmanager
    def paused(self):
        os.kill(self.popen.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(self.popen.pid, signal.SIGCONT)

    @contextmanager
    def full(self):
        self.client.config_set("maxmemory", 1)
        try:
            yield
        finally:
            self.client.config_set("maxmemory", 0)

    def __exit__(self, *_):
        self.client.close()
        self.kill()


@contextmanager
def sentinel_group(directory, program="redis-server", down_after_ms=3000):
    """A `primary`, its `replica` and a `sentinel`. The `url` also names a Sentinel that is down."""
    with (
        Node(directory, program=program) as primary,
        Node(directory, f"replicaof 127.0.0.1 {primary.port}", program=program) as replica,
    ):
        wait_for(replica.is_in_sync, "the replica")
        watch = [
            f"sentinel monitor limits 127.0.0.1 {primary.port} 1",
            f"sentinel down-after-milliseconds limits {down_after_ms}",
            "sentinel failover-timeout limits 5000",
        ]
        with Node(directory, *watch, program=program, sentinel=True) as sentinel:
            wait_for(
                lambda: [one for one in sentinel.client.sentinel_slaves("limits") if one["master-link-status"] == "ok"],
                "the Sentinel to find the replica",
            )
            url = f"redis+sentinel://127.0.0.1:{free_port()},{sentinel.address}/limits"
            yield SimpleNamespace(url=url, primary=primary, replica=replica, sentinel=sentinel)


@contextmanager
def cluster(directory, service, program="redis-server"):
    """Three primaries. `primary` has the service's slot and a `replica`; the `url` names only the two `others`."""
    with ExitStack() as stack:
        settings = ["cluster-enabled yes", "cluster-node-timeout 3000", "cluster-replica-validity-factor 0"]
        buses = [free_port() for _ in range(4)]
        nodes = [
            stack.enter_context(Node(directory, *settings, f"cluster-port {bus}", program=program)) for bus in buses
        ]
        primary, replica, *others = nodes
        slot = key_slot(service.encode())
        for epoch, (node, slots) in enumerate(
            zip((primary, *others), ((slot, slot), (0, slot - 1), (slot + 1, 16_383)), strict=True), 1
        ):
            node.run("CLUSTER", "ADDSLOTSRANGE", *slots)
            node.run("CLUSTER", "SET-CONFIG-EPOCH", epoch)
        for position, node in enumerate(nodes):
            for other, bus in zip(nodes[:position], buses, strict=False):
                node.run("CLUSTER", "MEET", "127.0.0.1", other.port, bus)

        def replicate():
            with suppress(redis.ResponseError):  # It has not met the primary yet.
                return replica.run("CLUSTER", "REPLICATE", primary.run("CLUSTER", "MYID"))

        def is_ready(node):
            return b"cluster_state:ok" in node.run("CLUSTER", "INFO") and b"slave" in node.run("CLUSTER", "NODES")

        wait_for(replicate, "the nodes to meet")
        wait_for(lambda: replica.is_in_sync() and all(map(is_ready, nodes)), "the Cluster to form")
        url = f"redis+cluster://{others[0].address},{others[1].address}"
        yield SimpleNamespace(url=url, primary=primary, replica=replica, others=others)
