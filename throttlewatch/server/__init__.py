"""The server process: the web application, tokens, settings, metrics and wiring."""

PARTS = ("ingest", "alerts", "dashboard")
