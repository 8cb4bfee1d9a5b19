"""Taking off what stands between a file and a server's own lines: compression, Docker, CRI and syslog."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any

import lz4.frame
import msgspec

from throttlewatch.events import MAX_LINE_BYTES

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x5d\0\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
    b"\x50\x2a\x4d\x18": zstd.open,  # pzstd
    b"\x04\x22\x4d\x18": lz4.frame.open,
}
"""By the bytes with which a file begins."""

DECOMPRESSION_ERRORS = (EOFError, zlib.error, gzip.BadGzipFile, lzma.LZMAError, zstd.ZstdError, RuntimeError)
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".lzma", ".zst", ".zstd", ".lz4", ".Z", ".lz", ".lzo", ".br", ".zip")

_ISO_TIME = r"\d{4}-\d\d-\d\dT[\d:.,]++(?:Z|[+-][\d:]++)"
_BSD_TIME = r"[A-Z][a-z]{2} ++\d\d?+ (?:\d{4} )?+\d\d:[\d:.]++"
_PRIORITY = r"(?:\d++ )?<\d{1,3}>"  # Over TCP, the message's length may come first.
_STRUCTURED_DATA = r'(?:-|(?:\[(?:[^]"]++|"(?:[^"\\]++|\\.)*+")*+\])++)'
_TAG = r'[^\s":\[]++(?:\[\d++\])?+: '
_FRAMES = (
    r'(?P<docker>\{ ?"log":)',
    rf"{_ISO_TIME} (?P<stream>stdout|stderr) (?P<cri>[FP])(?::\S*+)?+(?: |$)",
    rf"(?P<syslog>{_PRIORITY}1(?: \S++){{5}} {_STRUCTURED_DATA}(?: \ufeff?+ ?+|$)"  # RFC 5424
    rf'|(?:{_PRIORITY})?+(?:{_BSD_TIME}|{_ISO_TIME}) (?:[^\s"]++ ){{0,2}}?{_TAG}'  # RFC 3164, rsyslog and journalctl
    rf"|(?:{_PRIORITY})?+(?:{_BSD_TIME}|{_ISO_TIME}) (?:\S++ )??(?=last message repeated )"
    rf"|(?:{_BSD_TIME}|{_ISO_TIME}) \S++ [\w./-]++\[\d++\] "  # Of RFC 5424, as rsyslog saves it
    rf"|{_PRIORITY}(?:{_TAG})?+)",
    rf"{_ISO_TIME} (?!(?:DBG|INF|WRN|ERR) )",  # docker logs --timestamps, and not Traefik's own messages
    r"[\w.-]++ ++\| ",  # docker compose logs
    r"\[pod/\S++ ",  # kubectl logs --prefix
)
_BARE = r'\d{1,3}+\.|\{"(?!log")'  # How most lines with no wrapping begin, which is quick to see.
_frame = re.compile(rf"(?!{_BARE})[\0\ufeff ]*+(?:{'|'.join(_FRAMES)})", re.ASCII).match
_repeated = re.compile(
    r" ?(?:message repeated (\d{1,18}) times: \[ ?(.*)\]|last message repeated (\d{1,18}) times?)\s*$"
)
_MOST_LAYERS = 3


class _DockerLine(msgspec.Struct, gc=False):
    log: str
    stream: str = ""


_decode_docker = msgspec.json.Decoder(_DockerLine).decode


class Unwrapped(msgspec.Struct):
    """A server's lines, each in the place of the file's line that ends it. The place of an earlier part is empty.

    `as_written` has the file's own lines; for one in parts, its first. `repeats` says, by place, for how many lines
    one stands.
    """

    lines: list[str]
    as_written: list[str]
    repeats: dict[int, int]


class Unwrapper:
    """Takes one file's lines in order. Each line is judged by itself, and one with no wrapping stays as it is."""

    def __init__(self) -> None:
        self.unfinished: dict[str, tuple[str, str]] = {}
        """By stream, the start of a line that a container runtime has split, and the file's line that began it."""
        self._previous = ""

    def unwrap(self, written: list[str]) -> Unwrapped:
        result = Unwrapped(written, written, {})
        for _ in range(_MOST_LAYERS):
            frames = list(map(_frame, result.lines))
            if not any(frames):
                break
            if result.lines is written:
                result = Unwrapped(written.copy(), written.copy(), {})
            self._take_off(frames, result)
        if written:
            self._previous = result.lines[-1]
        return result

    def _take_off(self, frames: list[re.Match[str] | None], result: Unwrapped) -> None:
        lines = result.lines
        for at, frame in enumerate(frames):
            if frame is None or len(line := lines[at]) > MAX_LINE_BYTES:
                continue
            kind = frame.lastgroup
            if kind == "docker":
                try:
                    docker = _decode_docker(line[frame.start(kind) :])
                except (msgspec.DecodeError, RecursionError):
                    continue
                lines[at] = docker.log.rstrip("\r\n")
                if self.unfinished or lines[at] == docker.log:
                    self._join(docker.stream, docker.log.endswith("\n"), at, result)
                continue
            lines[at] = line = line[frame.end() :]
            if kind == "cri":
                if self.unfinished or frame[kind] == "P":
                    self._join(frame["stream"], frame[kind] == "F", at, result)
            elif kind == "syslog" and "message repeated " in line:
                self._note_repeat(line, at, result)

    def _join(self, stream: str, is_last_part: bool, at: int, result: Unwrapped) -> None:
        start, result.as_written[at] = self.unfinished.pop(stream, ("", result.as_written[at]))
        result.lines[at] = (start + result.lines[at])[: MAX_LINE_BYTES + 1]
        if not is_last_part:
            self.unfinished[stream], result.lines[at] = (result.lines[at], result.as_written[at]), ""

    def _note_repeat(self, message: str, at: int, result: Unwrapped) -> None:
        if repeat := _repeated.match(message):
            result.repeats[at] = int(repeat[1] or repeat[3])
            result.lines[at] = repeat[2] if repeat[1] else result.lines[at - 1] if at else self._previous
