"""Tables for a terminal."""

from collections.abc import Iterable, Sequence

from itemfold.wire.printing import printable


def table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Iterable[str] = ()) -> str:
    cells = [[heading.upper() for heading in headings]]
    cells += [["-" if value is None else printable(str(value)) for value in row] for row in rows]
    widths, right = [max(map(len, column)) for column in zip(*cells, strict=True)], set(numeric)
    pads = [str.rjust if heading in right else str.ljust for heading in headings]
    lines = ("  ".join(pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)) for row in cells)
    return "\n".join(map(str.rstrip, lines))
