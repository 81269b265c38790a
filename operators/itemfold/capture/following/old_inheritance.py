"""The parent's items that a sub-agent began with. Its file repeats them, and the wire never shows them."""

from collections.abc import Iterable

from msgspec import Raw, Struct
from msgspec.json import decode


class Inherited(Struct):
    item: Raw
    turn: str | None = None
    """The parent's turn that it is in or follows."""
    typed: bool = False


class Inheritance:
    """Keeps what is left of them after the parent's compactions and cuts."""

    def __init__(self) -> None:
        self._items: list[Inherited] = []

    def add(self, inherited: Inherited) -> None:
        self._items.append(inherited)

    def replace(self, history: Raw) -> None:
        if history and (items := decode(history, type=list[Raw] | None)) is not None:
            self._items = [Inherited(item) for item in items]

    def keep_only(self, turns: Iterable[str]) -> None:
        standing = {None, "", *turns}
        self._items = [inherited for inherited in self._items if inherited.turn in standing]

    def take(self) -> list[Inherited]:
        items, self._items = self._items, []
        return items
