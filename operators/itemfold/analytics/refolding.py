"""Keeps a conversation once when `fold` has given it other ids than the tables have. It does no I/O.

Before an export, `set_aside` saves what the export would overwrite. After it, `merge` removes the stored rows that
have come again. No row goes before its successor is committed, and both can be repeated after a crash at any point.
"""

from collections import defaultdict
from collections.abc import Callable
from hashlib import sha256

from itemfold.analytics.batch import item_key
from itemfold.analytics.columns import FIRST_EXPORTED
from itemfold.analytics.folded import FoldedSession, FoldedTurn
from itemfold.analytics.matching import Match, StoredTurn, match_turns
from itemfold.analytics.table_buffer import Row, TableBuffer

Buffers = dict[str, TableBuffer]
Change = Callable[[Buffers, str, FoldedSession], None]
SET_ASIDE_ORDER = ("sessions", "responses", "tool_calls", "turns", "items")
MERGE_ORDER = ("turns", "tool_calls", "items", "responses", "sessions")
"""The order in which each step commits the tables. A table goes before those from which its changes are worked out."""
_OWN_ID = {"responses": "response_id", "tool_calls": "call_id", "turns": "turn_id", "items": "item_id"}
_ASIDE = "~"


def set_aside(buffers: Buffers, session: str, folded: FoldedSession) -> None:
    """Move to a new epoch the stored rows that have one of the fold's epochs, but are not in the fold.

    Two inputs that begin with the same record have the same epoch.
    """
    sessions = buffers["sessions"]
    ids = set[str]().union(*folded.ids.values())  # An item that was told again keeps the id of its first epoch.
    for epoch in folded.ids:
        rows = _rows_of(buffers, session, epoch)
        foreign = [(table, row) for table, row in rows if row[_OWN_ID[table]] not in ids]
        if not foreign or (own := sessions.rows.get(epoch)) is None:
            continue
        last_table = foreign[-1][0]  # Its rows are the last to move, so a second attempt finds the same name.
        names = sorted(row[_OWN_ID[table]] for table, row in foreign if table == last_table)
        aside = epoch + _ASIDE + sha256(" ".join(names).encode()).hexdigest()[:8]
        if aside not in sessions.rows:
            sessions.put(own | {"epoch": aside})
            if not any(table != "turns" and row[_OWN_ID[table]] in ids for table, row in rows):
                own |= {"labels": {}, "closed": None, "started": None, "last_activity": None}
                own |= dict.fromkeys(("folder", "first_prompt", "name"))
        for table, row in foreign:
            _move(buffers[table], row, sessions.rows[aside])


def merge(buffers: Buffers, session: str, folded: FoldedSession) -> None:
    """Remove from the session's other epochs what the fold has too."""
    epochs = buffers["sessions"].of_session(session)
    whole = _epochs_held_whole(buffers, session, folded)
    for old in (row for row in epochs if row["epoch"] not in folded.ids):
        new = {row["epoch"]: row for row in epochs if row["epoch"] in whole and _may_share_owner(old, row)}
        _merge_epoch(buffers, old, new, [turn for turn in folded.turns.values() if turn.epoch in new])


def _merge_epoch(buffers: Buffers, old: Row, new: dict[str, Row], folded: list[FoldedTurn]) -> None:
    session, turns = old["session"], buffers["turns"]
    started = {row["turn_id"]: row["started"] for row in turns.of_session(session)}
    matches = match_turns(_turns_of(buffers, session, old["epoch"]), folded, started)
    calls = _by_turn(buffers["tool_calls"].of_session(session))
    for match in matches:
        _merge_turn(buffers, match, new[match.folded.epoch], calls[match.folded.epoch, match.folded.turn_id])
    heirs = {match.folded.epoch for match in matches}
    for epoch, row in new.items():
        # After a crash the matches may be gone, but `turns` has the labels that they gave.
        given: dict[str, str] = next(
            (turn["labels"] for turn in turns.of_session(session) if turn["epoch"] == epoch), {}
        )
        _add_labels(buffers, row, old["labels"] if epoch in heirs else given)
    left = [row for _, row in _rows_of(buffers, session, old["epoch"])]
    heirs |= {turns.rows[row["turn_id"]]["epoch"] for row in left if row["turn_id"] in turns.rows} & new.keys()
    heirs = heirs or {epoch for epoch, row in new.items() if _continues(row, old, is_empty=not left)}
    if heirs:
        _absorb(buffers, old, new[min(heirs)])


def _continues(new: Row, old: Row, *, is_empty: bool) -> bool:
    """Return whether the old epoch belongs to the new one, although they have no turn in common."""
    if is_empty:
        return old["labels"].items() <= new["labels"].items() and _overlap(old, new)
    return bool(old["epoch"].partition(_ASIDE)[0] == new["epoch"] and old["labels"] == new["labels"])


