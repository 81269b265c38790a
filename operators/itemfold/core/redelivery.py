"""Records that a publisher sent twice, known by their connection and sequence."""

from itemfold.core.rows import ConnectionRow
from itemfold.core.session import Session

MAX_GAPS = 16
"""Gaps are normal, as sessions share a connection. The latest are kept, so a record a little late is not lost."""


def was_missing(row: ConnectionRow, sequence: int) -> bool:
    return any(start <= sequence < end for start, end in row.gaps)


def note_sequence(session: Session, connection: str, sequence: int) -> None:
    row = session.connections.get(connection) or session.add(ConnectionRow(len(session.rows), connection, -1, []))
    if sequence > row.highest:
        if sequence > row.highest + 1:
            row.gaps.append((row.highest + 1, sequence))
            del row.gaps[:-MAX_GAPS]
        row.highest = sequence
    else:
        halves = (((start, min(end, sequence)), (max(start, sequence + 1), end)) for start, end in row.gaps)
        row.gaps = [(start, end) for pair in halves for start, end in pair if start < end][-MAX_GAPS:]
    session.changed(row)
