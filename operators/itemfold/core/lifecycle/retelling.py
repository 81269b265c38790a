"""An item that both the wire and a rollout tell, in either order, and a rollout any number of times.

Each telling of a turn has the same items in the same order, so an item is the first equal one of its turn
that this kind of telling has not had yet.
"""

from bisect import bisect_left
from itertools import chain

from itemfold.core.history import injections, pairing
from itemfold.core.history.context import fold_context, is_context, is_known_context
from itemfold.core.history.live import Live
from itemfold.core.history.open_calls import close_call, open_call
from itemfold.core.history.replayed import fold_replayed
from itemfold.core.history.write import Arrival, add, drop, drop_echo, is_equal, restate
from itemfold.core.item.copy import CALL, OUTPUT, USER, Copy
from itemfold.core.lifecycle import threads
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import OpenCall, Turn
from itemfold.core.model.rows import Entry, TurnRow
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import by_content
from itemfold.core.turn.shown import await_view, take_view
from itemfold.wire.telling import Telling


def take_told_item(session: Session, thread: Thread, turn: Turn, copy: Copy) -> bool:
    """Drop a raw item from the wire if a rollout has told it, and say whether one had."""
    by_turn = session.by_turn()
    entry = by_turn.first_unheard(turn.row, lambda entry: is_equal(entry, copy))
    # The wire's copy can lack an image.
    entry = entry or by_turn.first_unheard(turn.row, lambda entry: _has_same_id(entry, copy))
    if entry is None:
        return False
    session.change(entry, unheard=False)
    drop_echo(session, entry, copy, "a rollout has told this item")
    take_view(session, turn, copy)
    if copy.kind is USER and entry.row in turn.unshown:
        turn.unshown.remove(entry.row)
        await_view(turn, entry, copy)
    elif copy.kind is CALL and not any(call.entry == entry.row for call in turn.calls):
        open_call(session, turn.calls, OpenCall(entry.call_id or "", entry.row, entry.response_id))
    elif copy.kind is OUTPUT and (call := pairing.oldest_waiting(turn.calls, copy.call_id)):
        close_call(session, turn.calls, call)
    if entry.position is not None:
        thread.cursor.pass_live(entry.position)
    return True


def _has_same_id(entry: Entry, copy: Copy) -> bool:
    if (entry.type, entry.kind, entry.call_id) != (copy.type, copy.kind, copy.call_id):
        return False
    return (bool(copy.id) and entry.provider_id == copy.id) or (entry.stated and bool(copy.call_id))


