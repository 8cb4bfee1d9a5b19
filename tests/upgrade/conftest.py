import pytest

from tests.upgrade.release import RELEASES


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]
