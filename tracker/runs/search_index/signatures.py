"""The format of a segment: a bit-sliced Bloom filter of 4-byte n-grams for each window of its runs' text.

Slice `h` has one bit for each window, which is set if an n-gram of that window hashes to `h`. So a query reads only
the slices of its own n-grams. Segments are stored, so changing a constant here needs a migration that rebuilds them.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from tracker.columnar.arrays import Array, np

NGRAM_BYTES = 4
SLICE_COUNT = 2**14
SLICES_PER_ROW = 16
WINDOW_BYTES = 12_000  # sets about a third of a window's bits
OVERLAP_BYTES = 256  # a window includes this much of the next, so a text of this size is wholly inside some window
MAX_SEGMENT_BYTES = 960 * WINDOW_BYTES  # keeps a row below the size at which PostgreSQL tries to compress it
MAX_QUERY_NGRAMS = 14

_LOWER_CASE_MASK = 0x20202020  # folds ASCII letters, faster than `bytes.lower`
_HASH_MULTIPLIER = 0x9E3779B1
_HASH_SHIFT = 32 - (SLICE_COUNT - 1).bit_length()


class Signatures(NamedTuple):
    run_ids_by_window: list[list[int]]  # the runs whose text begins or continues in each window
    rows: list[bytes]  # the slices in order, `SLICES_PER_ROW` to an item


def build_signatures(texts: Iterable[tuple[int, bytes]]) -> Signatures:
    """Concatenate the texts, each of which follows its run's id, and hash the n-grams of each window.

    The case of their non-ASCII characters must be folded.
    """
    buffer = bytearray()
    run_ids_by_window: list[list[int]] = []
    for run_id, text in texts:
        first_window = len(buffer) // WINDOW_BYTES
        buffer += text
        for window in range(first_window, len(buffer) // WINDOW_BYTES + 1):
            if window == len(run_ids_by_window):
                run_ids_by_window.append([run_id])
            elif run_ids_by_window[window][-1] != run_id:
                run_ids_by_window[window].append(run_id)

    signatures = np.zeros(((len(run_ids_by_window) + 7) // 8, SLICE_COUNT), np.uint8)  # eight windows share a byte
    for window in range(len(run_ids_by_window)):
        start = window * WINDOW_BYTES
        signature = np.zeros(SLICE_COUNT, np.uint8)
        signature[_hash_ngrams(buffer[start : start + WINDOW_BYTES + OVERLAP_BYTES])] = 1 << window % 8
        signatures[window // 8] |= signature
    rows = signatures.T.reshape(SLICE_COUNT // SLICES_PER_ROW, -1)
    return Signatures(run_ids_by_window, [row.tobytes() for row in rows])


def choose_slice_numbers(fragments: Iterable[bytes]) -> list[set[int]]:
    """Return the slices to read for each of the first `fragments`. One that is shorter than an n-gram has none."""
    slice_groups = []
    remaining_count = MAX_QUERY_NGRAMS
    for fragment in fragments:
        slice_numbers = _hash_ngrams(fragment[:OVERLAP_BYTES])
        if count := min(remaining_count, len(slice_numbers)):
            slice_groups.append(set(slice_numbers[np.linspace(0, len(slice_numbers) - 1, count, dtype=int)].tolist()))
            remaining_count -= count
    return slice_groups


def find_matching_windows(rows_by_number: dict[int, bytes], slice_groups: list[set[int]]) -> list[int]:
    """Return the windows of a segment that may have the first fragment, with each other one in or next to them."""
    bits, *other_fragments = (_intersect_slices(rows_by_number, slice_numbers) for slice_numbers in slice_groups)
    for other_bits in other_fragments:
        bits &= other_bits << 1 | other_bits | other_bits >> 1
    return [match.start() for match in re.finditer("1", f"{bits:b}"[::-1])]


def _intersect_slices(rows_by_number: dict[int, bytes], slice_numbers: set[int]) -> int:
    bits = -1
    for slice_number in slice_numbers:
        row_number, index = divmod(slice_number, SLICES_PER_ROW)
        row = rows_by_number[row_number]
        width = len(row) // SLICES_PER_ROW
        bits &= int.from_bytes(row[index * width : (index + 1) * width], "little")
    return bits


def _hash_ngrams(text: bytes | bytearray) -> Array:
    """Return the slice number of the n-gram at each offset of `text`."""
    ngrams = np.ndarray(max(0, len(text) - NGRAM_BYTES + 1), "<u4", text, strides=(1,))
    hashes: Array = ngrams.copy()  # arithmetic on the overlapping view is slower
    hashes |= _LOWER_CASE_MASK
    hashes *= _HASH_MULTIPLIER
    hashes >>= _HASH_SHIFT
    return hashes.astype(np.intp)
