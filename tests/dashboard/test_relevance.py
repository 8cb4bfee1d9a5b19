"""A filter keeps only the alerts that bear on it, in tiles, charts, lists and backtests."""

import pytest

from tests.support.attack import at, two_services
from tests.support.events import rejection

GUESSER, SCRAPER, RATE = ("client-throttles", "guesser"), ("client-throttles", "scraper"), ("sustained-429-rate", None)


def about(rows):
    return {(row["rule"], row["labels"].get("client")) for row in rows}


@pytest.mark.parametrize("origin", ["live", pytest.param("import", marks=pytest.mark.long)])
def test_only_the_alerts_whose_events_match(site, origin):
    site.write(two_services(), origin)
    site.evaluate()
    for filters, expected in [
        ({}, {GUESSER, SCRAPER, RATE}),
        ({"service": "shop"}, {GUESSER, RATE}),
        ({"service": "maps"}, {SCRAPER}),
        ({"service": "billing"}, set()),
        ({"endpoint": "/login"}, {GUESSER, RATE}),
        ({"endpoint": "/search"}, set()),
        ({"endpoint": "/rare"}, {SCRAPER}),
        ({"service": "maps", "endpoint": "/login"}, set()),
        ({"policy": "api"}, {SCRAPER}),
        ({"label": "plan=free"}, {SCRAPER}),
    ]:
        query = filters | {"range": "6h"}
        assert about(site.panel("alerts", **query)["rows"]) == expected, filters
        assert about(site.panel("firing", **query)["rows"]) == (expected if origin == "live" else set()), filters
        if origin == "live":
            assert about(site.panel("backtest", **query)["rows"]) == expected, filters
            assert site.panel("summary", **query)["current"]["alerts"] == len(expected), filters
            assert site.panel("timeline", **query)["spans"].keys() == {rule for rule, _ in expected}, filters


def test_of_an_alert_that_lasts_only_the_events_near_the_range_count(site):
    steady = [rejection(ts=at(-second), client="steady") for second in range(0, 10 * 3600, 30)]
    site.write([*steady, *(rejection(ts=at(-8 * 3600), client="steady", endpoint=f"/early/{n}") for n in range(9))])
    site.evaluate()
    for length, count in [("15m", 0), ("6h", 1)]:
        assert site.panel("alerts", endpoint="/early/8", range=length)["count"] == count, length
