"""The values of one column, kept in memory so that a commit need not read the table to learn that a value is new."""

from array import array
from bisect import bisect_left
from collections.abc import Iterable

import pyarrow as pa

_MOST_UNSORTED = 100_000


class KeyIndex:
    """Remembers values by their hashes, in eight bytes each. Among a billion, one lookup in 18 billion is wrong."""

    def __init__(self, values: Iterable[str]) -> None:
        self._sorted, self._recent = _in_order(array("q", map(hash, values))), set[int]()

    def __contains__(self, value: str) -> bool:
        at = bisect_left(self._sorted, wanted := hash(value))
        return wanted in self._recent or wanted in self._sorted[at : at + 1]

    def add(self, values: Iterable[str]) -> None:
        self._recent.update(hash(value) for value in values if value not in self)
        # A larger index takes longer to sort, so it is sorted less often.
        if len(self._recent) > max(_MOST_UNSORTED, len(self._sorted) // 16):
            self._sorted, self._recent = _in_order(self._sorted + array("q", self._recent)), set()


def _in_order(numbers: "array[int]") -> "array[int]":
    ordered = pa.Array.from_buffers(pa.int64(), len(numbers), [None, pa.py_buffer(numbers)]).sort()
    return array("q", ordered.buffers()[1].to_pybytes()[: 8 * len(numbers)]) if numbers else numbers
