"""Receives request bodies on the event loop, within a memory budget and timeouts."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass
from io import BytesIO
from typing import Any

from tracker.common.http import OverloadedError

TRANSFER_TIMEOUT_S = 15  # for one read or write
BODY_TIMEOUT_S = 300  # for a whole body, which could otherwise keep its memory indefinitely by arriving slowly
# A body of up to this declared length is read in one call, because each call waits for the GIL.
MAX_SINGLE_READ_BYTES = 2**20
# For a larger body. A few uploads at the speed of a local network would saturate the event loop, and delay holds.
MAX_BYTES_PER_S = 64 * 2**20


@dataclass
class MemoryBudget:
    """The memory for the bodies of unfinished requests. Only the event loop's thread may use it."""

    capacity_bytes: int
    max_body_bytes: int
    used_bytes: int = 0

    def create_reservation(self) -> Reservation:
        return Reservation(self)


@dataclass
class Reservation:
    """The part of `budget` that one body uses."""

    budget: MemoryBudget
    size_bytes: int = 0

    def add_bytes(self, byte_count: int) -> None:
        """Grow by `byte_count`, or raise as `check_room` does."""
        self.check_room(byte_count)
        self.size_bytes += byte_count
        self.budget.used_bytes += byte_count

    def check_room(self, byte_count: int) -> None:
        """Release everything and raise `OverloadedError`, unless there is room for `byte_count` more.

        A body must leave as much free as it uses, so that large bodies never take the memory that small ones need.
        """
        if self.budget.used_bytes + self.size_bytes + 2 * byte_count > self.budget.capacity_bytes:
            self.close()
            raise OverloadedError("The tracker has no memory free for this request body. Retry, or send less at once.")

    def close(self) -> None:
        self.budget.used_bytes -= self.size_bytes
        self.size_bytes = 0


async def receive_body(protocol: Any, declared_length: int | None, reservation: Reservation) -> bytes:
    """Return the body of an RSGI request. Raise `OverloadedError` if it does not fit the budget, or `TimeoutError`.

    An oversized body is truncated to one byte more than `max_body_bytes`, so that its view detects and reports that.
    """
    if declared_length == 0:
        return b""
    if declared_length and declared_length <= MAX_SINGLE_READ_BYTES:
        reservation.add_bytes(declared_length)
        async with asyncio.timeout(TRANSFER_TIMEOUT_S):
            body: bytes = await protocol.read()
        return body

    chunks = _read_chunks(protocol.reader())
    async with asyncio.timeout(BODY_TIMEOUT_S):
        try:
            # The declared length is not reserved, or a stalled upload would keep memory that it does not use.
            reservation.check_room(min(declared_length or 0, reservation.budget.max_body_bytes + 1))
            return await _join_chunks(chunks, reservation)
        except OverloadedError:
            async for _ in chunks:  # a client that is still sending would get a connection reset, not the response
                pass
            raise


async def _join_chunks(chunks: AsyncIterator[bytes], reservation: Reservation) -> bytes:
    with BytesIO() as buffer:  # closed on an error too, whose traceback would keep the memory
        async for chunk in chunks:
            kept_part = chunk[: reservation.budget.max_body_bytes + 1 - reservation.size_bytes]
            reservation.add_bytes(len(kept_part))
            buffer.write(kept_part)
        return buffer.getvalue()


async def _read_chunks(reader: Any) -> AsyncIterator[bytes]:
    is_complete = False
    while not is_complete:
        async with asyncio.timeout(TRANSFER_TIMEOUT_S):
            chunk, is_complete = await reader.read()
        yield chunk
        if not is_complete:
            await asyncio.sleep(len(chunk) / MAX_BYTES_PER_S)
