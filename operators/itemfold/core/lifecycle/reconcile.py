"""Emitting an item once when it is both seen live and read from a rollout, in either order and however often.

The wire and the rollout have a turn's items in the same order, so the two copies are paired in that order.
"""

from bisect import bisect_left
from itertools import chain

from itemfold.core.history import injections, pairing
from itemfold.core.history.context import fold_context, is_context, is_known_context
from itemfold.core.history.live import Live
from itemfold.core.history.open_calls import close_call, open_call
from itemfold.core.history.replayed import fold_replayed
from itemfold.core.history.write import FoldContext, add, drop, drop_echo, is_equal, restate
from itemfold.core.item.incoming import CALL, OUTPUT, USER, IncomingItem
from itemfold.core.lifecycle import threads
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import OpenCall, Turn
from itemfold.core.model.rows import ItemRow, TurnRow
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import by_content
from itemfold.core.turn.lifecycle_match import await_view, take_view
from itemfold.wire.positions import RolloutPosition


def drop_if_from_rollout(session: Session, thread: Thread, turn: Turn, copy: IncomingItem) -> bool:
    """Drop a raw item from the wire if it has come from a rollout already, and return whether it had."""
    by_turn = session.by_turn()
    entry = by_turn.first_rollout_only(turn.row, lambda entry: is_equal(entry, copy))
    # The wire's copy can lack an image.
    entry = entry or by_turn.first_rollout_only(turn.row, lambda entry: _has_same_id(entry, copy))
    # A tap that shares the file takes the rest of this turn for lines between turns.
    entry = entry or next(
        (each for each in by_turn.pauses[turn.row] if each.rollout_only and is_equal(each, copy)), None
    )
    if entry is None:
        return False
    session.change(entry, rollout_only=False)
    drop_echo(session, entry, copy, "this item came from a rollout already")
    take_view(session, turn, copy)
    if copy.kind is USER and entry.row in turn.awaiting_views:
        turn.awaiting_views.remove(entry.row)
        await_view(turn, entry, copy)
    elif copy.kind is CALL and not any(call.entry == entry.row for call in turn.calls):
        open_call(session, turn.calls, OpenCall(entry.call_id or "", entry.row, entry.response_id))
    elif copy.kind is OUTPUT and (call := pairing.oldest_waiting(turn.calls, copy.call_id)):
        close_call(session, turn.calls, call)
    if entry.position is not None:
        thread.cursor.pass_live(entry.position)
    return True


def _has_same_id(entry: ItemRow, copy: IncomingItem) -> bool:
    if (entry.type, entry.kind, entry.call_id) != (copy.type, copy.kind, copy.call_id):
        return False
    return (bool(copy.id) and entry.provider_id == copy.id) or (entry.harness_supplied and bool(copy.call_id))


