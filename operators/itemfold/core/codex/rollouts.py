"""Messages that were made from a rollout. Each says its place there, so telling it again changes nothing."""

from itemfold.core.codex import client
from itemfold.core.codex.activity import pass_on
from itemfold.core.codex.reading import Incoming
from itemfold.core.history import compactions, retractions
from itemfold.core.history.write import Arrival
from itemfold.core.lifecycle import threads, turns
from itemfold.core.lifecycle.cuts import follow_cut_file, is_parents_turn
from itemfold.core.lifecycle.retelling import Retelling
from itemfold.core.lifecycle.writers import find_turn
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import Turn
from itemfold.core.model.rows import TurnRow
from itemfold.core.model.session import Session
from itemfold.core.turn import gaps
from itemfold.core.turn.responses import complete_told_response, is_known_response
from itemfold.core.turn.shown import lacks_raw_items
from itemfold.wire.codex import methods, views
from itemfold.wire.codex.methods import REPLAY_TURN_PREFIX
from itemfold.wire.telling import Telling

_KNOWN = "rollout: known from another telling"


def fold_told(session: Session, incoming: Incoming, told: Telling) -> None:
    method, params = incoming.method, incoming.params
    reviewer = told.review if told.review in session.thread_rows else None
    if method == methods.FORK:
        client.fork(session, incoming)
    elif method == methods.THREAD_STARTED:
        _thread_started(session, incoming, is_known=bool(reviewer) or threads.is_placed(session, params.thread.id))
    elif is_parents_turn(session, params.thread_id if method in _RULES else None, told):
        session.output.rules.append(_KNOWN)
    elif rule := _RULES.get(method):
        if method == methods.TURN_STARTED and incoming.is_backfill and not reviewer:
            follow_cut_file(session, threads.thread_row(session, params.thread_id), told)
        thread = threads.use_thread(session, reviewer or params.thread_id)
        if not thread.row.told:
            session.change(thread.row, told=True)
        rule(RolloutRules(session, thread, incoming, told))
        threads.release_if_idle(session, thread)


def _thread_started(session: Session, incoming: Incoming, *, is_known: bool) -> None:
    if (row := session.thread_rows.get(incoming.params.thread.id)) and row.may_inherit:
        session.change(row, may_inherit=False)
    if is_known:
        session.pending.forget_fork((0, incoming.connection))
    else:
        client.open_thread(session, incoming, is_new=False)


