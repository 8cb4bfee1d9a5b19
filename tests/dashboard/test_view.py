from datetime import datetime

import pytest

from throttlewatch import ThrottlewatchError
from throttlewatch.dashboard import formatting
from throttlewatch.dashboard.view import between, parse_view

NOW = datetime.fromisoformat("2026-06-01T12:00:30Z").timestamp()


@pytest.mark.parametrize(
    ("query", "start", "end"),
    [
        ({}, "06-01T11:01", "06-01T12:01"),
        ({"range": "7D", "service": ""}, "05-25T12:01", "06-01T12:01"),
        ({"range": "1.5 hours"}, "06-01T10:31", "06-01T12:01"),
        ({"from": "2026-06-01"}, "06-01T00:00", "06-01T12:01"),
        ({"from": "2026-06-01t10:00:59.5z", "to": "2026-06-01 10:01:01"}, "06-01T10:00", "06-01T10:02"),
        ({"from": "2026-06-01T10:00:00 02:00", "to": "2026-06-01T10:00Z"}, "06-01T08:00", "06-01T10:00"),
        ({"to": "2026-06-01T10:00", "tz": "Asia/Kolkata"}, "06-01T03:30", "06-01T04:30"),
    ],
)
def test_a_range_is_whole_minutes(query, start, end):
    scope = parse_view(query, NOW).scope
    assert between(scope.start, scope.end) == {"from": f"2026-{start}:00Z", "to": f"2026-{end}:00Z"}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("from", value) for value in ("01/02/2026", "0001-01-01", "2030-01-01")],
        *[("range", value) for value in ("0m", "24", "soon", "99999d")],
        *[("tz", value) for value in ("Mars/Olympus", "../UTC", "Europe")],
        *[("network", value) for value in ("10.0.0.0/8", "2001:db8::/64", "office")],
        ("mode", "both"),
    ],
)
def test_a_bad_parameter_is_named(name, value):
    with pytest.raises(ThrottlewatchError, match=f"`{name}`"):
        parse_view({name: value}, NOW)


@pytest.mark.parametrize("typed", ["America/New_York", " america/new york ", "New York"])
def test_a_zone_is_known_by_its_name_or_its_city(typed):
    assert parse_view({"tz": typed}, NOW).link("/") == "/?tz=America/New_York"


def test_links_carry_the_state():
    view = parse_view({"range": "6h", "policy": "a&b", "q": "x", "before": "1.2.s"}, NOW)
    assert view.link("/alerts") == "/alerts?range=6h&policy=a%26b"
    assert view.here(policy=None) == "?range=6h&q=x"
    assert view.moved(-1, -1) == "?policy=a%26b&q=x&from=2026-06-01T00:01:00Z&to=2026-06-01T06:01:00Z"
    assert view.moved(-0.5, 0.5) == "?policy=a%26b&q=x&range=12h"


def test_wording():
    assert [formatting.duration(seconds) for seconds in (0, 0.25, 59.99, 3725, 90_000)] == [
        "0 s",
        "0.25 s",
        "1 min",
        "1 h 2 min",
        "1 d 1 h",
    ]
    assert [formatting.percent(share) for share in (None, 0, 1e-5, 0.25)] == ["unknown", "0.0%", "<0.1%", "25.0%"]
    assert formatting.visible("é\u202ea\n") == "é\\u202ea\\n"