class Reconciler:
    """One item of a rollout, in a turn or in the pause after it."""

    def __init__(
        self, session: Session, thread: Thread, row: TurnRow, rollout: RolloutPosition, copy: IncomingItem
    ) -> None:
        self.session, self.thread, self.row, self.rollout, self.copy = session, thread, row, rollout, copy
        self.at = FoldContext(session, thread.timeline, "provider", thread.row.provider_id)
        self._is_in_pause = False

    def fold(self, turn: Turn | None) -> None:
        session, rollout, row = self.session, self.rollout, self.row
        self._is_in_pause, self.at.pause = turn is None, None if turn else row.row
        known = self._known_in_turn() if turn else self._known_in_pause()
        if known:
            self._match(known)
        else:
            is_late, length, first_row = self._is_late(), len(self.thread.timeline.entries), len(session.rows)
            self._fold_new(turn)
            for added in session.rows[first_row:]:
                if type(added) is ItemRow and added.item_class != "context":
                    session.change(added, step=rollout.index, rollout_only=True)
            if is_late and len(self.thread.timeline.entries) > length:
                self._note_disorder()
        if rollout.index == row.rollout_items:
            session.change(row, rollout_items=row.rollout_items + 1)

    def fold_unnumbered(self) -> None:
        """Keep an item that no model sees, and that is known again by its content alone."""
        if self.copy.digest in self.session.unplaced:
            drop(self.session, self.copy, "identical", "rollout: the session has it already")
        else:
            self.at.turn = self.row if self.row.provider_id else None
            add(self.at, self.copy, "rollout: no model sees it", item_class="trajectory")

    def fold_again(self) -> None:
        """Drop an item whose position has been passed, unless the file has been cut back and now has another there."""
        session, copy = self.session, self.copy
        earlier, is_known = self._at_its_position(), session.has_digest(copy.call_id, copy.digest)
        if earlier and not self.rollout.abridged:
            is_same = any(
                is_equal(entry, copy) or _has_same_id(entry, copy) or entry.harness_supplied for entry in earlier
            )
        else:
            is_same = is_known or self.row.injected or copy.is_repair() or is_context(session, copy, supplied=False)
        if is_same or self.row.gone or self.thread.row.replaced:
            original = next((entry for entry in earlier if is_equal(entry, copy)), None)
            if not (earlier or self.row.gone):  # As in a thread's opening, which repeats the items of other threads.
                original = session.first_equal(copy.call_id, copy.digest)
            drop(session, copy, "identical", "rollout: the session has it already", original)
            return
        if not is_known:
            add(self.at, copy, "rollout: another item was at its position")
        self._note_disorder()

    def _at_its_position(self) -> list[ItemRow]:
        by_turn, index = self.session.by_turn(), self.rollout.index
        lists = by_turn.entries[self.row.row], by_turn.pauses[self.row.row]
        for entries in lists:  # They are nearly always in the rollout's order.
            at = bisect_left(entries, index, key=lambda entry: entry.step or 0)
            if at < len(entries) and entries[at].step == index and is_equal(entries[at], self.copy):
                return [entries[at]]
        # A migration can move an item within its turn.
        moved = [entry for entry in lists[0] if self.rollout.implied and is_equal(entry, self.copy)]
        return moved or [entry for entries in lists for entry in entries if entry.step == index]

    def _known_in_turn(self) -> ItemRow | None:
        by_turn, copy, row, index = self.session.by_turn(), self.copy, self.row, self.rollout.index
        if index > row.rollout_items or self._follows_a_hole():
            same_step = (entry for entry in reversed(by_turn.entries[row.row]) if entry.step == index)
            if entry := next(same_step, None):
                return entry
        # After a hole, an equal item may be one that the hole stands for.
        equal = (
            by_turn.first_live_only(row.row, lambda entry: is_equal(entry, copy))
            if index == row.rollout_items
            else None
        )
        entry = equal or by_turn.first_live_only(row.row, self._is_other_copy)
        if entry is None and self.rollout.implied and index == row.rollout_items:
            return next(
                (e for e in self._equal_entries() if e.rollout_only and e.step is None and e.turn is None), None
            )
        return entry

    def _is_other_copy(self, entry: ItemRow) -> bool:
        return _has_same_id(entry, self.copy) and (
            self.rollout.index == self.row.rollout_items or not entry.rollout_only
        )

    def _follows_a_hole(self) -> bool:
        entries = self.session.by_turn().entries[self.row.row]
        return bool(entries) and (entries[-1].step or 0) >= self.rollout.index

    def _equal_entries(self) -> list[ItemRow]:
        timeline = self.thread.timeline
        return [timeline.entries[at] for at in timeline.positions(by_content, (self.copy.digest, self.copy.call_id))]

    def _known_in_pause(self) -> ItemRow | None:
        """Find the known item that one between turns repeats.

        If the wire showed a replay in this pause, all that it held is in the history.
        """
        session, own, key = self.session, self.thread.row, (self.copy.digest, self.copy.call_id)
        if not (self.row.injected if self.row.provider_id else own.injected):
            # A tap that shares the file takes the rest of another server's turn for lines between turns.
            return session.by_turn().first_live_only(self.row.row, lambda entry: is_equal(entry, self.copy))
        # Since then its items may have moved to a branch, or its thread may have.
        moved = (row.timeline for rows in session.stand_ins.values() for row in rows)
        names = chain([own.timeline, session.thread_rows[own.provider_id].timeline], moved)
        timelines = (session.timeline(name) for name in names if name)
        if (timeline := next((each for each in timelines if each.positions(by_content, key)), None)) is None:
            return None
        positions = timeline.positions(by_content, key)
        live_only = (entry for entry in map(timeline.entries.__getitem__, positions) if entry.step is None)
        return next((entry for entry in live_only if entry.turn is None), timeline.entries[positions[-1]])

    def _match(self, entry: ItemRow) -> None:
        if self._take_expected_echo():
            pass
        elif is_equal(entry, self.copy) or entry.position is None:
            drop_echo(self.session, entry, self.copy, "rollout: the session has it already")
        else:
            restate(self.at, entry, self.copy, "rollout: known id")
        if entry.step is None and entry.turn in (None, self.row.row):
            self.session.change(entry, step=self.rollout.index)

    def _take_expected_echo(self) -> bool:
        """Take the item as an injection's echo, if one is due.

        Where there are no raw events, the rollout's line is the only echo that an injection gets.
        """
        if self.rollout.by != "follower" or not (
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
        elif not row.rollout_only and not turn.followed and not row.gap and is_known_context(self.at, copy):
            fold_context(self.at, copy)  # The wire knew more, such as which hook a note was from.
        else:
            Live(session, thread, turn, self.rollout).fold(copy)

    def _fold_in_pause(self) -> None:
        session, copy = self.session, self.copy
        summaries = self.thread.timeline.summaries
        is_opening = not (self.row.provider_id or self.thread.row.injected or self.thread.cursor.has_replayed)
        if self.thread.row.injected and (copy.is_repair() or copy.digest in summaries):
            drop(session, copy, "identical", "rollout: the session has it already")
        elif is_opening and is_context(session, copy, supplied=False, opening=True):
            fold_context(self.at, copy)  # The wire leaves out what a sub-agent is given before its first turn.
        else:
            fold_replayed(self.at, self.thread.cursor, copy)

    def _fold_taken_back(self, turn: Turn | None) -> None:
        if is_context(self.session, self.copy, supplied=False):
            fold_context(self.at, self.copy)
        elif self.row.gap:
            self.at.turn = self.row
            view_public_id = take_view(self.session, turn, self.copy, late=True) if turn else None
            add(
                self.at,
                self.copy,
                "rollout: its turn was taken back",
                item_class="trajectory",
                view_public_id=view_public_id,
            )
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
        is_live_only = last.step is None and not last.rollout_only and not last.harness_supplied
        if last.turn == row.row:
            answers_it = last.harness_supplied and last.step is None and last.kind is OUTPUT and self.copy.kind is CALL
            return (
                is_live_only
                or (last.step or 0) > self.rollout.index
                or (answers_it and last.call_id == self.copy.call_id)
            )
        if last.turn is None:
            return is_live_only and last.row > (self.thread.row.row if row.rollout_only else row.row)
        other = self.session.turn_at[last.turn]
        if other.row == row.after and not is_live_only:
            return False
        if self._is_in_pause and other.thread == row.thread and other.row > row.row:
            return True
        if not row.rollout_only:
            return not other.rollout_only and other.row > row.row
        return is_live_only if other.thread == row.thread else not other.rollout_only and other.thread > row.thread

    def _note_disorder(self) -> None:
        if not self.row.out_of_order:
            self.session.change(self.row, out_of_order=True)
            self.session.mark_incomplete(self.thread.timeline.name, "out_of_order")
