"""Looks up the country and the autonomous system of addresses, in MaxMind-format files."""

import functools
import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import maxminddb
import pyarrow as pa

from throttlewatch import ThrottlewatchError
from throttlewatch.config.file_watch import FileWatch

log = logging.getLogger(__name__)

COLUMNS = pa.schema({"country": pa.string(), "asn": pa.uint32(), "as_name": pa.string()})
_CACHED_ADDRESSES = 2**18
_RECORDS_SAMPLED = 1000


class Location(NamedTuple):
    country: str = ""
    asn: int = 0
    as_name: str = ""


class GeoIp:
    """Thread-safe. A file that is replaced is read again; while the new one is unusable, the old one serves."""

    def __init__(self, paths: Sequence[Path], scratch: Path) -> None:
        """Raises `ThrottlewatchError` for a file that cannot be used."""
        self._scratch = scratch
        self._watches = [FileWatch(path) for path in paths]
        self._lock = threading.Lock()
        self._locate = self._load()

    def with_locations(self, rows: pa.Table) -> pa.Table:
        """`rows`, with the `COLUMNS` for their `ip`."""
        self._refresh()
        addresses = rows["ip"].combine_chunks().dictionary_encode()
        found = zip(*map(self._locate, addresses.dictionary.to_pylist()), strict=True)
        for column, values in zip(COLUMNS, found, strict=True):
            rows = rows.append_column(column, pa.array(values, column.type).take(addresses.indices))
        return rows

    def _refresh(self) -> None:
        with self._lock:
            if sum(watch.changed() for watch in self._watches):
                try:
                    self._locate = self._load()
                except ThrottlewatchError as error:
                    log.warning("%s; the file as it was before stays in use", error)

    def _load(self) -> Callable[[str], Location]:
        readers = [_open(watch.path, self._scratch) for watch in self._watches]
        return functools.lru_cache(_CACHED_ADDRESSES)(functools.partial(_locate, readers))


def _open(path: Path, scratch: Path) -> maxminddb.Reader:
    """The reader maps its file into memory, and would crash if that were overwritten. So it gets a copy."""
    try:
        with tempfile.NamedTemporaryFile(dir=scratch) as copy:
            shutil.copyfile(path, copy.name)
            reader = maxminddb.open_database(copy.name)
        is_useful = any(any(_read(record)) for _, record in islice(reader, _RECORDS_SAMPLED))
    except OSError as error:
        raise ThrottlewatchError(f"geoip: cannot read {path}: {error.strerror}") from None
    except (maxminddb.InvalidDatabaseError, ValueError):
        raise ThrottlewatchError(f"geoip: {path} is not a whole, unpacked MaxMind-format file (.mmdb)") from None
    if not is_useful:
        raise ThrottlewatchError(f"geoip: {path} holds neither countries nor autonomous systems")
    return reader


def _locate(readers: Sequence[maxminddb.Reader], address: str) -> Location:
    country, asn, as_name = Location()
    for reader in readers:
        try:
            found = _read(reader.get(address))
        except (ValueError, TypeError, maxminddb.InvalidDatabaseError):  # Such as an `ip` that is no address.
            continue
        country = country or found.country
        if not asn:
            _, asn, as_name = found
    return Location(country, asn, as_name)


def _read(record: Any) -> Location:
    """MaxMind and DB-IP nest the country, and their largest files the ASN. IPinfo's are flat, with `AS` in `asn`."""
    if not isinstance(record, dict):
        return Location()
    if isinstance(traits := record.get("traits"), dict):
        record = traits | record
    country = record.get("country_code") or record.get("country") or record.get("registered_country") or ""
    number = str(record.get("autonomous_system_number") or record.get("asn") or "").removeprefix("AS")
    return Location(
        str(country.get("iso_code", "") if isinstance(country, dict) else country),
        int(number) if number.isdecimal() else 0,
        str(record.get("autonomous_system_organization") or record.get("as_name") or ""),
    )
