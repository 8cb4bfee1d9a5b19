"""Sends events in ArcSight's Common Event Format, each as an RFC 5424 syslog message."""

import socket
import ssl
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from functools import cache
from importlib.metadata import version
from urllib.parse import urlsplit

from throttlewatch.notify.notification import CefEvent
from throttlewatch.times import iso

_LOCAL0 = 16 * 8
_version = cache(version)


def send(url: str, events: Iterable[CefEvent], now: datetime, seconds: float) -> None:
    lines = [_line(event, now).encode() for event in events]
    parts = urlsplit(url)
    address = (parts.hostname, parts.port or (6514 if parts.scheme == "tls" else 514))
    if parts.scheme == "udp":
        family, kind, _, _, destination = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as datagrams:
            datagrams.connect(destination)
            for line in lines:
                datagrams.send(line)
        return
    with socket.create_connection(address, seconds) as connection:
        if parts.scheme == "tcp":
            connection.sendall(b"".join(line + b"\n" for line in lines))
            return
        with ssl.create_default_context().wrap_socket(connection, server_hostname=parts.hostname) as secured:
            secured.sendall(b"".join(b"%d %b" % (len(line), line) for line in lines))
            with suppress(OSError):  # Closing with the server's session tickets unread would reset the connection.
                secured.unwrap()


def _line(event: CefEvent, now: datetime) -> str:
    level, weight = {"info": (6, 3), "warning": (4, 6), "critical": (2, 9)}[event.severity]
    extension = " ".join(f"{field}={_escaped(str(value))}" for field, value in event.fields.items() if value)
    return (
        f"<{_LOCAL0 + level}>1 {iso(now)} {socket.gethostname()} throttlewatch - - - CEF:0|Throttlewatch|Throttlewatch|"
        f"{_version('throttlewatch')}|{event.signature}|{event.name}|{weight}|{extension}"
    )


def _escaped(value: str) -> str:
    escaped = value[:1000].translate({ord("\\"): r"\\", ord("="): r"\=", ord("\n"): r"\n", ord("\r"): r"\r"})
    return "".join(character if character.isprintable() else "?" for character in escaped)
