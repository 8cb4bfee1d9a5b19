import itertools

import pytest
import redis

from tests.support.limiter import Clock, Collector
from tests.support.services import redis_server
from throttlewatch.limiter import Limiter
from throttlewatch.limiter.stores import redis_link as link

_services = (f"service-{number}" for number in itertools.count())


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def sink():
    return Collector()


@pytest.fixture(scope="session")
def redis_url(tmp_path_factory):
    with redis_server(tmp_path_factory.mktemp("redis")) as server:
        yield server.url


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


@pytest.fixture(params=["memory", "redis"])
def store(request, clock, monkeypatch):
    """The settings for each store. Redis runs the real script, but reads the test's clock and expires nothing."""
    if request.param == "memory":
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
    assert not any(limiter.engine.store.was_degraded() for limiter in made)
