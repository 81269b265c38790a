"""A session's rows by the turn that they belong to, to match a turn's live items with its rollout's."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Self

from itemfold.core.model.rows import ItemRow, Link, Row, TurnRow


class ByTurn:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows
        self._length = 0
        self.entries: defaultdict[int, list[ItemRow]] = defaultdict(list)
        """Less context, which belongs to no turn in particular."""
        self.pauses: defaultdict[int, list[ItemRow]] = defaultdict(list)
        self.links: defaultdict[int, list[Link]] = defaultdict(list)
        self.runs: defaultdict[tuple[int, str], dict[int, TurnRow]] = defaultdict(dict)
        """The turns that a thread has had under one id."""
        self._live_only: defaultdict[int, deque[ItemRow]] = defaultdict(deque)
        self._rollout_only: dict[int, deque[ItemRow]] = {}

    def up_to_date(self) -> Self:
        for row in self._rows[self._length :]:
            if type(row) is ItemRow and row.turn is not None and row.item_class != "context" and row.stands_for is None:
                self.entries[row.turn].append(row)
                self._live_only[row.turn].append(row)
                if row.turn in self._rollout_only:
                    self._rollout_only[row.turn].append(row)
            elif type(row) is ItemRow and row.pause is not None:
                self.pauses[row.pause].append(row)
            elif type(row) is Link:
                self.links[row.turn].append(row)
            elif type(row) is TurnRow:
                self.runs[row.thread, row.provider_id][row.run] = row
        self._length = len(self._rows)
        return self

    def standing(self, turn: int) -> list[ItemRow]:
        """List a turn's entries that have a position in some timeline."""
        return [entry for entry in self.entries[turn] if entry.position is not None]

    def first_live_only(self, turn: int, fits: Callable[[ItemRow], bool]) -> ItemRow | None:
        return _first(self._live_only[turn], lambda entry: entry.step is None, fits)

    def first_rollout_only(self, turn: int, fits: Callable[[ItemRow], bool]) -> ItemRow | None:
        if turn not in self._rollout_only:
            self._rollout_only[turn] = deque(self.entries[turn])
        return _first(self._rollout_only[turn], lambda entry: entry.rollout_only, fits)


def _first(
    entries: deque[ItemRow], is_open: Callable[[ItemRow], bool], fits: Callable[[ItemRow], bool]
) -> ItemRow | None:
    """Find the first open item that fits.

    The wire and the rollout have one order, so it is nearly always at the front.
    """
    while entries and not is_open(entries[0]):
        entries.popleft()
    return next((entry for entry in entries if is_open(entry) and fits(entry)), None)
