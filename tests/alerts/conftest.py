import pytest

from tests.support.alerting import Hook, Watch


@pytest.fixture
def hook():
    with Hook() as hook:
        yield hook


@pytest.fixture
def watch(store, hook):
    watch = Watch(store, hook)
    yield watch
    watch.service.stop()
