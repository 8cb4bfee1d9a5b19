"""Named people for a `site`."""

import re

from fastapi.testclient import TestClient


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
