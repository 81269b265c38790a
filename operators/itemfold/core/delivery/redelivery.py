"""Records that a publisher sent twice, known by their connection and sequence."""

from bisect import bisect_left

from itemfold.core.model.rows import ConnectionRow
from itemfold.core.model.session import Session

MAX_GAPS = 16
"""Gaps are normal, as sessions share a connection. The latest are kept in the row, and the rest as bits."""

_WORD_BITS = 60


def was_missing(session: Session, row: ConnectionRow, sequence: int) -> bool:
    if row.older[0] <= sequence < row.older[1]:
        return not _OlderSequences(session, row).has(sequence)
    return any(start <= sequence < end for start, end in row.gaps)


def note_sequence(session: Session, connection: str, sequence: int) -> None:
    """Note that a sequence has been seen. Call this last for a record, as it cannot be undone."""
    row = session.connections.get(connection) or session.add(ConnectionRow(len(session.rows), connection, -1, ()))
    if sequence == row.highest + 1:
        session.set_counter(row.row, "highest", sequence)
        return
    if sequence > row.highest:
        session.set_field(row.row, "gaps", (*row.gaps, (row.highest + 1, sequence)))
        session.set_field(row.row, "highest", sequence)
    elif sequence < row.older[1]:
        _OlderSequences(session, row).add(sequence, sequence + 1)
    else:
        halves = (((start, min(end, sequence)), (max(start, sequence + 1), end)) for start, end in row.gaps)
        session.change(row, gaps=tuple((start, end) for pair in halves for start, end in pair if start < end))
    if len(row.gaps) > MAX_GAPS:
        _move_oldest_gap(session, row)


def _move_oldest_gap(session: Session, row: ConnectionRow) -> None:
    start, end = row.gaps[0]
    first, seen_from = row.older if row.older[1] else (start, start)
    _OlderSequences(session, row).add(seen_from, start)
    session.set_field(row.row, "gaps", row.gaps[1:])
    session.set_field(row.row, "older", (first, end))


class _OlderSequences:
    """A sparse set of bits: the number of a word and then the word, for those that have any bit set."""

    def __init__(self, session: Session, row: ConnectionRow) -> None:
        self._pages = session.bits(row.row)

    def _find(self, word: int) -> tuple[int, bool]:
        values = self._pages.values
        if values and values[-2] == word:
            return len(values) - 2, True
        index = 2 * bisect_left(range(0, len(values), 2), word, key=values.__getitem__)
        return index, index < len(values) and values[index] == word

    def has(self, sequence: int) -> bool:
        word, bit = divmod(sequence, _WORD_BITS)
        index, found = self._find(word)
        return found and self._pages.values[index + 1] >> bit & 1 == 1

    def add(self, start: int, end: int) -> None:
        while start < end:
            word, bit = divmod(start, _WORD_BITS)
            count = min(end - start, _WORD_BITS - bit)
            pages, (index, found) = self._pages, self._find(word)
            if not found:
                pages.insert(index, word, 0)
            pages.put(index + 1, pages.values[index + 1] | (1 << count) - 1 << bit)
            start += count


def hand_over(session: Session, heir: Session) -> None:
    """Tell the next epoch which sequences have been seen. Any among the older gaps counts as missing."""
    for row in session.connections.values():
        gaps = (row.older, *row.gaps) if row.older[1] else row.gaps
        heir.add(ConnectionRow(len(heir.rows), row.name, row.highest, gaps))


def has_seen(session: Session, connection: str, sequence: int) -> bool:
    row = session.connections.get(connection)
    return row is not None and sequence <= row.highest and not was_missing(session, row, sequence)
