import pytest

from tests.upgrade.release import unpack


@pytest.fixture(autouse=True)
def _where_the_release_ran(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack()
