"""Keeps a turn once when a later epoch repeats it, as when a closed session goes on. It does no I/O.

The turn, its calls and its responses stay in the epoch that had them first. Its items take their places in the later
epoch's history, where a revert can reach them, and keep their ids. Each step can be repeated after a crash.
"""

from collections.abc import Container

from itemfold.analytics.table_buffer import Row, TableBuffer
from itemfold.wire.labels import are_one_owner, conflicting_key

SKEW_MS = 1000
"""How far a turn's live time may differ from the time in its rollout."""
_KEPT = ("item_id", "call_id", "origin", "time")


class Repeats:
    """Pairs the rows of one epoch with those of the session's closed epochs, which must be loaded whole."""

    def __init__(self, buffers: dict[str, TableBuffer], epoch: Row, unrelated: Container[str]) -> None:
        self._buffers, self._epoch = buffers, epoch
        self.earlier = {
            row["epoch"]: row
            for row in buffers["sessions"].of_session(epoch["session"])
            if row is not epoch
            and row.get("closed")
            and row["epoch"] not in unrelated
            and not (epoch.get("closed") and (row.get("last_activity") or 0) > (epoch.get("last_activity") or 0))
            and not conflicting_key(row["labels"], epoch["labels"])
        }

    def note_response(self, key: str, response_id: str) -> None:
        """Give a stored response the id under which it has come again, which ties the later items to its turn."""
        if (row := self._buffers["responses"].rows.get(key)) and row["epoch"] in self.earlier:
            row["response_id"] = response_id
            self._buffers["responses"].put(row)

    def merge_injected(self, new: Row) -> bool:
        """Replace an earlier epoch's equal item at this position with an injected one. Return whether there was one."""
        items = self._buffers["items"]
        for epoch in filter(self._has_same_owner, self.earlier):
            old = items.rows.get(epoch + new["place"].removeprefix(new["epoch"]))
            if old and all(old[column] == new[column] for column in ("type", "role", "bytes", "text")):
                new |= {column: old.get(column) for column in (*_KEPT, "turn_id", "response_id")}
                items.remove([old])
                items.put(new)
                return True
        return False

    def merge_turn(self, new: Row) -> None:
        """Fold a turn that has just ended into the one that it repeats, if there is one."""
        items = self._of_turn("items", new)
        if (old := self._by_response(new, items) or self._by_time(new, items)) is None:
            return
        repeated_calls, originals = set(), self._of_turn("items", old)
        for item in items:
            if original := next((each for each in originals if _shape(each) == _shape(item)), None):
                originals.remove(original)
                self._buffers["items"].remove([original])
                repeated_calls.add(item["call_id"] or item["item_id"])
                item |= {column: original.get(column) for column in _KEPT}
        calls = self._of_turn("tool_calls", new)
        self._buffers["tool_calls"].remove(row for row in calls if row["call_id"] in repeated_calls)
        for table in ("items", "tool_calls", "responses"):
            for row in self._of_turn(table, new):
                row["turn_id"] = old["turn_id"]
                self._buffers[table].put(row)
        if old.get("status") is None or (new["total_tokens"] or 0) > (old.get("total_tokens") or 0):
            old |= {column: new[column] for column in ("status", "model", "total_tokens", "error_code", "ended")}
            old["duration_ms"] = None if None in (old.get("started"), old["ended"]) else old["ended"] - old["started"]
        self._buffers["turns"].remove([new])

    def _by_response(self, new: Row, items: list[Row]) -> Row | None:
        ids = filter(None, dict.fromkeys(item["response_id"] for item in items))
        for row in (row for each in ids for row in self._buffers["responses"].having("response_id", each)):
            if row["turn_id"] != new["turn_id"]:
                return self._buffers["turns"].rows.get(row["turn_id"])
        return None

    def _by_time(self, new: Row, items: list[Row]) -> Row | None:
        """Find a turn of a closed epoch by its start time. This is for turns that have no response to be found by."""
        closed_by = max(epoch.get("last_activity") or 0 for epoch in self.earlier.values())
        if new.get("started") is None or new["started"] > closed_by:
            return None
        found = []
        for old in self._buffers["turns"].of_session(new["session"]):
            if old["epoch"] not in self.earlier or not self._has_same_owner(old["epoch"]):
                continue
            if old.get("started") is not None and (apart := abs(new["started"] - old["started"])) <= SKEW_MS:
                own = self._of_turn("items", old)
                is_answered = any(item["response_id"] for item in own)
                if not is_answered and list(map(_shape, own)) == list(map(_shape, items))[: len(own)]:
                    found.append((apart, old))
        return min(found, key=lambda pair: pair[0])[1] if found else None

    def _has_same_owner(self, epoch: str) -> bool:
        return are_one_owner(self.earlier[epoch]["labels"], self._epoch["labels"])

    def _of_turn(self, table: str, turn: Row) -> list[Row]:
        rows = self._buffers[table].having("turn_id", turn["turn_id"])
        return sorted(rows, key=lambda row: row.get("position") or 0)


def _shape(item: Row) -> tuple[str, str]:
    return item["type"], item["role"]
