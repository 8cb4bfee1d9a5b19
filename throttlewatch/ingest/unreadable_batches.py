"""Turns a Kafka batch that cannot be read into one record that says so, and its partition goes on."""

import gzip
import io
import time
from collections.abc import Callable, Iterator
from typing import Any

import lz4.frame
import zstandard
from kafka.codec import snappy_decode
from kafka.record.default_records import DefaultRecord

from throttlewatch.workarounds import decompress_kafka_batch

MAX_BATCH_BYTES = 64 * 2**20
"""Decompressed."""

_READ_BYTES = 2**20
# By the codec's number. Snappy, which is not read as a stream, grows data at most 22 times.
_DECOMPRESSORS: dict[int, Callable[[bytes], Any]] = {
    1: lambda data: gzip.open(io.BytesIO(data)),  # noqa: SIM115
    2: lambda data: io.BytesIO(snappy_decode(data)),
    3: lambda data: lz4.frame.open(io.BytesIO(data)),
    4: lambda data: zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True),
}


class Unreadable(bytes):
    """The value of a record that stands for those from `first_offset` to its own."""

    first_offset: int
    cause: str


class GuardedRecords:
    """What one fetch, from `offset`, brought of one partition."""

    def __init__(self, records: Any, offset: int) -> None:
        self._records, self._offset = records, offset

    def next_batch(self) -> Any:
        batch = self._records.next_batch()
        if batch is None or batch.magic < 2:
            return batch
        return _GuardedBatch(batch, max(self._offset, batch.base_offset))


class _GuardedBatch:
    def __init__(self, batch: Any, offset: int) -> None:
        self._batch, self._offset = batch, offset
        self._is_whole = batch.validate_crc()
        self.last_offset = batch.last_offset
        self.is_control_batch = self._is_whole and batch.is_control_batch
        if not self._is_whole and batch.last_offset_delta != batch.records_count - 1:
            self.last_offset = offset  # The damage is in the header, so skip no more than is sure to be this batch's.
        self.next_offset = self.last_offset + 1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._batch, name)

    def validate_crc(self) -> bool:
        return True

    def has_producer_id(self) -> bool:
        return bool(self._is_whole and self._batch.has_producer_id())

    def __next__(self) -> Any:
        return next(self._batch)

    def __iter__(self) -> Iterator[Any]:
        offset = self._offset
        try:
            if not self._is_whole:
                raise ValueError("its checksum is wrong")
            if codec := self._batch.compression_type:
                decompress_kafka_batch(self._batch, lambda data: _decompress(codec, data))
            for record in self._batch:
                offset = max(offset, record.offset + 1)
                yield record
        except (MemoryError, NotImplementedError):  # Our own trouble, such as a codec that is not installed.
            raise
        except Exception as error:  # Each codec has errors of its own.
            if offset <= self.last_offset:
                value = Unreadable()
                value.first_offset, value.cause = offset, str(error)[:200] or type(error).__name__
                yield DefaultRecord(0, self.last_offset, int(time.time() * 1000), 0, None, value, [])


def _decompress(codec: int, data: bytes) -> bytearray:
    if codec not in _DECOMPRESSORS:
        raise ValueError(f"its compression, number {codec}, is not known")
    plain = bytearray()
    with _DECOMPRESSORS[codec](data) as stream:
        while piece := stream.read(_READ_BYTES):
            plain += piece
            if len(plain) > MAX_BATCH_BYTES:
                raise ValueError(f"it decompresses to more than {MAX_BATCH_BYTES // 2**20} MiB")
    return plain
