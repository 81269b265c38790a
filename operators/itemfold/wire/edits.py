"""What an event of `items` does to the positions of an epoch's timelines, wherever they are stored.

A timeline's own items count up from 0. Those that a fork inherited are below 0.
"""

from typing import NamedTuple, TypeVar

from itemfold.wire.events import IncompleteReason, ItemEvent, ItemsRetracted, TimelineStarted

BEFORE_ALL = -(2**62)
Item = TypeVar("Item")


class Put(NamedTuple):
    """Store the event's item at this position, in place of any item that is there."""

    timeline: str
    position: int
    event: ItemEvent


class Cut(NamedTuple):
    """Delete the timeline's items from `start` on."""

    timeline: str
    start: int


class Move(NamedTuple):
    """Move the items from `start` on to the timeline `target`, and add `shift` to their positions."""

    timeline: str
    start: int
    target: str
    shift: int


class Fork(NamedTuple):
    """Copy the parent's items below `end` to a new timeline, and subtract `end` to make their positions negative."""

    timeline: str
    parent: str
    end: int


class Gap(NamedTuple):
    """Mark these timelines incomplete, because the event does not say enough to be applied."""

    timelines: tuple[str, ...]
    reason: IncompleteReason


Edit = Put | Cut | Move | Fork | Gap


def edit_of(event: object) -> Edit | None:
    """Return what an event does to its epoch's timelines, or None if it changes no position.

    Use it to keep histories in your own database, with each item keyed by its epoch, timeline and position.
    """
    match event:
        case ItemEvent(position=int(position)):
            return Put(event.timeline, position, event)
        case ItemsRetracted(moved_to=str(target), moved_position=start):
            if target == event.timeline or type(start) is not int or not 0 <= start < 2**62:
                return Gap((event.timeline, target), "unknown_cut")
            return Move(event.timeline, event.position, target, start - event.position)
        case ItemsRetracted():
            return Cut(event.timeline, BEFORE_ALL if event.reason == "replaced" else event.position)
        case TimelineStarted(parent=str(parent), parent_position=int(end)):
            return Fork(event.timeline, parent, end)
        case TimelineStarted() if event.reason == "fork" or event.parent_position is not None:
            return Gap((event.timeline,), "unknown_fork_point")
    return None


def rearrange(timelines: dict[str, dict[int, Item]], edit: Cut | Move | Fork) -> None:
    """Make an edit in timelines that are held in memory, each by position."""
    own = timelines.setdefault(edit.timeline, {})
    if isinstance(edit, Fork):
        own |= {at - edit.end: item for at, item in timelines.get(edit.parent, {}).items() if at < edit.end}
        return
    taken = {at: own.pop(at) for at in list(own) if at >= edit.start}
    if isinstance(edit, Move):
        timelines.setdefault(edit.target, {}).update({at + edit.shift: item for at, item in taken.items()})
