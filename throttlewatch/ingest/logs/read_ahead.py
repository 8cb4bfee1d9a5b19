"""Reading a long access log in a second process, while this one uses its requests."""

import copy
import multiprocessing
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from throttlewatch.ingest.logs.entries import Entry, LogError, decode_entries, encode_entries
from throttlewatch.ingest.logs.files import Progress, is_regular_file, read_errors
from throttlewatch.ingest.logs.ordering import OutOfOrder, in_time_order_as_read
from throttlewatch.ingest.logs.reader import OPENING_LINES, LogReader

LEAST_BYTES = 8 * 2**20


def can_read_ahead(reader: LogReader) -> bool:
    """For a long file, which unlike a pipe can be read again if it proves out of order."""
    with read_errors(reader.path):
        return is_regular_file(reader.path) and Path(reader.path).stat().st_size >= LEAST_BYTES


@contextmanager
def reading_ahead(reader: LogReader, progress: Progress) -> Iterator[Iterator[list[Entry]]]:
    """Gives `reader.requests()` with no wait. They may end in `OutOfOrder`, after which `reader` can start again.

    `reader.opening` is known at once, and the rest of `reader` after the last request.
    """
    processes = multiprocessing.get_context("spawn")
    receiving, sending = processes.Pipe()
    child = processes.Process(target=_read, args=(reader, sending), daemon=True)
    with sending:
        child.start()
    try:
        first_look = copy.deepcopy(reader)
        for _ in first_look.request_blocks():
            if len(first_look.opening) == OPENING_LINES:
                break
        reader.opening = first_look.opening
        yield _received(reader, receiving, progress)
    finally:
        child.kill()
        child.join()
        receiving.close()


def _read(reader: LogReader, parent: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sizes: list[int] = []
    with suppress(ConnectionError):
        try:
            for batch in in_time_order_as_read(reader.request_blocks(sizes.append)):
                parent.send((encode_entries(batch), sum(sizes)))
                sizes.clear()
            parent.send(reader)
        except (LogError, OutOfOrder) as error:
            parent.send(error)


def _received(reader: LogReader, child: Connection, progress: Progress) -> Iterator[list[Entry]]:
    try:
        while isinstance(message := child.recv(), tuple):
            progress(message[1])
            yield decode_entries(message[0])
    except (EOFError, OSError):
        raise LogError(f"the process that was reading {reader.name} has died") from None
    if isinstance(message, Exception):
        raise message
    vars(reader).update(vars(message))
