"""What tables are declared with: column types that behave alike on SQLite and PostgreSQL."""

import importlib
import pkgutil
import re
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import islice
from typing import Any, TypeVar

import msgspec
import sqlalchemy as sa

from throttlewatch.times import to_milliseconds, to_time

T = TypeVar("T")

metadata = sa.MetaData()

SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
"""For a primary key that numbers its rows. SQLite does that only for the type INTEGER."""


class Text(sa.TypeDecorator[str]):
    """Any text. PostgreSQL has no place for U+0000, which a caller can send, so there it is escaped."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if value is None or dialect.name == "sqlite":
            return value
        return value.replace("\uffff", "\uffff1").replace("\0", "\uffff0")

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> str | None:
        if value is None or dialect.name == "sqlite":
            return value
        return re.sub("\uffff([01])", lambda escape: "\0" if escape[1] == "0" else "\uffff", value)


class Moment(sa.TypeDecorator[datetime]):
    """A UTC datetime, stored as milliseconds since the epoch."""

    impl = sa.BigInteger
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sa.Dialect) -> int | None:
        return None if value is None else to_milliseconds(value)

    def process_result_value(self, value: int | None, dialect: sa.Dialect) -> datetime | None:
        return None if value is None else to_time(value)


class Json(sa.TypeDecorator[Any]):
    """A value of one type that msgspec knows, stored as the bytes of its JSON."""

    impl = sa.LargeBinary
    cache_ok = True

    def __init__(self, record: Any) -> None:
        super().__init__()
        self.record = record
        self._decoder = msgspec.json.Decoder(record)

    def process_bind_param(self, value: Any, dialect: sa.Dialect) -> bytes | None:
        return None if value is None else msgspec.json.encode(value)

    def process_result_value(self, value: bytes | None, dialect: sa.Dialect) -> Any:
        return None if value is None else self._decoder.decode(value)


def in_batches(values: Iterable[T], size: int = 5000) -> Iterator[list[T]]:
    """Both databases limit the parameters of one statement, and so the length of an `IN` list."""
    remaining = iter(values)
    while batch := list(islice(remaining, size)):
        yield batch


def all_tables() -> list[sa.Table]:
    """The tables of every module in `tables/`, each after those that it refers to."""
    package = importlib.import_module(f"{__package__}.tables")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    return metadata.sorted_tables
