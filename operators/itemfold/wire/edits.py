"""What an event of `items` does to the positions of an epoch's timelines, wherever they are stored.

A timeline's own items count up from 0. Those that a fork inherited are below 0.
"""

from typing import NamedTuple, TypeVar

from itemfold.wire.events import IncompleteReason, ItemEvent, ItemsRetracted, TimelineStarted

BEFORE_ALL = -(2**62)
Item = TypeVar("Item")


class Put(NamedTuple):
    """The event's item takes this position, in place of any earlier revision."""

    timeline: str
    position: int
    event: ItemEvent


class Cut(NamedTuple):
    """The items from `start` on are deleted."""

    timeline: str
    start: int


class Move(NamedTuple):
    """The items from `start` on go to `target`, with `shift` added to their positions."""

    timeline: str
    start: int
    target: str
    shift: int


class Fork(NamedTuple):
    """A new timeline gets a copy of the parent's items below `end`, with `end` taken from their positions."""

    timeline: str
    parent: str
    end: int


class Gap(NamedTuple):
    """The event does not say enough to be applied, so these timelines are incomplete."""

    timelines: tuple[str, ...]
    reason: IncompleteReason


Edit = Put | Cut | Move | Fork | Gap


def edit_of(event: object) -> Edit | None:
    """Return what an event does to its epoch's timelines, or None if it changes no position."""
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
