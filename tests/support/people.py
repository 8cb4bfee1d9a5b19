"""Named people for a `site`, and a real OpenID Connect provider on loopback."""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from fastapi.testclient import TestClient
from filelock import FileLock

from tests.support.services import ROOT, Process, free_port, unavailable

PROVIDER = ("oidc-provider-mock==0.3.4", "authlib==1.6.5")
USERS = [
    {"sub": "u1", "email": "ann@example.org", "groups": ["support", "soc"]},
    {"sub": "u2", "email": "bob@example.org", "groups": ["support"]},
    {"sub": "u3", "email": "cat@example.org", "groups": ["sales"]},
    {"sub": "u4", "email": "ann@example.org", "email_verified": False, "groups": "leads"},
    {"sub": "u5", "preferred_username": "eve", "realm_access": {"roles": ["soc"]}},
]
ROLES = {"viewer": "support", "responder": "soc", "admin": "leads"}


def _provider_packages():
    """Apart from ours, since the provider needs an older Authlib than we do."""
    directory = ROOT / ".cache" / "-".join(PROVIDER).replace("==", "-")
    directory.parent.mkdir(exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            with tempfile.TemporaryDirectory(dir=directory.parent) as scratch:
                install = [sys.executable, "-m", "pip", "install", "-q", "--target", f"{scratch}/packages", *PROVIDER]
                if (result := subprocess.run(install, capture_output=True, text=True)).returncode:
                    unavailable(f"needs {PROVIDER[0]}, which pip could not install:\n{result.stderr[-1000:]}")
                Path(scratch, "packages").rename(directory)
    return directory


@contextmanager
def oidc_provider(directory):
    """Yields its URL."""
    port, users = free_port(), (part for user in USERS for part in ("--user-claims", json.dumps(user)))
    command = [sys.executable, "-m", "oidc_provider_mock", "--port", port, "--require-nonce", "true", *users]
    with Process(command, directory / "provider.log", port=port, env={"PYTHONPATH": str(_provider_packages())}):
        yield f"http://127.0.0.1:{port}"


def new_token(site, name, role, **more):
    return site.admin.post("/api/tokens", json={"name": name, "role": role, **more}).raise_for_status().json()["token"]


def script(site, name, role):
    return TestClient(site.app, headers={"Authorization": f"Bearer {new_token(site, name, role)}"})


def logged_in(site, token):
    browser = TestClient(site.app, follow_redirects=False)
    assert browser.post("/login", data={"token": token}).status_code == 303
    return browser


def csrf(browser):
    return {"X-CSRF-Token": re.search(r'name="csrf-token" content="(\w+)"', browser.get("/alerts?range=1h").text)[1]}


def audited(site, *columns, **query):
    """Oldest first."""
    rows = site.admin.get("/api/panels/audit", params=query).raise_for_status().json()["rows"]
    return [tuple(row[column] for column in columns) for row in reversed(rows)]
