"""Messages that were made from a rollout. Each has its position there, so a repeat changes nothing."""

from itemfold.core.codex import client
from itemfold.core.codex.activity import pass_on
from itemfold.core.codex.forks import is_parents_turn
from itemfold.core.codex.reading import Incoming
from itemfold.core.history import compactions, retractions
from itemfold.core.history.write import FoldContext
from itemfold.core.lifecycle import moves, threads, turns
from itemfold.core.lifecycle.cuts import follow_cut_file
from itemfold.core.lifecycle.reconcile import Reconciler
from itemfold.core.lifecycle.writers import find_turn
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import Turn
from itemfold.core.model.rows import TurnRow
from itemfold.core.model.session import Session
from itemfold.core.turn import gaps
from itemfold.core.turn.lifecycle_match import lacks_raw_items
from itemfold.core.turn.responses import complete_rollout_response, is_known_response
from itemfold.wire.codex import methods, views
from itemfold.wire.codex.methods import REPLAY_TURN_PREFIX
from itemfold.wire.events import MAIN
from itemfold.wire.positions import RolloutPosition

_KNOWN = "rollout: the session has it already"


def fold_from_rollout(session: Session, incoming: Incoming, rollout: RolloutPosition) -> None:
    method, params = incoming.method, incoming.params
    reviewer = rollout.review if rollout.review in session.thread_rows else None
    if method == methods.FORK:
        client.fork(session, incoming)
    elif method == methods.THREAD_STARTED:
        is_known = bool(reviewer) or threads.is_placed(session, params.thread.id)
        if rollout.inherited and not is_known and session.timeline(MAIN).entries:  # Its file may repeat them.
            moves.start_fork(session, threads.thread_row(session, params.thread.id), 0)
        _thread_started(session, incoming, is_known=is_known)
    elif is_parents_turn(session, params.thread_id if method in _RULES else None, rollout):
        session.output.rules.append(_KNOWN)
    elif rule := _RULES.get(method):
        if method == methods.TURN_STARTED and incoming.is_backfill and not reviewer:
            follow_cut_file(session, threads.thread_row(session, params.thread_id), rollout)
        thread = threads.use_thread(session, reviewer or params.thread_id)
        if not thread.row.has_rollout:
            session.change(thread.row, has_rollout=True)
        rule(RolloutRules(session, thread, incoming, rollout))
        threads.release_if_idle(session, thread)


def _thread_started(session: Session, incoming: Incoming, *, is_known: bool) -> None:
    if (row := session.thread_rows.get(incoming.params.thread.id)) and row.may_inherit:
        session.change(row, may_inherit=False)
    if is_known:
        session.pending.forget_fork((0, incoming.connection))
    else:
        client.open_thread(session, incoming, is_new=False)


