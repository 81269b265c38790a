"""Decides whether a stored turn and a folded one are the same turn under two ids.

They are the same if they share a tie, such as a response's key or an item's time, and their items agree.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping

from msgspec import Struct

from itemfold.analytics.folded import FoldedTurn, ItemFingerprint
from itemfold.analytics.table_buffer import Row

_LONG_ITEM_BYTES = 4096
"""The size of a longer item depends on whether its strings went to blobs."""


class StoredTurn(Struct, gc=False):
    """The rows of a turn, or those of an epoch that are in none."""

    turn_id: str | None
    turns: list[Row] = []
    items: list[Row] = []
    tool_calls: list[Row] = []
    responses: list[Row] = []


class Match(Struct, gc=False):
    stored: StoredTurn
    folded: FoldedTurn
    items: list[Row]
    """The stored items that the folded turn has too."""


def match_turns(stored: list[StoredTurn], folded: list[FoldedTurn], started: Mapping[str, int | None]) -> list[Match]:
    """Pair the turns of one stored epoch with folded ones, each once. `started` has the folded turns' times."""
    tied: dict[Hashable, list[FoldedTurn]] = defaultdict(list)
    for turn in folded:
        for tie in _ties_of_folded(turn, started.get(turn.turn_id or "")):
            tied[tie].append(turn)
    matches, taken, untied = list[Match](), set[int](), list[StoredTurn]()

    def pair(own: StoredTurn, others: Iterable[FoldedTurn]) -> bool:
        for other in others:
            if id(other) not in taken and (items := _shared_items(own, other)) is not None:
                matches.append(Match(own, other, items))
                taken.add(id(other))
                return True
        return False

    for own in stored:
        if not pair(own, {id(other): other for tie in _ties_of_stored(own) for other in tied.get(tie, ())}.values()):
            untied.append(own)
    # A turn with neither a time nor a response is known by its items alone. That needs other evidence for its epoch.
    timeless = [turn for turn in folded if id(turn) not in taken and not started.get(turn.turn_id or "")]
    is_related = bool(matches)
    if not (is_related or any(map(_is_repeat, stored)) or _both_have_text(stored, timeless)):
        return []
    paired = [pair(own, (other for other in timeless if _is_as_long(own, other))) for own in untied]
    return matches if is_related or all(paired) else []


def _is_repeat(turn: StoredTurn) -> bool:
    """Return whether the turn used tokens, but another epoch had its responses first."""
    return not turn.responses and any(row["total_tokens"] for row in turn.turns)


def _both_have_text(stored: list[StoredTurn], folded: list[FoldedTurn]) -> bool:
    is_stored = any(ItemFingerprint.of(row).text for turn in stored for row in turn.items)
    return is_stored and any(item[0].text for turn in folded for item in turn.items.values())


def _is_as_long(stored: StoredTurn, folded: FoldedTurn) -> bool:
    return len(stored.items) == len(folded.items) and (stored.turn_id is None) == (folded.turn_id is None)


def _ties_of_folded(turn: FoldedTurn, started: int | None) -> set[Hashable]:
    times = {started, *(item[0].time for item in turn.items.values()), *(r.time for r in turn.responses.values())}
    return {tie for tie in (turn.turn_id, *turn.responses, *times) if tie is not None}


def _ties_of_stored(turn: StoredTurn) -> Iterator[Hashable]:
    yield turn.turn_id
    yield from (row["key"] for row in turn.responses)
    yield from (row["started"] for row in (*turn.turns, *turn.tool_calls))
    yield from (row["time"] for row in (*turn.items, *turn.responses))


def _shared_items(stored: StoredTurn, folded: FoldedTurn) -> list[Row] | None:
    """Return the stored items that both have, or None if each turn has an item or response of its own."""
    shares_key = any(row["key"] in folded.responses for row in stored.responses)
    if stored.responses and folded.responses and not (shares_key or folded.is_migrated):
        return None
    unpaired: dict[Hashable, list[list[ItemFingerprint]]] = defaultdict(list)
    # A fork's file has its parent's turns at other times.
    is_timed = not shares_key or stored.turn_id == folded.turn_id
    for revisions in folded.items.values():
        unpaired[revisions[0].time if is_timed else None].append(revisions)
    shared = []
    for row in stored.items:
        own = ItemFingerprint.of(row)
        others = unpaired[own.time if is_timed else None]
        if found := next((each for each in others if any(_is_alike(own, other) for other in each)), None):
            others.remove(found)
            shared.append(row)
    if len(shared) < min(len(stored.items), len(folded.items)):
        return None
    if not (shared or shares_key) and (stored.items or (stored.turn_id is None) != (folded.turn_id is None)):
        return None
    return shared


def _is_alike(one: ItemFingerprint, other: ItemFingerprint) -> bool:
    if (one.type, one.role) != (other.type, other.role):
        return False
    if one.bytes != other.bytes:
        shorter, longer = sorted((one.bytes, other.bytes))
        return one.time is not None and one.time == other.time and longer >= max(_LONG_ITEM_BYTES, 2 * shorter)
    return None in (one.text, other.text) or one.text == other.text
