"""An append-only file of checksummed records, which tells an interrupted write from damage.

The header has the size that is known to be on disk. An invalid record beyond that size was being written when its
process or machine died, and is dropped. An invalid or missing record within it is damage.
"""

import os
import struct
import threading
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from typing import Any, NamedTuple
from zlib import crc32

import orjson

_MAGIC = b"runtab checkpoint 1\n"
_CHECKSUM_BYTES = 4
_COMMITTED_SIZE = struct.Struct("<Q")
_HEADER_BYTES = len(_MAGIC) + _COMMITTED_SIZE.size + _CHECKSUM_BYTES
_RECORD_SIZES = struct.Struct("<IQ")  # of its fields and of its body, which follow. A checksum of all three ends it.

_sync_data = getattr(os, "fdatasync", os.fsync)


class DamagedLogError(Exception):
    pass


class Record(NamedTuple):
    fields: dict[str, Any]
    body_offset: int
    body_size: int


class LogFile:
    """Safe to share between threads. Exhaust `read_records` before the first `append_record`."""

    def __init__(self, file: FileIO) -> None:
        self._file = file
        self._lock = threading.RLock()
        self._size = 0
        self._committed_size = 0

    def read_records(self) -> Iterator[Record]:
        """Yield the valid records, then remove an incomplete last one. Raise DamagedLogError for any other."""
        file_size = os.fstat(self._file.fileno()).st_size
        self._size = _HEADER_BYTES
        if file_size == 0:
            self._write_header(_HEADER_BYTES)
            return
        header = self._read_bytes(0, _HEADER_BYTES)
        if not (header.startswith(_MAGIC) and len(header) == _HEADER_BYTES and _has_valid_checksum(header)):
            raise DamagedLogError("its header is invalid")
        (self._committed_size,) = _COMMITTED_SIZE.unpack_from(header, len(_MAGIC))
        while record := self._read_record(self._size, file_size):
            self._size = record.body_offset + record.body_size + _CHECKSUM_BYTES
            yield record
        if self._size < self._committed_size:
            raise DamagedLogError(f"the record at byte {self._size:,} is invalid or missing")
        self._file.truncate(self._size)

    def read_body(self, record: Record) -> bytes:
        return self._read_bytes(record.body_offset, record.body_size)

    def append_record(self, fields: dict[str, Any], body: bytes = b"") -> None:
        """Write a record, which then survives the death of the process. `commit` makes it survive the machine's."""
        fields_json = orjson.dumps(fields)
        data = _append_checksum(_RECORD_SIZES.pack(len(fields_json), len(body)) + fields_json + body)
        with self._lock:
            self._write_bytes(self._size, data)
            self._size += len(data)

    def commit(self) -> None:
        """Wait until every record is on disk. Other threads can append meanwhile."""
        size = self._size
        _sync_data(self._file.fileno())
        with self._lock:
            if size > self._committed_size:
                self._write_header(size)

    def clear(self) -> None:
        with self._lock, suppress(OSError):
            self._file.truncate(0)

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _read_record(self, offset: int, file_size: int) -> Record | None:
        fields_offset = offset + _RECORD_SIZES.size
        if fields_offset > file_size:
            return None
        fields_size, body_size = _RECORD_SIZES.unpack(self._read_bytes(offset, _RECORD_SIZES.size))
        end_offset = fields_offset + fields_size + body_size + _CHECKSUM_BYTES
        if end_offset > file_size or not _has_valid_checksum(data := self._read_bytes(offset, end_offset - offset)):
            return None
        fields = orjson.loads(data[_RECORD_SIZES.size : _RECORD_SIZES.size + fields_size])
        return Record(fields, fields_offset + fields_size, body_size)

    def _write_header(self, committed_size: int) -> None:
        self._write_bytes(0, _append_checksum(_MAGIC + _COMMITTED_SIZE.pack(committed_size)))
        self._committed_size = committed_size

    def _read_bytes(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)

    def _write_bytes(self, offset: int, data: bytes) -> None:
        self._file.seek(offset)
        if self._file.write(data) != len(data):
            raise OSError("the disk is full")


def _append_checksum(data: bytes) -> bytes:
    return data + crc32(data).to_bytes(_CHECKSUM_BYTES)


def _has_valid_checksum(data: bytes) -> bool:
    return crc32(memoryview(data)[:-_CHECKSUM_BYTES]) == int.from_bytes(data[-_CHECKSUM_BYTES:])