class Retelling:
    """One item of a rollout, in a turn or in the pause after it."""

    def __init__(self, session: Session, thread: Thread, row: TurnRow, told: Telling, copy: Copy) -> None:
        self.session, self.thread, self.row, self.told, self.copy = session, thread, row, told, copy
        self.at = Arrival(session, thread.timeline, "provider", thread.row.provider_id)
        self._is_in_pause = False

    def fold(self, turn: Turn | None) -> None:
        session, told, row = self.session, self.told, self.row
        self._is_in_pause, self.at.pause = turn is None, None if turn else row.row
        known = self._known_in_turn() if turn else self._known_in_pause()
        if known:
            self._match(known)
        else:
            is_late, length, first_row = self._is_late(), len(self.thread.timeline.entries), len(session.rows)
            self._fold_new(turn)
            for added in session.rows[first_row:]:
                if type(added) is Entry and added.item_class != "context":
                    session.change(added, step=told.index, unheard=True)
            if is_late and len(self.thread.timeline.entries) > length:
                self._note_disorder()
        if told.index == row.told:
            session.change(row, told=row.told + 1)

    def fold_unnumbered(self) -> None:
        """Keep an item that no model sees, and that is known again by its content alone."""
        if self.copy.digest in self.session.unplaced:
            drop(self.session, self.copy, "identical", "rollout: known from another telling")
        else:
            self.at.turn = self.row if self.row.provider_id else None
            add(self.at, self.copy, "rollout: no model sees it", item_class="trajectory")

    def fold_again(self) -> None:
        """Drop an item whose position has been passed, unless the file has been cut back and now has another there."""
        session, copy = self.session, self.copy
        earlier, is_known = self._at_its_position(), session.has_digest(copy.call_id, copy.digest)
        if earlier:
            is_same = any(is_equal(entry, copy) or _has_same_id(entry, copy) or entry.stated for entry in earlier)
        else:
            is_same = is_known or self.row.injected or copy.is_repair() or is_context(session, copy, supplied=False)
        if is_same or self.row.gone or self.thread.row.replaced:
            drop(session, copy, "identical", "rollout: known from another telling")
            return
        if not is_known:
            add(self.at, copy, "rollout: another item was at its position")
        self._note_disorder()

    def _at_its_position(self) -> list[Entry]:
        by_turn, index = self.session.by_turn(), self.told.index
        lists = by_turn.entries[self.row.row], by_turn.pauses[self.row.row]
        for entries in lists:  # They are nearly always in the rollout's order.
            at = bisect_left(entries, index, key=lambda entry: entry.step or 0)
            if at < len(entries) and entries[at].step == index and is_equal(entries[at], self.copy):
                return [entries[at]]
        # A migration can move an item within its turn.
        moved = [entry for entry in lists[0] if self.told.implied and is_equal(entry, self.copy)]
        return moved or [entry for entries in lists for entry in entries if entry.step == index]

    def _known_in_turn(self) -> Entry | None:
        by_turn, copy, row, index = self.session.by_turn(), self.copy, self.row, self.told.index
        if index > row.told or self._follows_a_hole():
            same_step = (entry for entry in reversed(by_turn.entries[row.row]) if entry.step == index)
            if entry := next(same_step, None):
                return entry
        # After a hole, an equal item may be one that the hole stands for.
        equal = by_turn.first_untold(row.row, lambda entry: is_equal(entry, copy)) if index == row.told else None
        entry = equal or by_turn.first_untold(row.row, self._is_other_copy)
        if entry is None and self.told.implied and index == row.told:
            return next((e for e in self._equal_entries() if e.unheard and e.step is None and e.turn is None), None)
        return entry

    def _is_other_copy(self, entry: Entry) -> bool:
        return _has_same_id(entry, self.copy) and (self.told.index == self.row.told or not entry.unheard)

    def _follows_a_hole(self) -> bool:
        entries = self.session.by_turn().entries[self.row.row]
        return bool(entries) and (entries[-1].step or 0) >= self.told.index

    def _equal_entries(self) -> list[Entry]:
        timeline = self.thread.timeline
        return [timeline.entries[at] for at in timeline.positions(by_content, (self.copy.digest, self.copy.call_id))]

    def _known_in_pause(self) -> Entry | None:
        """If the wire showed a replay in this pause, all that it held is in the history."""
        session, own, key = self.session, self.thread.row, (self.copy.digest, self.copy.call_id)
        if not (self.row.injected if self.row.provider_id else own.injected):
            return None
        # Since then its items may have moved to a branch, or its thread may have.
        moved = (row.timeline for rows in session.stand_ins.values() for row in rows)
        names = chain([own.timeline, session.thread_rows[own.provider_id].timeline], moved)
        timelines = (session.timeline(name) for name in names if name)
        if (timeline := next((each for each in timelines if each.positions(by_content, key)), None)) is None:
            return None
        positions = timeline.positions(by_content, key)
        untold = (entry for entry in map(timeline.entries.__getitem__, positions) if entry.step is None)
        return next((entry for entry in untold if entry.turn is None), timeline.entries[positions[-1]])

    def _match(self, entry: Entry) -> None:
        if self._take_expected_echo():
            pass
        elif is_equal(entry, self.copy) or entry.position is None:
            drop_echo(self.session, entry, self.copy, "rollout: known from another telling")
        else:
            restate(self.at, entry, self.copy, "rollout: known id")
        if entry.step is None and entry.turn in (None, self.row.row):
            self.session.change(entry, step=self.told.index)

    def _take_expected_echo(self) -> bool:
        """Where there are no raw events, the rollout's line is the only echo that an injection gets."""
        if self.told.by != "follower" or not (
            self._is_in_pause or injections.awaits_its_place(self.session, self.thread)
        ):
            return False
        return injections.take_expected_echo(self.session, self.thread, self.copy, in_replay=self._is_in_pause)

    def _fold_new(self, turn: Turn | None) -> None:
        session, thread, copy, row = self.session, self.thread, self.copy, self.row
        if self._take_expected_echo():
            return
        if row.gone or (thread.row.replaced and not row.provider_id):
            self._fold_taken_back(turn)
        elif turn is None:
            threads.note_replay(session, thread)
            self._fold_in_pause()
        elif not row.unheard and not turn.followed and not row.gap and is_known_context(self.at, copy):
            fold_context(self.at, copy)  # The wire knew more, such as which hook a note was from.
        else:
            Live(session, thread, turn, self.told).fold(copy)

    def _fold_in_pause(self) -> None:
        session, copy = self.session, self.copy
        summaries = self.thread.timeline.summaries
        is_opening = not (self.row.provider_id or self.thread.row.injected or self.thread.cursor.has_replayed)
        if self.thread.row.injected and (copy.is_repair() or copy.digest in summaries):
            drop(session, copy, "identical", "rollout: known from another telling")
        elif is_opening and is_context(session, copy, supplied=False, opening=True):
            fold_context(self.at, copy)  # The wire leaves out what a sub-agent is given before its first turn.
        else:
            fold_replayed(self.at, self.thread.cursor, copy)

    def _fold_taken_back(self, turn: Turn | None) -> None:
        if is_context(self.session, self.copy, supplied=False):
            fold_context(self.at, self.copy)
        elif self.row.gap:
            self.at.turn = self.row
            shown_as = take_view(self.session, turn, self.copy, late=True) if turn else None
            add(self.at, self.copy, "rollout: its turn was taken back", item_class="trajectory", shown_as=shown_as)
        else:
            drop(self.session, self.copy, "identical", "rollout: its turn was taken back")

    def _is_late(self) -> bool:
        """Whether the timeline already ends with something that came after this item."""
        entries, row = self.thread.timeline.entries, self.row
        if not entries:
            return False
        last = entries[-1]
        if not row.provider_id and last.turn is not None and self.session.turn_at[last.turn].thread == row.thread:
            return True  # What the thread began with comes after a turn of its own.
        only_heard = last.step is None and not last.unheard and not last.stated
        if last.turn == row.row:
            answers_it = last.stated and last.step is None and last.kind is OUTPUT and self.copy.kind is CALL
            return (
                only_heard or (last.step or 0) > self.told.index or (answers_it and last.call_id == self.copy.call_id)
            )
        if last.turn is None:
            return only_heard and last.row > (self.thread.row.row if row.unheard else row.row)
        other = self.session.turn_at[last.turn]
        if not row.unheard:
            return not other.unheard and other.row > row.row
        return only_heard if other.thread == row.thread else not other.unheard and other.thread > row.thread

    def _note_disorder(self) -> None:
        if not self.row.out_of_order:
            self.session.change(self.row, out_of_order=True)
            self.session.mark_incomplete(self.thread.timeline.name, "out_of_order")