class RolloutRules:
    def __init__(self, session: Session, thread: Thread, incoming: Incoming, told: Telling) -> None:
        self.session, self.thread, self.incoming, self.told = session, thread, incoming, told

    def _known_row(self) -> TurnRow | None:
        return self.session.by_turn().runs[self.thread.row.row, self.told.turn].get(self.told.run)

    def _row(self) -> TurnRow:
        row = self._known_row() or turns.new_turn_row(self.session, self.thread.row, self.told.turn, self.told.run)
        if self._is_only_mentioned(row) and not row.unheard:
            self.session.change(row, unheard=True)
        if self.told.alias:
            self.session.add_alias(row, self.told.alias)
        return row

    @staticmethod
    def _is_only_mentioned(row: TurnRow) -> bool:
        return row.position is None and not (row.completed or row.gone or row.told or row.responses)

    def _turn(self, row: TurnRow) -> Turn:
        session, thread, current = self.session, self.thread, self.thread.state.turn
        if current and current.row == row.row:
            return current
        if not self._is_only_mentioned(row):
            return turns.revisit(session, thread, row)
        if current and not session.turn_at[current.row].unheard:
            session.change(row, position=len(thread.timeline.entries))
            return turns.revisit(session, thread, row)
        turn = turns.open_turn(session, thread, row)
        turn.announced = True
        return turn

    def _ignore(self) -> None:
        self.session.output.rules.append(_KNOWN)

    def turn_started(self) -> None:
        session, row, current = self.session, self._row(), self.thread.state.turn
        before = find_turn(session, self.thread.row, self.told.after) if self.told.after else None
        if before and before is not row and before.row != row.after:
            session.change(row, after=before.row)
        if (items := self.incoming.items_before) is not None and items != row.after_items:
            session.change(row, after_items=items)
        if self._is_only_mentioned(row) and not (current and current.row == row.row):
            pass_on(session, self.thread, self._turn(row), self.incoming)
            return
        if (position := retractions.start_of(session, self.thread.timeline, row)) != row.position:
            session.change(row, position=position)
        self._ignore()

    def item(self) -> None:
        row, copy = self._row(), self.incoming.copies[0]
        retelling = Retelling(self.session, self.thread, row, self.told, copy)
        if self.told.unnumbered:
            retelling.fold_unnumbered()
        elif self.told.index < row.told:
            retelling.fold_again()
        else:
            in_pause = self.incoming.params.turn_id.startswith(REPLAY_TURN_PREFIX)
            retelling.fold(None if in_pause else self._turn(row))

    def view(self) -> None:
        """A backfill shows a compaction, and an item whose id is not new. The wire has views of its own."""
        row, view, is_start = self._row(), self.incoming.params.item, self.incoming.method == methods.ITEM_STARTED
        links = self.session.links.get((row.row, view.id), []) if view.type == views.COMPACTION else []
        is_repeat = any(is_start or link.stage == "completed" for link in links)
        if self.told.by == "backfill" and row.unheard and self.told.index >= row.told and not is_repeat:
            pass_on(self.session, self.thread, self._turn(row), self.incoming)

    def response(self) -> None:
        row, params = self._row(), self.incoming.params
        if is_known_response(row, params.used, self.told):
            self._ignore()
        else:
            complete_told_response(
                self.session, self.thread, self._turn(row), params.response_id, params.used, self.told
            )

    def model(self) -> None:
        row, current = self._known_row(), self.thread.state.turn
        if row is None or (row.unheard and not row.completed):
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
        session.change(row, whole=row.told >= self.told.index)
        if self.told.implied and self.told.index and not session.by_turn().entries[row.row]:
            session.change(row, position=None)  # The session has its items as part of no turn.
        self._fill(row, turn)
        if turn.followed and self.told.by == "follower":
            return  # The wire's own end is on its way, and says more.
        turn.model, turn.service_tier = turn.model or self.told.model, turn.service_tier or self.told.service_tier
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
        if row.told >= self.told.index and (row.gone or not lacks_raw_items(self.session, turn)):
            turn.stays_incomplete = False
            gaps.clear_gap(self.session, self.thread, row)

    def compacted(self) -> None:
        row, timeline = self._row(), self.thread.timeline
        at = Arrival(self.session, timeline, "provider", self.thread.row.provider_id, row)
        copies = None if self.incoming.params.items is None else self.incoming.copies
        compactions.capture(at, self.told.repeat, self._position_reached(row), copies)

    def _position_reached(self, row: TurnRow) -> int | None:
        session, timeline, index = self.session, self.thread.timeline, self.told.index
        own = [entry for entry in session.by_turn().entries[row.row] if entry.position is not None]
        if row.told < index and own:
            return compactions.position_when_shown(session, timeline, row, self.told.repeat)
        if row.told < index and (row.gap or self.told.implied):
            return None
        passed = [entry.position or 0 for entry in own if entry.step is not None and entry.step < index]
        if passed or row.position is not None:
            return max(passed) + 1 if passed else retractions.start_of(session, timeline, row)
        return len(timeline.entries) if row.told == index else None

    def cut(self) -> None:
        session, thread, row = self.session, self.thread, self._known_row() if self.told.turn else None
        if row and row.gone:
            session.change(row, unheard_cut=row.unheard_cut and self.told.by == "backfill")
            self._ignore()
        else:
            is_revert = self.incoming.method == methods.REVERT
            retractions.take_back(session, thread, row, "revert" if is_revert else "rollback")
            if row:
                session.change(row, unheard_cut=self.told.by == "backfill")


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
