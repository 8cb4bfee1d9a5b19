"""PostgreSQL as production runs it: behind PgBouncer, over TLS, and after a failover."""

import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import psycopg
import pytest

from tests.support.alerting import Hook, Watch
from tests.support.postgres import PgBouncer, Postgres
from tests.support.services import require
from throttlewatch.state import StateUnavailable
from throttlewatch.state.database import PostgresState
from throttlewatch.state.leadership import election
from throttlewatch.state.settings import StateSettings
from throttlewatch.state.tables import leases


@pytest.mark.parametrize("mode", [pytest.param("session", marks=pytest.mark.long), "transaction"])
def test_schedulers_and_locks_work_through_pgbouncer(postgres, mode, store, caplog):
    def take_lock():
        with locks.hold("write"):
            pass

    with PgBouncer(postgres, mode) as pooler, Hook() as hook, ThreadPoolExecutor() as pool:
        leader, standby = Watch(store, hook, pooler.url), Watch(store, hook, pooler.url)
        leader.refuse(101)
        assert [watch.run(1) for watch in (standby, leader)] == [False, True]
        leader.stop()
        assert standby.run(70, beat=True)
        standby.stop()
        assert hook.heard() == [("firing", "client-throttles"), ("resolved", "client-throttles")]

        with closing(StateSettings(state=pooler.url).open_shared_locks()) as locks:
            with locks.hold("write", ["a"], lapse_seconds=60):
                taken = pool.submit(take_lock)
                assert wait([taken], timeout=0.2).not_done
            taken.result()
        assert "going on without" not in caplog.text
        with psycopg.connect(pooler.url) as next_client:  # It gets a server's connection that we have used.
            assert next_client.execute("SHOW idle_in_transaction_session_timeout").fetchone() == ("0",)
            assert next_client.execute("SELECT * FROM pg_prepared_statements").fetchall() == []


def test_a_pooled_connection_that_has_become_read_only_is_replaced(postgres_url, caplog):
    read_only = "SET default_transaction_read_only = on"
    with PostgresState(postgres_url) as state, closing(StateSettings(state=postgres_url).open_shared_locks()) as locks:
        with state.writing() as db:
            db.exec_driver_sql(read_only)
        assert election(state).campaign()

        with locks.hold("write"):
            pass
        [stale] = locks._idle
        stale.execute(read_only)
        stale.commit()
        with locks.hold("write"):
            assert (stale.closed, "going on without" in caplog.text) == (True, False)


def test_a_lease_that_a_failover_lost_is_not_given_out_again_under_its_number(postgres_url):
    with PostgresState(postgres_url) as state:
        first, second = election(state), election(state)
        first.campaign()
        with state.writing() as db:
            db.execute(leases.table.delete())
            db.exec_driver_sql("SELECT pg_sleep(0.002)")
        assert (bool(second.campaign()), first.campaign()) == (True, None)


def test_verify_full_trusts_the_system_s_authorities_unless_it_is_given_others(tmp_path, monkeypatch):
    def connect(url):
        with PostgresState(f"{url}&sslmode=verify-full") as state, state.reading() as db:
            return db.exec_driver_sql("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()").scalar()

    server = Postgres(options=["-c", "ssl=on"])
    key, certificate = (server.directory / "data" / name for name in ("server.key", "server.crt"))
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=localhost"
    command = [*server.as_owner, require("openssl"), *request.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True, cwd=server.directory)
    monkeypatch.setenv("HOME", str(tmp_path))
    with server:
        by_address = server.new_url()
        by_name = by_address.replace("@127.0.0.1", "@localhost") + "&hostaddr=127.0.0.1"
        with pytest.raises(StateUnavailable, match="certificate verify failed"):
            connect(by_name)
        assert connect(f"{by_name}&sslrootcert={certificate}")
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert connect(by_name)
        with pytest.raises(StateUnavailable, match="does not match host name"):
            connect(by_address)
