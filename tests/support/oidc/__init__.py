"""`oidc-provider`, the certified OpenID provider for Node.js, on loopback."""

import html
import re
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.built import npm_packages
from tests.support.services import Process, free_port, require

HERE = Path(__file__).parent
SECRET = "the client's secret: 100% +long enough/for HS256"
ROLES = {"viewer": "support", "responder": "soc", "admin": "leads"}
USERS = {
    "ann": {"email": "ann@example.org", "groups": ["support", "soc"]},
    "bob": {"email": "bob@example.org", "groups": ["support"]},
    "cat": {"email": "cat@example.org", "groups": ["sales"]},
    "dan": {"email": "ann@example.org", "email_verified": False, "groups": "leads"},
    "u5": {"preferred_username": "eve", "realm_access": {"roles": ["soc"]}},
    "fay": {"email": "fay@example.org", "_claim_names": {"groups": "src1"}, "_claim_sources": {"src1": {}}},
}


class OidcProviders:
    def __init__(self, client):
        self._client = client

    def add(self, public_url="http://testserver", client=None, **options):
        """A provider with the options of `create` in provider.mjs. Returns our `oidc` settings for it."""
        ours = {"client_id": "throttlewatch", "client_secret": SECRET}
        client = ours | {"redirect_uris": [f"{public_url}/login/oidc/callback"]} | (client or {})
        issuer = self._client.post("/", json={"users": USERS, "client": client, **options}).raise_for_status().text
        return {"issuer": issuer, "roles": ROLES} | ours

    def answer(self, url, user):
        """The method, URL and form with which a browser comes back from `url`, having signed in as `user`."""
        self._client.cookies.clear()
        while url.startswith(str(self._client.base_url)):
            response = self._client.get(f"{url}?user={user}" if "/interaction/" in url else url)
            if action := re.search(r'<form method="post" action="(.*?)"', response.text):
                fields = re.findall(r'name="(\w+)" value="(.*?)"', response.text)
                return "POST", action[1], {name: html.unescape(value) for name, value in fields}
            assert response.is_redirect, response.text
            url = response.headers["Location"]
        return "GET", url, None


@contextmanager
def oidc_providers(directory):
    port = free_port()
    with (
        Process(
            [require("node", "nodejs"), HERE / "provider.mjs", npm_packages(HERE), port], directory / "log", port=port
        ),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, verify=False, timeout=60) as client,
    ):
        yield OidcProviders(client)
