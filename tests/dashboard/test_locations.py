"""Where callers come from, their labels and trace ids, and their login attempts."""

from tests.support.events import attempt, rejection
from tests.support.geoip import write_databases

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def write_callers(site):
    site.write([rejection(ip="203.0.113.7", labels={"plan": "a=<b>"}) for _ in range(3)])
    site.write([rejection(ip="198.51.100.1", trace_id=TRACE), rejection(ip="192.0.2.1", labels={"plan": "pro"})])
    site.write([attempt(ip="2001:db8::1", target=name) for name in ("ann", "ann", "bob", "cy")])
    site.write([attempt(ip="2001:db8::1", target="dee", refunded=True)])


def test_locations_are_listed_and_filter_like_labels_and_trace_ids(site, tmp_path):
    site.store.geoip_files = write_databases(tmp_path)
    write_callers(site)
    top = site.panel("locations")
    assert [tuple(row.values()) for field in ("country", "asn") for row in top[field]["rows"]] == [
        ("JP", "", 0, 4),
        ("NO", "", 3, 0),
        ("BR", "", 1, 0),
        ("64497", "Example Mobile", 0, 4),
        ("64496", "Example <Hosting>", 3, 0),
    ]
    assert "AS64496 Example &lt;Hosting&gt;" in site.html("locations")
    assert "/panels/locations" in site.viewer.get("/?range=1h").text
    for query, count in [
        ({"country": "no"}, 3),
        ({"asn": "as64496"}, 3),
        ({"label": "plan=a=<b>"}, 3),
        ({"q": TRACE}, 1),
    ]:
        found = site.panel("events", **query)
        assert len(found["rows"]) == site.panel("summary", **query)["current"]["rejections"] == count
        assert len(site.viewer.post("/api/sql", content=found["sql"]).json()["rows"]) == count
    shown = site.html("events")
    assert [text in shown for text in ("/events?country=", "a=&lt;b&gt;", TRACE)] == [True] * 3


def test_without_geoip_nothing_shows_empty(site):
    write_callers(site)
    assert not site.html("locations").strip()
    assert [text for text in ("/events?country=", "<dt>asn", "<dt>country") if text in site.html("events")] == []


def test_an_address_that_was_never_refused_shows_its_attempts(site):
    write_callers(site)
    assert not site.panel("notices", ip="2001:db8::1")["range_is_empty"]
    assert "4 failures on 3 accounts, and 1 login to 1 account" in " ".join(
        site.html("attempts", ip="2001:db8::1").split()
    )
    assert not site.html("attempts", ip="203.0.113.7").strip()
    assert [row["target"] for row in site.panel("events", table="attempts", q="ANN")["rows"]] == ["ann", "ann"]


def test_a_wrong_filter_is_named(site):
    for query in [{"asn": "example"}, {"asn": "4294967296"}, {"label": "plan"}]:
        answer = site.viewer.get("/api/panels/events", params=query)
        assert (answer.status_code, f"`{next(iter(query))}`" in answer.json()["detail"]) == (400, True)