def _epochs_held_whole(buffers: Buffers, session: str, folded: FoldedSession) -> set[str]:
    """Return the epochs of the fold that the tables hold whole.

    A fold that is exported again may have been replaced since.
    """
    held = {
        (row["epoch"], row[_OWN_ID[name]]) for name in ("turns", "items") for row in buffers[name].of_session(session)
    }
    wanted = {(epoch, turn_id) for epoch, turn_id in folded.turns if turn_id}
    for epoch, timelines in folded.standing.items():
        wanted |= {(epoch, item_id) for items in timelines.values() for item_id in items.values()}
    if len(folded.ids) > 1:  # A turn that a later epoch repeats is stored in only one of them.
        return set(folded.ids) if wanted & held else set()
    return folded.ids.keys() - {epoch for epoch, _ in wanted - held}


def _may_share_owner(one: Row, other: Row) -> bool:
    return all(other["labels"].get(key, value) == value for key, value in one["labels"].items())


def _overlap(one: Row, other: Row) -> bool:
    if one["started"] is None or other["started"] is None:
        return one["started"] is other["started"]
    return bool(one["started"] <= other["last_activity"] and other["started"] <= one["last_activity"])


def _rows_of(buffers: Buffers, session: str, epoch: str) -> list[tuple[str, Row]]:
    return [(table, row) for table in _OWN_ID for row in buffers[table].of_session(session) if row["epoch"] == epoch]


def _by_turn(rows: list[Row]) -> dict[tuple[str, str | None], list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row["epoch"], row["turn_id"]].append(row)
    return found


def _turns_of(buffers: Buffers, session: str, epoch: str) -> list[StoredTurn]:
    turns: dict[str | None, StoredTurn] = {}
    for table, row in _rows_of(buffers, session, epoch):
        getattr(turns.setdefault(row["turn_id"], StoredTurn(row["turn_id"])), table).append(row)
    for turn in turns.values():
        turn.items.sort(key=lambda row: row["position"])
    return list(turns.values())


def _merge_turn(buffers: Buffers, match: Match, epoch: Row, folded_calls: list[Row]) -> None:
    """Replace a stored turn with the folded one, which gains what only the stored one has."""
    stored, folded = match.stored, match.folded
    turn = buffers["turns"].rows.get(folded.turn_id or "")
    buffers["items"].remove(match.items)
    for row in stored.turns:
        if turn is not None:
            _replace(buffers["turns"], row, turn)
    for row in stored.tool_calls:
        alike = [call for call in folded_calls if call["tool"] == row["tool"]]
        if alike:
            folded_calls.remove(call := min(alike, key=lambda call: call["started"] != row["started"]))
            _replace(buffers["tool_calls"], row, call)
    renamed = {(each.time, each.total_tokens) for each in folded.responses.values() if folded.is_migrated}
    for row in stored.responses:
        if response := folded.responses.get(row["key"]):
            row["response_id"] = response.response_id
            _move(buffers["responses"], row, epoch)
        elif (row["time"], row["total_tokens"]) in renamed:
            buffers["responses"].remove([row])
    for row in (*stored.items, *stored.tool_calls, *stored.responses) if turn else ():
        row["turn_id"] = folded.turn_id
        if turn and "timeline" in row:
            row["timeline"] = turn["timeline"]


def _replace(buffer: TableBuffer, old: Row, new: Row) -> None:
    new |= {column: value for column, value in old.items() if new.get(column) is None}
    buffer.remove([old])


def _add_labels(buffers: Buffers, epoch: Row, labels: dict[str, str]) -> None:
    """Add labels to an epoch and its rows, so that a fold without labels leaves a conversation with its tenant."""
    epoch["labels"] = labels | epoch["labels"]
    for _, row in _rows_of(buffers, epoch["session"], epoch["epoch"]):
        row["labels"] = epoch["labels"]


def _absorb(buffers: Buffers, old: Row, new: Row) -> None:
    """Join what is left of an epoch to its successor, unless the two have different items in one place."""
    rows = _rows_of(buffers, old["session"], old["epoch"])
    places = (item_key(new["epoch"], row["timeline"], row["position"]) for table, row in rows if table == "items")
    if any(place in buffers["items"].rows for place in places):
        return
    for table, row in rows:
        _move(buffers[table], row, new)
    for column, choose in (("started", min), ("last_activity", max)):
        new[column] = choose((row[column] for row in (old, new) if row[column] is not None), default=None)
    buffers["sessions"].remove([old])


def _move(buffer: TableBuffer, row: Row, epoch: Row) -> None:
    buffer.remove([row])
    row |= {column: epoch[column] for column in ("epoch", "labels", FIRST_EXPORTED)}
    if "place" in row:
        row["place"] = item_key(row["epoch"], row["timeline"], row["position"])
    buffer.put(row)
