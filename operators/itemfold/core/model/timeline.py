"""One ordered history, and the ways to find an item in it."""

from bisect import insort
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

from itemfold.core.item.incoming import CALL, OUTPUT, is_issued
from itemfold.core.model.rows import ItemRow, Link, TurnRow

KeyOf = Callable[[ItemRow], Hashable]
"""A way to look entries up. It gives None for an entry that cannot be found this way."""


def by_id(entry: ItemRow) -> Hashable:
    return (entry.type, entry.provider_id) if entry.provider_id else None


def by_id_and_content(entry: ItemRow) -> Hashable:
    return (entry.provider_id, entry.digest, entry.call_id) if entry.provider_id else None


def by_content(entry: ItemRow) -> Hashable:
    return entry.digest, entry.call_id


def by_call_id(entry: ItemRow) -> Hashable:
    return entry.call_id if entry.kind is CALL else None


def by_public_call_id(entry: ItemRow) -> Hashable:
    return entry.public_call_id


def unissued_by_content(entry: ItemRow) -> Hashable:
    return None if is_issued(entry.provider_id) else by_content(entry)


def unissued_by_call_id(entry: ItemRow) -> Hashable:
    return None if is_issued(entry.provider_id) else by_call_id(entry)


class _Lookup(dict[Hashable, list[int]]):
    __slots__ = ("length",)

    def __init__(self) -> None:
        self.length = 0


class Timeline:
    """Lookups are built when first used and brought up to date on each use, so unused ones cost nothing."""

    __slots__ = ("_lookups", "compactions", "edits", "entries", "name", "summaries", "turns")

    def __init__(self, name: str) -> None:
        self.name = name
        self.entries: list[ItemRow] = []
        self.turns: list[TurnRow] = []
        self.compactions: list[Link] = []
        self.summaries: dict[bytes, list[ItemRow]] = {}
        """What only a compaction's result holds, by digest."""
        self.edits = 0
        """Counts changes other than appends, for whoever remembers something about positions."""
        self._lookups: dict[KeyOf, _Lookup] = {}

    def positions(self, key_of: KeyOf, key: Hashable) -> Sequence[int]:
        """Return the positions of the entries with this key, in order."""
        lookup = self._lookups.get(key_of)
        if lookup is None:
            lookup = self._lookups[key_of] = _Lookup()
        entries = self.entries
        if lookup.length < len(entries):
            for position in range(lookup.length, len(entries)):
                if (found := key_of(entries[position])) is not None:
                    lookup.setdefault(found, []).append(position)
            lookup.length = len(entries)
        return lookup.get(key, ())

    def latest(self, key_of: KeyOf, key: Hashable) -> ItemRow | None:
        positions = self.positions(key_of, key)
        return self.entries[positions[-1]] if positions else None

    def last_standing_turn(self) -> TurnRow | None:
        return next((turn for turn in reversed(self.turns) if turn.position is not None), None)

    def call_with(self, public_call_id: str | None) -> ItemRow | None:
        positions = self.positions(by_public_call_id, public_call_id)
        first = self.entries[positions[0]] if positions else None
        return first if first and first.kind is CALL else None

    def outputs_of(self, call: ItemRow) -> list[ItemRow]:
        family = map(self.entries.__getitem__, self.positions(by_public_call_id, call.public_call_id))
        return [entry for entry in family if entry.kind is OUTPUT]

    def is_answered(self, call: ItemRow) -> bool:
        return len(self.positions(by_public_call_id, call.public_call_id)) > 1

    def has_content(self, digest: bytes, call_id: str | None) -> bool:
        return bool(self.positions(by_content, (digest, call_id)))

    @contextmanager
    def revising(self, entry: ItemRow) -> Iterator[None]:
        """Around a change to an entry's content, which may move it in the lookups."""
        self.edits += 1
        built = [(key_of, lookup, key_of(entry)) for key_of, lookup in self._lookups.items()]
        yield
        position = entry.position
        for key_of, lookup, old_key in built:
            if position is not None and position < lookup.length and key_of(entry) != old_key:
                lookup[old_key].remove(position)
                insort(lookup.setdefault(key_of(entry), []), position)

    def truncate(self, length: int) -> list[ItemRow]:
        """Remove and return the entries from this position on."""
        self.edits += 1
        removed = self.entries[length:]
        for key_of, lookup in self._lookups.items():
            for entry in self.entries[length : lookup.length]:
                if (key := key_of(entry)) is not None:
                    lookup[key].pop()
            lookup.length = min(lookup.length, length)
        del self.entries[length:]
        return removed
