"""From stored events to alerts, live and in backtests."""
