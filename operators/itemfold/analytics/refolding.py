"""Keeps a conversation once when `fold` has given it other ids than the tables have. It does no I/O.

Before an export, `set_aside` saves what the export would overwrite. After it, `merge` removes the stored rows that
have come again. No row goes before its successor is committed, and both can be repeated after a crash at any point.
"""

from collections import defaultdict
from collections.abc import Callable
from hashlib import sha256

from itemfold.analytics.batch import place_of
from itemfold.analytics.columns import FIRST_EXPORTED
from itemfold.analytics.folded import FoldedSession, FoldedTurn
from itemfold.analytics.matching import Match, StoredTurn, match_turns
from itemfold.analytics.sheet import Row, Sheet

Sheets = dict[str, Sheet]
Change = Callable[[Sheets, str, FoldedSession], None]
SET_ASIDE_ORDER = ("sessions", "responses", "tool_calls", "turns", "items")
MERGE_ORDER = ("turns", "tool_calls", "items", "responses", "sessions")
"""The orders of their commits. A table goes before those that hold the evidence for its changes."""
_OWN_ID = {"responses": "response_id", "tool_calls": "call_id", "turns": "turn_id", "items": "item_id"}
_ASIDE = "~"


def set_aside(sheets: Sheets, session: str, folded: FoldedSession) -> None:
    """Give another epoch to the rows that share theirs with the fold, but are not in it.

    Two inputs that begin with the same record have the same epoch.
    """
    sessions = sheets["sessions"]
    for epoch, ids in folded.ids.items():
        rows = _rows_of(sheets, session, epoch)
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
        for table, row in foreign:
            _move(sheets[table], row, sessions.rows[aside])


def merge(sheets: Sheets, session: str, folded: FoldedSession) -> None:
    """Remove from the session's other epochs what the fold has too."""
    epochs = sheets["sessions"].of_session(session)
    whole = _epochs_held_whole(sheets, session, folded)
    for old in (row for row in epochs if row["epoch"] not in folded.ids):
        new = {row["epoch"]: row for row in epochs if row["epoch"] in whole and _may_share_owner(old, row)}
        _merge_epoch(sheets, old, new, [turn for turn in folded.turns.values() if turn.epoch in new])


def _merge_epoch(sheets: Sheets, old: Row, new: dict[str, Row], folded: list[FoldedTurn]) -> None:
    session, turns = old["session"], sheets["turns"]
    started = {row["turn_id"]: row["started"] for row in turns.of_session(session)}
    matches = match_turns(_turns_of(sheets, session, old["epoch"]), folded, started)
    calls = _by_turn(sheets["tool_calls"].of_session(session))
    for match in matches:
        _merge_turn(sheets, match, new[match.folded.epoch], calls[match.folded.epoch, match.folded.turn_id])
    heirs = {match.folded.epoch for match in matches}
    for epoch, row in new.items():
        # After a crash the matches may be gone, but `turns` has the labels that they gave.
        given: dict[str, str] = next(
            (turn["labels"] for turn in turns.of_session(session) if turn["epoch"] == epoch), {}
        )
        _add_labels(sheets, row, old["labels"] if epoch in heirs else given)
    left = [row for _, row in _rows_of(sheets, session, old["epoch"])]
    heirs |= {turns.rows[row["turn_id"]]["epoch"] for row in left if row["turn_id"] in turns.rows} & new.keys()
    heirs = heirs or {epoch for epoch, row in new.items() if _continues(row, old, is_empty=not left)}
    if heirs:
        _absorb(sheets, old, new[min(heirs)])


def _continues(new: Row, old: Row, *, is_empty: bool) -> bool:
    """Whether an epoch that has no turn in common with the new one is a part of it all the same."""
    if is_empty:
        return old["labels"].items() <= new["labels"].items() and _overlap(old, new)
    return bool(old["epoch"].partition(_ASIDE)[0] == new["epoch"] and old["labels"] == new["labels"])


def _epochs_held_whole(sheets: Sheets, session: str, folded: FoldedSession) -> set[str]:
    """Only these replace anything. A fold that is exported a second time may have been replaced itself since."""
    held = {
        (row["epoch"], row[_OWN_ID[name]]) for name in ("turns", "items") for row in sheets[name].of_session(session)
    }
    wanted = {(epoch, turn_id) for epoch, turn_id in folded.turns if turn_id}
    wanted |= {(epoch, item_id) for (epoch, _), items in folded.standing.items() for _, item_id in items}
    return folded.ids.keys() - {epoch for epoch, _ in wanted - held}


