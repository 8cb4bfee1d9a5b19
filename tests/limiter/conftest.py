import asyncio
import itertools
import os

import pytest
import redis

from tests.support.limiter import Clock, Collector
from tests.support.services import redis_server
from throttlewatch.limiter import Limiter
from throttlewatch.limiter.stores.host import server
from throttlewatch.limiter.stores.redis import link

_services = (f"service-{number}" for number in itertools.count())


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def sink():
    return Collector()


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as process:
        yield process.url


@pytest.fixture
def build(clock):
    """Makes limiters on the test's clock, each with counters of its own, and closes them."""
    made = []

    def make(policies, sink=None, clock=clock, **settings):
        made.append(Limiter({"service": next(_services), "policies": policies, **settings}, clock=clock, sink=sink))
        return made[-1]

    yield make
    for limiter in made:
        limiter.close()


@pytest.fixture
def as_worker(monkeypatch):
    """This process counts as a worker, and it and its children as one server."""
    monkeypatch.setattr(server, "may_be_worker", lambda: True)
    monkeypatch.setattr(server, "server_pid", lambda pid=os.getpid(): pid)  # noqa: B008


@pytest.fixture(params=["threads", "event loop"])
def hit(request):
    """Charges a key under the policy `p`."""
    with asyncio.Runner() as runner:
        if request.param == "threads":
            yield lambda limiter, key: limiter.hit("p", key)
        else:
            yield lambda limiter, key: runner.run(limiter.ahit("p", key))


@pytest.fixture(params=["memory", "host", "redis"])
def store(request, clock, monkeypatch):
    """The settings for each store. Redis runs the real script, but reads the test's clock and expires nothing."""
    if request.param == "host":
        request.getfixturevalue("as_worker")
    if request.param != "redis":
        yield {}
        return
    url = request.getfixturevalue("redis_url")
    script = link.SCRIPT.replace(b"time[1] * 1000000 + time[2]", b"tonumber(redis.call('GET', 'now'))")
    monkeypatch.setattr(link, "SCRIPT", script.replace(b"/ 1000) + 1000", b"/ 1000) + 1000000"))
    with redis.Redis.from_url(url) as client:
        clock.on_change = lambda: client.set("now", clock.microseconds)
        clock.on_change()
        yield {"store": url, "store_timeout": 30}


@pytest.fixture
def limited(build, store):
    """`build`, once for each store."""
    made = []

    def make(policies, **settings):
        made.append(build(policies, **store, **settings))
        return made[-1]

    yield make
    assert not any(limiter.engine.store.faults() for limiter in made)
