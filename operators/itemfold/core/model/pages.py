"""A list that knows which of its pages changed, so that saving it costs no more than the change."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Any, Generic, TypeVar

from msgspec import Struct
from msgspec.structs import force_setattr

PAGE_SIZE = 16
MAX_COUNTED = 4

Value = TypeVar("Value")
Journal = list[tuple[Any, ...]]
"""How to undo each change that the current record has made: a function, and its arguments."""


class Table(IntEnum):
    """The parts in which a session is stored. The numbers are in the stored keys."""

    HEAD = 0
    INDEX = 1
    HOLDS = 2
    EXPECTED = 3
    PARKED = 4


class Pages(Generic[Value]):
    """Its values are frozen, so that nothing can change without being saved."""

    __slots__ = ("_changed", "_values", "counted", "journal", "saved_pages", "values")

    def __init__(self, journal: Journal | None = None) -> None:
        self._values: list[Value] = []
        self.values: Sequence[Value] = self._values
        self._changed: set[int] = set()
        self.counted: set[int] = set()
        """The indexes of the values whose counters are ahead of their saved pages."""
        self.saved_pages = 0
        self.journal: Journal = [] if journal is None else journal

    def append(self, value: Value) -> None:
        self._changed.add(len(self._values) // PAGE_SIZE)
        self._values.append(value)
        self.journal.append((self._values.pop,))

    def put(self, index: int, value: Value) -> None:
        self._changed.add(index // PAGE_SIZE)
        self.journal.append((self._values.__setitem__, index, self._values[index]))
        self._values[index] = value

    def insert(self, index: int, *values: Value) -> None:
        self._values[index:index] = values
        self._changed.update(range(index // PAGE_SIZE, (len(self._values) - 1) // PAGE_SIZE + 1))
        self.journal.append((self._values.__delitem__, slice(index, index + len(values))))

    def change(self, index: int, fields: dict[str, object]) -> None:
        """Set fields of a struct in place, since lookups refer to it."""
        value: Struct = self._values[index]  # type: ignore[assignment]
        for name in fields:
            self.journal.append((force_setattr, value, name, getattr(value, name)))
            force_setattr(value, name, fields[name])
        self._changed.add(index // PAGE_SIZE)

    def set_field(self, index: int, name: str, value: object) -> None:
        """Set one field, at a fraction of the cost of `change`. It cannot be undone."""
        force_setattr(self._values[index], name, value)  # type: ignore[arg-type]
        self._changed.add(index // PAGE_SIZE)

    def set_counter(self, index: int, name: str, value: int) -> None:
        """Set a field that changes with every record. It is saved apart from its page, and cannot be undone."""
        force_setattr(self._values[index], name, value)  # type: ignore[arg-type]
        self.counted.add(index)

    def load_page(self, values: list[Value]) -> None:
        self._values += values
        self.saved_pages += 1

    def take_changed_pages(self) -> Iterator[tuple[int, list[Value]]]:
        if len(self.counted) > MAX_COUNTED:
            self._changed.update(index // PAGE_SIZE for index in self.counted)
        if self.counted and self._changed:
            self.counted = {index for index in self.counted if index // PAGE_SIZE not in self._changed}
        for number in sorted(self._changed):
            if page := self._values[number * PAGE_SIZE : (number + 1) * PAGE_SIZE]:
                yield number, page
        self._changed.clear()
        self.saved_pages = -(-len(self._values) // PAGE_SIZE)
