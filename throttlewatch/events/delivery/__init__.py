"""Carries events to their destination: an HTTP server, a Kafka topic or a file."""

from throttlewatch.events.delivery.sink import SpoolingSink, check_destination, open_sink

__all__ = ["SpoolingSink", "check_destination", "open_sink"]
