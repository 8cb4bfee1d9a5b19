"""A search or a link leads to the events that it names, and to no others."""

import html
import re
from urllib.parse import parse_qsl

import pytest

from tests.support.events import attempt, rejection, snapshot
from tests.support.variants import long


@pytest.fixture
def callers(site):
    site.write(
        [
            rejection(client="acme", ip="192.0.2.4", user="ann@acme.test", request_id="request-1"),
            rejection(client="acme-2", ip="192.0.2.44", user="joann@acme.test", request_id="request-12"),
            rejection(client="web", ip="2001:db8::1", target="ann@acme.test", endpoint=""),
            rejection(client="gateway", ip="2001:db8:0:0:0:0:0:2"),
            attempt(client="web", ip="198.51.100.1", target="bo"),
            attempt(client="other", ip="198.51.100.1", target="bob"),
            snapshot(endpoint="", policy="*"),
        ]
    )
    return site


def clients(site, query):
    return sorted(row["client"] for row in site.panel("events", **query)["rows"])


def follow(site, page, text):
    """The parameters of the link with this text."""
    link = re.search(rf'href="([^"]*)"[^>]*>{re.escape(text)}<', page)[1]
    return dict(site.viewer.get("/events?" + html.unescape(link).partition("?")[2]).url.params)


@pytest.mark.parametrize("length", ["30d", *long("1h")])
def test_a_whole_name_gives_that_caller_and_offers_the_wider_matches(callers, length):
    for text, exact, wider in [
        ("192.0.2.4", ["acme"], ["acme", "acme-2"]),
        (" ANN@acme.test ", ["acme", "web"], ["acme", "acme-2", "web"]),
        ("nn@acme.test", [], ["acme", "acme-2", "web"]),
        ("acme", ["acme"], ["acme", "acme-2", "web"]),
        ("request-1", ["acme"], ["acme", "acme-2"]),
        ("2001:0DB8::0001", ["web"], ["web"]),
        ("2001:db8:0:0:0:0:0:2", ["gateway"], ["gateway"]),
    ]:
        page = callers.viewer.get("/events", params={"q": text, "range": length})
        assert clients(callers, dict(page.url.params)) == exact, text
        assert callers.panel("timeline", **page.url.params)["total"]["rejections"] == len(exact)
        assert clients(callers, follow(callers, page.text, "Show all that contain this text")) == wider


def test_other_text_is_looked_for_anywhere_and_attempts_are_searched_alike(callers):
    for query, expected in [({"q": "192.0.2."}, ["acme", "acme-2"]), ({"q": "bo", "table": "attempts"}, ["web"])]:
        assert clients(callers, dict(callers.viewer.get("/events", params=query).url.params)) == expected


def test_users_and_request_ids_are_columns_that_filter(callers):
    listed = callers.html("events")
    for text, name in [("joann@acme.test", "user"), ("request-12", "request_id")]:
        query = follow(callers, listed, text)
        assert (query, clients(callers, query)) == ({name: text}, ["acme-2"])
        assert "Remove this filter" in callers.viewer.get("/events", params=query).text


def test_the_row_of_no_endpoint_leads_to_its_own_events(callers):
    query = follow(callers, callers.html("breakdown", by="endpoint"), "(none)")
    assert clients(callers, query) == ["web"]
    assert [row["name"] for row in callers.panel("breakdown", **query)["rows"]] == [""]
    assert "endpoint = ''" in callers.panel("events", **query)["sql"]
    assert "(none)" in callers.panel("choices")["endpoint"]


def test_a_search_that_finds_no_rejection_leads_on_to_the_login_attempts(callers):
    [link] = re.findall(r'href="/events\?([^"]*)">Look among the login attempts', callers.html("events", q="bob"))
    assert [row["target"] for row in callers.panel("events", **dict(parse_qsl(html.unescape(link))))["rows"]] == ["bob"]
