"""Reads and unpacks a posted body, within limits that are checked as it grows."""

import asyncio
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import zstandard
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from throttlewatch import ThrottlewatchError
from throttlewatch.state.people_records import Actor

Body = TypeVar("Body")

MAX_BODY_BYTES = 64 * 2**20
"""Both as sent and decompressed."""
LARGE_BODY_BYTES = 8 * 2**20
"""More than the limiter ever posts."""
MAX_LINES = 500_000
_SECONDS_TO_SEND = 20
_SLICE_BYTES = 512  # No more than about 17 MB comes of one slice, however it was compressed.

_DECOMPRESSORS: dict[str, Callable[[], Callable[[], Any]]] = {
    "zstd": lambda: zstandard.ZstdDecompressor().decompressobj,
    "gzip": lambda: lambda: zlib.decompressobj(wbits=31),
}


class Exceeds(Exception):
    """The body decompresses to more than was allowed."""


async def read_body(request: Request, most_bytes: int) -> bytes:
    """For anything but events. A sender that stalls must not keep its turn among the requests that are served."""
    body = bytearray()
    try:
        async with asyncio.timeout(_SECONDS_TO_SEND):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most_bytes:
                    raise HTTPException(413, f"the body is larger than the limit of {most_bytes // 1024:,} KiB")
    except (ClientDisconnect, TimeoutError):
        raise too_slow() from None
    return bytes(body)


def decode_body(body: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(body or b"{}", type=kind)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ThrottlewatchError(f"the body: {error}") from None


def too_slow() -> HTTPException:
    return HTTPException(408, "the body did not arrive in time", {"Connection": "close"})


def too_large(what: str) -> HTTPException:
    return HTTPException(413, f"the body {what}: send it in smaller parts")


def wrong_service(sender: Actor, service: str) -> HTTPException:
    return HTTPException(403, f"this token is for the service {sender.service}, and not for {service[:100]!r}")


def unpack(body: bytes, encoding: str, most_bytes: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in _DECOMPRESSORS:
        try:
            body = _decompress(body, _DECOMPRESSORS[encoding](), most_bytes)
        except (zlib.error, zstandard.ZstdError, EOFError) as error:
            raise HTTPException(400, f"the body is not valid {encoding}: {error}") from None
    elif encoding not in ("", "identity"):
        raise HTTPException(415, "Content-Encoding is zstd, gzip or absent")
    return body


def _decompress(body: bytes, new_frame: Callable[[], Any], most_bytes: int) -> bytes:
    pieces, size, frames, frame = [], 0, 0, None
    for start in range(0, len(body), _SLICE_BYTES):
        rest = body[start : start + _SLICE_BYTES]
        while rest:
            if frame is None:
                frame, frames = new_frame(), frames + 1
            pieces.append(frame.decompress(rest))
            size += len(pieces[-1])
            if size > most_bytes:
                raise Exceeds
            if frames > MAX_LINES:
                raise too_large(f"has more than {MAX_LINES:,} compressed frames")
            rest, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("it is cut off")
    return b"".join(pieces)
