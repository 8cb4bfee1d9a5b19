import email
import email.policy
import subprocess

import pytest
import requests
from aiosmtpd.controller import Controller

from tests.support.alerting import Hook, Pager, Watch
from tests.support.services import free_port, require
from throttlewatch.analytics.engine.store import EventStore


@pytest.fixture
def hook():
    with Hook() as hook:
        yield hook


@pytest.fixture
def state_url(request):
    """SQLite, unless the test is marked `on_both_databases`."""
    return request.getfixturevalue("postgres_url") if getattr(request, "param", "") == "postgresql" else None


@pytest.fixture
def watch(store, hook, state_url):
    watch = Watch(store, hook, state_url)
    yield watch
    watch.stop()


@pytest.fixture
def pager(tmp_path, hook, state_url):
    pager = Pager(EventStore(tmp_path / "data"), hook, state_url)
    yield pager
    pager.stop()
    assert not pager.store.engine_directory.exists()


class Inbox(list):
    async def handle_DATA(self, _server, _session, envelope):
        self.append((envelope.rcpt_tos, email.message_from_bytes(envelope.content, policy=email.policy.default)))
        return "250 OK"


@pytest.fixture
def inbox():
    """What an SMTP server on loopback has received, as `(recipients, message)`."""
    server = Controller(inbox := Inbox(), hostname="127.0.0.1", port=free_port(), ready_timeout=60)
    inbox.port = server.port
    inbox.url = f"mailto://127.0.0.1:{server.port}?from=alerts@example.com&to=soc@example.com"
    server.start()
    yield inbox
    server.stop()


@pytest.fixture
def chat(hook, monkeypatch):
    """Whatever Apprise posts goes to the local webhook, and to no real service."""
    original = requests.Session.request
    monkeypatch.setattr(
        requests.Session,
        "request",
        lambda session, method, url, **options: original(session, method, hook.url, **options),
    )
    return hook


@pytest.fixture
def certificate(tmp_path, monkeypatch):
    pem = tmp_path / "syslog.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=syslog -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([require("openssl"), *request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    return pem
