"""Lays out tables for a terminal."""

from collections.abc import Collection, Iterable, Sequence

from tabulate import tabulate

from itemfold.wire.printing import printable


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Collection[str] = ()) -> str:
    """Return the rows in columns, aligned by the width that a terminal gives each character."""
    cells = [[heading.upper() for heading in headings]]
    cells += [["-" if value is None else printable(str(value)) for value in row] for row in rows]
    sides = ["right" if heading in numeric else "left" for heading in headings]
    return tabulate(cells, tablefmt="plain", colalign=sides, disable_numparse=True, preserve_whitespace=True)