def _may_share_owner(one: Row, other: Row) -> bool:
    return all(other["labels"].get(key, value) == value for key, value in one["labels"].items())


def _overlap(one: Row, other: Row) -> bool:
    if one["started"] is None or other["started"] is None:
        return one["started"] is other["started"]
    return bool(one["started"] <= other["last_activity"] and other["started"] <= one["last_activity"])


def _rows_of(sheets: Sheets, session: str, epoch: str) -> list[tuple[str, Row]]:
    return [(table, row) for table in _OWN_ID for row in sheets[table].of_session(session) if row["epoch"] == epoch]


def _by_turn(rows: list[Row]) -> dict[tuple[str, str | None], list[Row]]:
    found = defaultdict(list)
    for row in rows:
        found[row["epoch"], row["turn_id"]].append(row)
    return found


def _turns_of(sheets: Sheets, session: str, epoch: str) -> list[StoredTurn]:
    turns: dict[str | None, StoredTurn] = {}
    for table, row in _rows_of(sheets, session, epoch):
        getattr(turns.setdefault(row["turn_id"], StoredTurn(row["turn_id"])), table).append(row)
    for turn in turns.values():
        turn.items.sort(key=lambda row: row["position"])
    return list(turns.values())


def _merge_turn(sheets: Sheets, match: Match, epoch: Row, folded_calls: list[Row]) -> None:
    """The folded turn stands. It gains what only the stored one has, as when a file has been cut."""
    stored, folded = match.stored, match.folded
    turn = sheets["turns"].rows.get(folded.turn_id or "")
    sheets["items"].remove(match.items)
    for row in stored.turns:
        if turn is not None:
            _replace(sheets["turns"], row, turn)
    for row in stored.tool_calls:
        alike = [call for call in folded_calls if call["tool"] == row["tool"]]
        if alike:
            folded_calls.remove(call := min(alike, key=lambda call: call["started"] != row["started"]))
            _replace(sheets["tool_calls"], row, call)
    renamed = {(each.time, each.total_tokens) for each in folded.responses.values() if folded.is_migrated}
    for row in stored.responses:
        if response := folded.responses.get(row["key"]):
            row["response_id"] = response.response_id
            _move(sheets["responses"], row, epoch)
        elif (row["time"], row["total_tokens"]) in renamed:
            sheets["responses"].remove([row])
    for row in (*stored.items, *stored.tool_calls, *stored.responses) if turn else ():
        row["turn_id"] = folded.turn_id
        if turn and "timeline" in row:
            row["timeline"] = turn["timeline"]


def _replace(sheet: Sheet, old: Row, new: Row) -> None:
    new |= {column: value for column, value in old.items() if new.get(column) is None}
    sheet.remove([old])


def _add_labels(sheets: Sheets, epoch: Row, labels: dict[str, str]) -> None:
    """A fold that was given no labels does not take a conversation from its tenant."""
    epoch["labels"] = labels | epoch["labels"]
    for _, row in _rows_of(sheets, epoch["session"], epoch["epoch"]):
        row["labels"] = epoch["labels"]


def _absorb(sheets: Sheets, old: Row, new: Row) -> None:
    """Join what is left of an epoch to its successor, unless the two have different items in one place."""
    rows = _rows_of(sheets, old["session"], old["epoch"])
    places = (place_of(new["epoch"], row["timeline"], row["position"]) for table, row in rows if table == "items")
    if any(place in sheets["items"].rows for place in places):
        return
    for table, row in rows:
        _move(sheets[table], row, new)
    for column, choose in (("started", min), ("last_activity", max)):
        new[column] = choose((row[column] for row in (old, new) if row[column] is not None), default=None)
    sheets["sessions"].remove([old])


def _move(sheet: Sheet, row: Row, epoch: Row) -> None:
    sheet.remove([row])
    row |= {column: epoch[column] for column in ("epoch", "labels", FIRST_EXPORTED)}
    if "place" in row:
        row["place"] = place_of(row["epoch"], row["timeline"], row["position"])
    sheet.put(row)
