"""Real PostgreSQL on loopback, and fixtures that run a test on both kinds of state database."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.services import Process, free_port, require, unavailable, wait_for

on_both_databases = pytest.mark.parametrize("state_url", ["sqlite", "postgresql"], indirect=True)


def _programs():
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return Path(found).resolve().parent if found else unavailable("needs PostgreSQL: apt-get install postgresql")


def _own_directory():
    """With what starts a command as its owner, since neither PostgreSQL nor PgBouncer runs as root."""
    directory = Path(tempfile.mkdtemp(prefix="postgres-"))
    if os.geteuid():
        return directory, []
    shutil.chown(directory, "nobody")
    return directory, [require("setpriv", "util-linux"), "--reuid=nobody", "--regid=nogroup", "--clear-groups"]


class Postgres(Process):
    """A new cluster, which `shut_down` and `start` can take away and bring back.

    With `standby_of`, it replicates the one at that port.
    """

    def __init__(self, fsync=False, options=(), standby_of=None):
        programs, port = _programs(), free_port()
        self.directory, self.as_owner = _own_directory()
        data = self.directory / "data"
        create = [programs / "initdb", data, "--username=watch", "--auth=trust", "--no-sync", "--locale=C", "-EUTF8"]
        if standby_of:
            create = [programs / "pg_basebackup", "-D", data, "-h", "127.0.0.1", f"-p{standby_of}", "-Uwatch"]
            create += ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        subprocess.run([*self.as_owner, *create], check=True, capture_output=True, cwd=self.directory)
        usual = ["-h", "127.0.0.1", "-p", port, "-k", "", "-c", f"fsync={fsync}", "-c", "shared_buffers=16MB"]
        command = [*self.as_owner, programs / "postgres", "-D", data, *usual, *options]
        super().__init__(command, self.directory / "log", port=port, cwd=self.directory)

    def start(self):
        super().start()
        ready = [_programs() / "pg_isready", "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        wait_for(lambda: subprocess.run(ready).returncode == 0, "PostgreSQL to take connections")
        return self

    def shut_down(self):
        self.popen.send_signal(signal.SIGINT)
        self.popen.wait()

    def ask(self, sql):
        """Runs one statement, and returns the first value that it gives."""
        import psycopg

        with psycopg.connect(f"postgresql://watch@127.0.0.1:{self.port}/postgres", autocommit=True) as connection:
            answer = connection.execute(sql)
            return answer.fetchone()[0] if answer.description else None

    def new_schema(self):
        """It is quicker to make than a database."""
        self.ask(f"CREATE SCHEMA {(schema := f'test_{secrets.token_hex(6)}')}")
        return schema

    def new_url(self):
        return f"postgresql://watch:s3cret@127.0.0.1:{self.port}/postgres?options=-csearch_path%3D{self.new_schema()}"

    def __exit__(self, *_):
        self.shut_down()
        shutil.rmtree(self.directory)


class PgBouncer(Process):
    """Its `url` leads to a new schema of `postgres`."""

    def __init__(self, postgres, mode):
        program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin") or require("pgbouncer")
        (self.directory, as_owner), port = _own_directory(), free_port()
        (self.directory / "pgbouncer.ini").write_text(
            f"""[databases]
state = host=127.0.0.1 port={postgres.port} dbname=postgres user=watch \
connect_query='SET search_path = {postgres.new_schema()}'
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = {mode}
server_reset_query = DEALLOCATE ALL
"""
        )
        self.url = f"postgresql://watch@127.0.0.1:{port}/state"
        super().__init__([*as_owner, program, "pgbouncer.ini"], self.directory / "log", port=port, cwd=self.directory)

    def __exit__(self, *_):
        self.kill()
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
