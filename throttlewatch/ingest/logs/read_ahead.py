"""Reading a long log in a second process, while this one uses what has been read."""

import copy
import multiprocessing
import pickle
import signal
import socket
import struct
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path

from msgspec import msgpack

from throttlewatch.ingest.logs.blocks import BlockDigest, LineBlock, digest_of, pack
from throttlewatch.ingest.logs.entries import Entry, LogError, decode_entries, encode_entries
from throttlewatch.ingest.logs.files import Progress, is_regular_file, open_log, read_errors
from throttlewatch.ingest.logs.ordering import OutOfOrder, in_time_order_as_read
from throttlewatch.ingest.logs.reader import OPENING_LINES, LogReader

LEAST_BYTES = 8 * 2**20

_SENT_BYTES = 8 * 2**20
"""At once. The child stands still from when it has so much until the parent, which may be busy, has taken it."""
_SIZE = struct.Struct("Q")
_decode_blocks = msgpack.Decoder(list[tuple[str, BlockDigest, bytes]]).decode

Encoding = Callable[[LogReader, Progress], Iterator[bytes]]


def can_read_ahead(reader: LogReader) -> bool:
    """For a long file, which unlike a pipe can be opened again."""
    with read_errors(reader.path):
        return is_regular_file(reader.path) and Path(reader.path).stat().st_size >= LEAST_BYTES


@contextmanager
def reading_ahead(reader: LogReader, progress: Progress) -> Iterator[Iterator[list[Entry]]]:
    """Gives `reader.requests()` with no wait. They may end in `OutOfOrder`, after which `reader` can start again.

    `reader.opening` is known at once, and the rest of `reader` after the last request.
    """
    with _in_a_child(_encoded_requests, reader, progress) as batches:
        first_look = copy.deepcopy(reader)
        for _ in first_look.request_blocks():
            if len(first_look.opening) == OPENING_LINES:
                break
        reader.opening = first_look.opening
        yield map(decode_entries, batches)


@contextmanager
def parsing_ahead(
    reader: LogReader, suspect_statuses: Set[int], progress: Progress
) -> Iterator[Iterator[list[LineBlock]]]:
    """Gives the blocks of `reader.blocks()`. The rest of `reader` is known after the last, or after an error."""
    formats = {format.name: format for format in reader.candidates}

    def decode(encoded: bytes) -> list[LineBlock]:
        blocks = [LineBlock(formats[name], digest, content) for name, digest, content in _decode_blocks(encoded)]
        reader.formats |= {block.format.name: block.format for block in blocks}
        return blocks

    with _in_a_child(partial(_encoded_blocks, suspect_statuses), reader, progress) as encoded:
        yield map(decode, encoded)


def _encoded_requests(reader: LogReader, progress: Progress) -> Iterator[bytes]:
    return map(encode_entries, in_time_order_as_read(reader.request_blocks(progress)))


def _encoded_blocks(suspect_statuses: Set[int], reader: LogReader, progress: Progress) -> Iterator[bytes]:
    with open_log(reader.path, progress) as stream:
        for read in reader.blocks(stream):
            digests = [(lines, digest_of(lines, suspect_statuses)) for lines in read]
            yield encode_entries([(lines.format.name, digest, pack(lines, digest)) for lines, digest in digests])


@contextmanager
def _in_a_child(encoding: Encoding, reader: LogReader, progress: Progress) -> Iterator[Iterator[bytes]]:
    receiving, sending = socket.socketpair()
    child = multiprocessing.get_context("spawn").Process(target=_read, args=(encoding, reader, sending), daemon=True)
    with receiving:
        with sending:
            child.start()
        try:
            yield chain.from_iterable(_received(reader, receiving, progress))
        finally:
            child.kill()
            child.join()


def _read(encoding: Encoding, reader: LogReader, parent: socket.socket) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sizes: list[int] = []
    blocks: list[bytes] = []

    def send(end: tuple[LogReader, Exception | None] | None) -> None:
        message = pickle.dumps((blocks, sum(sizes), end))
        parent.sendall(_SIZE.pack(len(message)))
        parent.sendall(message)
        del blocks[:], sizes[:]

    with suppress(ConnectionError):
        try:
            for block in encoding(reader, sizes.append):
                blocks.append(block)
                if sum(map(len, blocks)) >= _SENT_BYTES:
                    send(None)
            send((reader, None))
        except (LogError, OutOfOrder) as error:
            send((reader, error))


def _received(reader: LogReader, child: socket.socket, progress: Progress) -> Iterator[list[bytes]]:
    def receive(size: int) -> bytes:
        """In one call if it can, since after each a thread may wait 5 ms for the interpreter."""
        data = b""
        with suppress(OSError):
            while len(data) < size and (more := child.recv(size - len(data), socket.MSG_WAITALL)):
                data += more
        if len(data) < size:
            raise LogError(f"the process that was reading {reader.name} has died")
        return data

    end = None
    while not end:
        blocks, size, end = pickle.loads(receive(*_SIZE.unpack(receive(_SIZE.size))))
        progress(size)
        yield blocks
    finished, error = end
    if not isinstance(error, OutOfOrder):
        vars(reader).update(vars(finished))
    if error:
        raise error
