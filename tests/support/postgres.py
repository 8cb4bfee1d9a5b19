"""Real PostgreSQL on loopback, and fixtures that run a test on both kinds of state database."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.services import Process, free_port, unavailable, wait_for

on_both_databases = pytest.mark.parametrize("state_url", ["sqlite", "postgresql"], indirect=True)


def _programs():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else unavailable("needs PostgreSQL: apt-get install postgresql")


class Postgres(Process):
    """A new cluster, which `shut_down` and `start` can take away and bring back."""

    def __init__(self, fsync=False):
        programs, port = _programs(), free_port()
        self.directory = Path(tempfile.mkdtemp(prefix="postgres-"))
        as_owner = []
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            shutil.chown(self.directory, "nobody")
            as_owner = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        data = self.directory / "data"
        initdb = [programs / "initdb", data, "--username=watch", "--auth=trust", "--no-sync", "--locale=C", "-EUTF8"]
        subprocess.run([*as_owner, *initdb], check=True, capture_output=True, cwd=self.directory)
        options = ["-h", "127.0.0.1", "-p", port, "-k", "", "-c", f"fsync={fsync}", "-c", "shared_buffers=16MB"]
        command = [*as_owner, programs / "postgres", "-D", data, *options]
        super().__init__(command, self.directory / "log", port=port, cwd=self.directory)

    def start(self):
        super().start()
        ready = [_programs() / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        wait_for(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL to take connections")
        return self

    def shut_down(self):
        self.popen.send_signal(signal.SIGINT)
        self.popen.wait()

    def new_url(self):
        """Of a schema of its own, which is quicker to make than a database."""
        import psycopg

        url, schema = f"postgresql://watch:s3cret@127.0.0.1:{self.port}/postgres", f"test_{secrets.token_hex(6)}"
        with psycopg.connect(url) as connection:
            connection.execute(f"CREATE SCHEMA {schema}")
        return f"{url}?options=-csearch_path%3D{schema}"

    def __exit__(self, *_):
        self.shut_down()
        shutil.rmtree(self.directory)


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    return postgres.new_url()


@pytest.fixture(params=["sqlite", "postgresql"])
def state_url(request):
    """The `state` setting."""
    return request.getfixturevalue("postgres_url") if request.param == "postgresql" else None


@pytest.fixture
def state(state_url, tmp_path):
    from throttlewatch.state.settings import StateSettings

    with StateSettings(state=state_url).open_state_in(tmp_path / "data") as state:
        yield state