class RolloutRules:
    def __init__(self, session: Session, thread: Thread, incoming: Incoming, rollout: RolloutPosition) -> None:
        self.session, self.thread, self.incoming, self.rollout = session, thread, incoming, rollout

    def _known_row(self) -> TurnRow | None:
        return self.session.by_turn().runs[self.thread.row.row, self.rollout.turn].get(self.rollout.run)

    def _row(self) -> TurnRow:
        row = self._known_row() or turns.new_turn_row(
            self.session, self.thread.row, self.rollout.turn, self.rollout.run
        )
        if self._is_only_mentioned(row) and not row.rollout_only:
            self.session.change(row, rollout_only=True)
        if self.rollout.alias:
            self.session.add_alias(row, self.rollout.alias)
        return row

    @staticmethod
    def _is_only_mentioned(row: TurnRow) -> bool:
        return row.position is None and not (row.completed or row.gone or row.rollout_items or row.responses)

    def _turn(self, row: TurnRow) -> Turn:
        session, thread, current = self.session, self.thread, self.thread.state.turn
        if current and current.row == row.row:
            return current
        if not self._is_only_mentioned(row):
            return turns.revisit(session, thread, row)
        if current and not session.turn_at[current.row].rollout_only:
            session.change(row, position=len(thread.timeline.entries))
            return turns.revisit(session, thread, row)
        turn = turns.open_turn(session, thread, row)
        turn.announced = True
        return turn

    def _ignore(self) -> None:
        self.session.output.rules.append(_KNOWN)

    def turn_started(self) -> None:
        session, row, current = self.session, self._row(), self.thread.state.turn
        before = find_turn(session, self.thread.row, self.rollout.after) if self.rollout.after else None
        if before and before is not row and before.row != row.after:
            session.change(row, after=before.row)
        # The file can have more than the turn's own server saw, if another server has written to it meanwhile.
        items = self.incoming.items_before if self.rollout.after_items is None else self.rollout.after_items
        if items is not None and items != row.after_items:
            session.change(row, after_items=items)
        if self._is_only_mentioned(row) and not (current and current.row == row.row):
            pass_on(session, self.thread, self._turn(row), self.incoming)
            return
        if (position := retractions.start_of(session, self.thread.timeline, row)) != row.position:
            session.change(row, position=position)
        self._ignore()

    def item(self) -> None:
        row, copy = self._row(), self.incoming.copies[0]
        reconciler = Reconciler(self.session, self.thread, row, self.rollout, copy)
        if self.rollout.unnumbered:
            reconciler.fold_unnumbered()
        elif self.rollout.index < row.rollout_items:
            reconciler.fold_again()
        else:
            in_pause = self.incoming.params.turn_id.startswith(REPLAY_TURN_PREFIX)
            reconciler.fold(None if in_pause else self._turn(row))

    def view(self) -> None:
        """Pass on a backfill's view of a compaction, of what a script ran, or of an item whose id is not new.

        The wire has views of its own.
        """
        row, view, is_start = self._row(), self.incoming.params.item, self.incoming.method == methods.ITEM_STARTED
        links = [] if view.type in views.MESSAGES else self.session.links.get((row.row, view.id), [])
        is_repeat = any(is_start or link.stage == "completed" for link in links)
        if (
            self.rollout.by == "backfill"
            and row.rollout_only
            and self.rollout.index >= row.rollout_items
            and not is_repeat
        ):
            pass_on(self.session, self.thread, self._turn(row), self.incoming)

    def response(self) -> None:
        row, params = self._row(), self.incoming.params
        if is_known_response(row, params.used, self.rollout):
            self._ignore()
        else:
            complete_rollout_response(
                self.session, self.thread, self._turn(row), params.response_id, params.used, self.rollout
            )

    def model(self) -> None:
        row, current = self._known_row(), self.thread.state.turn
        if row is None or (row.rollout_only and not row.completed):
            self.session.change(self.thread.row, model=self.incoming.params.model)
            if row and current and current.row == row.row:
                current.model = self.thread.row.model

    def turn_completed(self) -> None:
        session, thread, row = self.session, self.thread, self._row()
        ended = self.incoming.params.turn
        ends_again = row.presumed_dead and ended.status != turns.INTERRUPTED
        if row.completed and row.whole and not row.gap and not ends_again:
            self._ignore()
            return
        turn = self._turn(row)
        session.change(row, whole=row.rollout_items >= self.rollout.index)
        if self.rollout.implied and self.rollout.index and not session.by_turn().entries[row.row]:
            session.change(row, position=None)  # The session has its items as part of no turn.
        self._fill(row, turn)
        if turn.followed and self.rollout.by == "follower":
            return  # The wire's own end is on its way, and says more.
        turn.model, turn.service_tier = turn.model or self.rollout.model, turn.service_tier or self.rollout.service_tier
        if ends_again or not row.completed:
            pass_on(session, thread, turn, self.incoming)
        # A reader takes a turn that its file leaves open for dead, though its server may only be slow.
        turns.complete_turn(
            session, thread, turn, ended.status, ended.cause, is_presumed=ended.status == turns.INTERRUPTED
        )

    def caught_up(self) -> None:
        row = self._known_row()
        if row and row.gap:
            self._fill(row, self._turn(row))
        turns.put_aside_away(self.session, self.thread)

    def _fill(self, row: TurnRow, turn: Turn) -> None:
        if row.rollout_items >= self.rollout.index and (row.gone or not lacks_raw_items(self.session, turn)):
            turn.stays_incomplete = False
            gaps.clear_gap(self.session, self.thread, row)

    def compacted(self) -> None:
        row, timeline = self._row(), self.thread.timeline
        at = FoldContext(self.session, timeline, "provider", self.thread.row.provider_id, row)
        copies = None if self.incoming.params.items is None else self.incoming.copies
        compactions.capture(at, self.rollout.repeat, self._position_reached(row), copies)

    def _position_reached(self, row: TurnRow) -> int | None:
        session, timeline, index = self.session, self.thread.timeline, self.rollout.index
        own = session.by_turn().standing(row.row)
        if row.rollout_items < index and own:
            return compactions.position_at_view(session, timeline, row, self.rollout.repeat)
        if row.rollout_items < index and (row.gap or self.rollout.implied):
            return None
        passed = [entry.position or 0 for entry in own if entry.step is not None and entry.step < index]
        if passed or row.position is not None:
            return max(passed) + 1 if passed else retractions.start_of(session, timeline, row)
        return len(timeline.entries) if row.rollout_items == index else None

    def cut(self) -> None:
        session, thread, row = self.session, self.thread, self._known_row() if self.rollout.turn else None
        if row and row.gone:
            session.change(row, rollout_only_cut=row.rollout_only_cut and self.rollout.by == "backfill")
            self._ignore()
        else:
            is_revert = self.incoming.method == methods.REVERT
            retractions.take_back(session, thread, row, "revert" if is_revert else "rollback")
            if row:
                session.change(row, rollout_only_cut=self.rollout.by == "backfill")


_RULES = {
    methods.TURN_STARTED: RolloutRules.turn_started,
    methods.TURN_COMPLETED: RolloutRules.turn_completed,
    methods.START_TURN: RolloutRules.model,
    methods.RAW_ITEM: RolloutRules.item,
    methods.RAW_RESPONSE: RolloutRules.response,
    methods.ITEM_STARTED: RolloutRules.view,
    methods.ITEM_COMPLETED: RolloutRules.view,
    methods.REVERT: RolloutRules.cut,
    methods.ROLLBACK: RolloutRules.cut,
    methods.CAUGHT_UP: RolloutRules.caught_up,
    methods.COMPACTED: RolloutRules.compacted,
}
"""The replies to a rollout's requests, and its `thread/reverted`, say nothing more."""
