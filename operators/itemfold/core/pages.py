"""A list that knows which of its pages changed, so that saving it costs no more than the change."""

from enum import IntEnum
from typing import Generic, TypeVar

PAGE_SIZE = 16

Value = TypeVar("Value")


class Table(IntEnum):
    """The parts in which a session is stored. The numbers are in the stored keys."""

    HEAD = 0
    INDEX = 1
    HOLDS = 2
    EXPECTED = 3
    PARKED = 4


class Pages(Generic[Value]):
    __slots__ = ("changed", "saved_pages", "values")

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.changed: set[int] = set()
        self.saved_pages = 0

    def append(self, value: Value) -> None:
        self.changed.add(len(self.values) // PAGE_SIZE)
        self.values.append(value)

    def touch(self, index: int) -> None:
        self.changed.add(index // PAGE_SIZE)

    def page(self, number: int) -> list[Value]:
        return self.values[number * PAGE_SIZE : (number + 1) * PAGE_SIZE]
