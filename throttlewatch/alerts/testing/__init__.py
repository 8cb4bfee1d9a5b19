"""Rule tests: timelines of traffic, with the alerts expected of them."""
