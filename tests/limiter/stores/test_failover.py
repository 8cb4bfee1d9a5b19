"""Real Sentinel, Cluster and Valkey."""

import time
from contextlib import suppress

import pytest
import redis

from tests.support.limiter import ANN, admitted
from tests.support.redis_servers import Node, cluster, sentinel_group
from tests.support.services import wait_for
from tests.support.workers import GUNICORN, UVICORN, login_soak
from throttlewatch.limiter import ConfigError, Limiter, Request

EVERY_KIND = {
    "p": {"limit": "3/hour", "count": "failures"},
    "fixed": {"limit": "9/hour", "algorithm": "fixed_window"},
    "bucket": {"limit": "9/hour", "algorithm": "token_bucket"},
    "month": {"limit": "9/month"},
    "slots": {"limit": 9, "algorithm": "concurrency"},
}


def assert_shared(build, hit, url, **settings):
    hosts = [build(EVERY_KIND, store=url, clock=time.time, store_timeout=30, **settings) for _ in range(2)]
    key = f"key-{time.monotonic_ns()}"
    hit(hosts[0], key).refund()
    assert [hit(hosts[number % 2], key).allowed for number in range(5)] == [True] * 3 + [False] * 2
    assert sum(admitted(lambda one=one: one.check(Request(user=f"{key}!", ip=ANN)), 2) for one in hosts) == 3
    assert not any(one.engine.store.faults() for one in hosts)


def assert_soak_is_exact(statuses, log):
    victims = {name: counts[401] for name, counts in statuses.items() if name.startswith("victim")}
    assert list(victims.values()) == [5] * 4, victims
    assert [set(statuses[f"customer-{number}"]) for number in range(4)] == [{200}] * 4
    assert log.count("Redis is unavailable") >= 3
    assert "Traceback" not in log


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster"), "soak") as nodes:
        yield nodes


@pytest.mark.parametrize("named", ["as a cluster", "by the owner", "by another node"])
def test_a_cluster_serves_several_policies_however_it_is_named(build, hit, nodes, named):
    url = {"as a cluster": nodes.url, "by the owner": nodes.primary.url, "by another node": nodes.others[0].url}[named]
    assert_shared(build, hit, url, service="soak")


@pytest.mark.long
def test_a_login_soak_on_a_cluster(tmp_path):
    with cluster(tmp_path, "soak") as nodes:
        assert_soak_is_exact(*login_soak(tmp_path / "app", nodes, UVICORN, fault_seconds=0.5))


@pytest.mark.long
def test_a_login_soak_on_valkey_behind_a_sentinel(tmp_path):
    with sentinel_group(tmp_path, "valkey-server") as group:
        command = f"{GUNICORN} --preload --threads 2"
        assert_soak_is_exact(*login_soak(tmp_path / "app", group, command, fault_seconds=0.5))


def test_valkey_runs_every_algorithm(build, hit, tmp_path):
    with Node(tmp_path, program="valkey-server") as node:
        assert_shared(build, hit, node.url.replace("redis", "valkey"), service="s")


@pytest.mark.long
def test_a_planned_failover_is_followed_with_passwords_and_a_database(build, tmp_path):
    with sentinel_group(tmp_path) as group:
        for node in (group.primary, group.replica):
            node.run("ACL", "SETUSER", "limiter", "on", ">p@ss", "~throttlewatch:*", "+@all")
        group.sentinel.run("ACL", "SETUSER", "asker", "on", ">s/cret", "+@all")
        url = group.url.replace("//", "//limiter:p%40ss@") + "/2?sentinel_username=asker&sentinel_password=s%2Fcret"
        limiter = build({"p": {"limit": "1000000/hour"}}, store=url, clock=time.time, store_timeout=30)
        assert limiter.hit("p", "k")
        group.sentinel.run("SENTINEL", "FAILOVER", "limits")

        def has_moved():
            assert limiter.hit("p", "k")
            with suppress(redis.ConnectionError):  # A replica that is promoted drops its clients.
                return any(one["user"] == "limiter" for one in group.replica.client.client_list())

        wait_for(has_moved)
        assert "db2" in group.replica.client.info("keyspace")
        assert not limiter.engine.store.faults()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis+sentinel://:secret@a,b", "name the primary"),
        ("redis://:secret@a,b", "several hosts need"),
        ("redis+cluster://:secret@a/3", "only the database 0"),
        ("redis+cluster://:secret@a,", "write `memory`, `host`, or a URL"),
        ("redis+ring://:secret@a", "write `memory`, `host`, or a URL"),
        ("redis+cluster://:secret@a?colour=red", "colour"),
    ],
)
def test_a_bad_url_is_refused_with_its_cause_and_without_its_password(url, cause):
    with pytest.raises(ConfigError, match=cause) as error:
        Limiter({"store": url, "policies": {"p": {"limit": "3/hour"}}})
    assert "secret" not in str(error.value)
