"""From a file, plain or compressed, to lines of text."""

import codecs
import io
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from throttlewatch.events import MAX_LINE_BYTES
from throttlewatch.ingest.logs.entries import LogError
from throttlewatch.ingest.logs.wrapping import DECOMPRESSION_ERRORS, DECOMPRESSORS

STANDARD_INPUT = "-"
BLOCK_BYTES = 512 * 1024

Progress = Callable[[int], object]
"""Told how many more bytes of a file, as it is on disk, have been read."""


def display_name(path: str | Path) -> str:
    return "standard input" if str(path) == STANDARD_INPUT else str(path)


def is_regular_file(path: str | Path) -> bool:
    """Whether it can be read again, as a pipe cannot."""
    with read_errors(path):
        return str(path) != STANDARD_INPUT and Path(path).is_file()


class _ProgressReader(io.RawIOBase):
    """Reports progress, and fills each read, so that a pipe can be peeked at like a file."""

    def __init__(self, stream: Any, progress: Progress | None) -> None:
        self._stream = stream
        self._progress = progress

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size: int = self._stream.readinto(buffer)
        if self._progress:
            self._progress(size)
        return size


@contextmanager
def open_log(path: str | Path, progress: Progress | None = None) -> Iterator["io.BufferedReader[Any]"]:
    """The bytes of a file or of standard input, decompressed. `peek` shows a whole line at the start."""
    with ExitStack() as stack:
        with read_errors(path):
            raw = sys.stdin.buffer if str(path) == STANDARD_INPUT else stack.enter_context(Path(path).open("rb"))
            stream = io.BufferedReader(_ProgressReader(raw, progress), MAX_LINE_BYTES)
            start = stream.peek()
            if decompress := next((each for magic, each in DECOMPRESSORS.items() if start.startswith(magic)), None):
                stream = io.BufferedReader(_ProgressReader(decompress(stream), None), MAX_LINE_BYTES)
                stream.peek()
        yield stream


@contextmanager
def read_errors(path: str | Path) -> Iterator[None]:
    try:
        yield
    except DECOMPRESSION_ERRORS as error:
        raise LogError(f"{display_name(path)} is a damaged or unfinished compressed file: {error}") from None
    except OSError as error:
        raise LogError(f"cannot read {display_name(path)}: {error.strerror or error}") from None


class Unterminated(list[str]):
    """A file's last line, which has no line end and may be only half written."""


class LineSplitter:
    """Bytes in, whole lines out. Bytes that are not UTF-8 become escapes, and an endless line is cut short."""

    def __init__(self) -> None:
        self._decoder = io.IncrementalNewlineDecoder(
            codecs.getincrementaldecoder("utf-8-sig")("backslashreplace"), translate=True
        )
        self._unfinished = ""

    def feed(self, data: bytes) -> list[str]:
        lines = self._decoder.decode(data).split("\n")
        lines[0] = self._unfinished + lines[0]
        self._unfinished = lines.pop()[: MAX_LINE_BYTES + 1]
        return lines

    def finish(self) -> list[str]:
        """The last line, if it had no line end."""
        line, self._unfinished = self._unfinished + self._decoder.decode(b"", final=True), ""
        return Unterminated([line.removesuffix("\n")] if line else [])


def blocks_of_lines(stream: io.BufferedIOBase, path: str | Path) -> Iterator[list[str]]:
    splitter = LineSplitter()
    while True:
        with read_errors(path):
            data = stream.read(BLOCK_BYTES)
        if not data:
            break
        yield splitter.feed(data)
    yield splitter.finish()
