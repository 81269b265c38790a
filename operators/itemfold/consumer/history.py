"""Builds one epoch's histories in memory."""

from collections import defaultdict

from itemfold.errors import ItemfoldError
from itemfold.wire.edits import BEFORE_ALL, Cut, Fork, Gap, Move, Put, edit_of, rearrange
from itemfold.wire.events import (
    MAIN,
    Event,
    ItemEvent,
    ResponseMetered,
    SessionEvent,
    TimelineFilled,
    TimelineIncomplete,
    TimelineStarted,
)


class History:
    """The timelines of one epoch, with revisions, retractions, moves and forks applied.

    The items have public ids. To rebuild a thread, ask the cache, which joins epochs and puts the provider's ids back.
    """

    def __init__(self) -> None:
        self._epoch: tuple[str, str] | None = None
        self._next_seq, self._has_missed_events = 0, False
        self._items: dict[str, dict[int, ItemEvent]] = {MAIN: {}}
        self._gaps: dict[str, set[str]] = defaultdict(set)
        self._inherited_gaps: dict[str, set[str]] = defaultdict(set)

    @property
    def timelines(self) -> list[str]:
        """The names of the timelines."""
        return list(self._items)

    def items(self, timeline: str = MAIN) -> list[ItemEvent]:
        """Return the latest revision of each item, in order, beginning with those that the timeline inherited."""
        return [event for _, event in sorted(self._items[timeline].items())]

    def gaps(self, timeline: str = MAIN) -> set[str]:
        """Return the reasons why the timeline's items may not be what the model saw.

        They are those of `timeline.incomplete`, `sequence_gap` if you missed an event, and `missing_blob` if an item
        still has a reference to a blob.
        """
        found = self._gaps[timeline] | self._inherited_gaps[timeline]
        found |= {"missing_blob" for event in self._items[timeline].values() if event.blobs}
        return found | {"sequence_gap"} if self._has_missed_events else found

    def apply(self, event: Event) -> None:
        """Take the epoch's next event of `items`. One that has been applied already changes nothing."""
        if not isinstance(event, SessionEvent) or isinstance(event, ResponseMetered) or not self._advance(event):
            return
        match event:
            case TimelineStarted():
                self._items.setdefault(event.timeline, {})
            case TimelineIncomplete():
                self._gaps[event.timeline].add(event.reason)
            case TimelineFilled():
                self._gaps[event.timeline].discard(event.reason)
        match edit := edit_of(event):
            case Put(timeline, position, item):
                self._items.setdefault(timeline, {})[position] = item
            case Gap(timelines, reason):
                for timeline in timelines:
                    self._gaps[timeline].add(reason)
            case Cut(timeline, start) if start == BEFORE_ALL:
                self._gaps[timeline], self._inherited_gaps[timeline] = set(), set()
            case Fork(timeline, parent, end):
                self._inherited_gaps[timeline] = self._gaps[parent] | self._inherited_gaps[parent]
                if end and end - 1 not in self._items.get(parent, {}):
                    self._gaps[timeline].add("unknown_fork_point")
        if isinstance(edit, Cut | Move | Fork):
            rearrange(self._items, edit)

    def _advance(self, event: SessionEvent) -> bool:
        """Count an event, and return whether it is new."""
        self._epoch = self._epoch or (event.session, event.epoch)
        if self._epoch != (event.session, event.epoch):  # It may be another tenant's.
            raise ItemfoldError("a History holds one epoch: keep one for each `event.epoch`")
        if event.seq < self._next_seq:
            return False
        self._has_missed_events |= event.seq > self._next_seq
        self._next_seq = event.seq + 1
        return True
