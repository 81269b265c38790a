"""Folding raw items as they happen. Live, content alone never makes an echo."""

from itemfold.core.history import pairing
from itemfold.core.history.context import fold_context, is_context
from itemfold.core.history.open_calls import close_call, hold_call, open_call, unpark
from itemfold.core.history.write import FoldContext, add, drop_echo, has_same_role, is_equal, restate
from itemfold.core.item.incoming import CALL, OUTPUT, USER, IncomingItem, ids_conflict
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import OpenCall, Turn, push
from itemfold.core.model.rows import ItemRow
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import by_call_id, by_content, by_id, by_id_and_content
from itemfold.core.turn.gaps import check_media
from itemfold.core.turn.lifecycle_match import await_view, call_known_by_view, take_view
from itemfold.core.turn.responses import current_response, has_counted
from itemfold.core.turn.server_requests import note_output
from itemfold.wire.codex.context import TRAJECTORY_TYPES, is_prompt
from itemfold.wire.positions import RolloutPosition


class Live:
    """One turn of one thread, taking raw items. One from a rollout is a line of its own, so never a copy."""

    __slots__ = ("at", "rollout", "session", "thread", "timeline", "turn")

    def __init__(self, session: Session, thread: Thread, turn: Turn, rollout: RolloutPosition | None = None) -> None:
        self.rollout = rollout
        self.session, self.thread, self.turn, self.timeline = session, thread, turn, thread.timeline
        row = thread.row
        self.at = FoldContext(session, thread.timeline, "provider", row.provider_id, session.turn_at[turn.row], row.row)

    def fold(self, copy: IncomingItem) -> None:
        if copy.kind is CALL:
            self._fold_call(copy)
        elif copy.kind is OUTPUT:
            self._fold_output(copy)
        elif self.is_context(copy):
            fold_context(self.at, copy)
        elif copy.type in TRAJECTORY_TYPES or (self._is_compacting() and copy.is_from_model()):
            self._fold_trajectory(copy)
        else:
            self.fold_message(copy)

    def is_context(self, copy: IncomingItem) -> bool:
        if self.rollout and self.rollout.typed:
            return False
        return is_context(self.session, copy, supplied=False, opening=self.thread.row.opening, turn=self.turn)

    def _is_compacting(self) -> bool:
        return self.rollout.summary if self.rollout else self.turn.compacting

    def fold_message(self, copy: IncomingItem) -> ItemRow:
        turn = self.turn
        view_public_id = self._take_view(copy)
        if not view_public_id and (known := self._with_same_id(copy)):
            restate(self.at, known, copy, "live: known id")
            return known
        entry = self._add(copy, "live: new item", view_public_id=view_public_id)
        if copy.kind is USER:
            turn.compacting = False  # One that failed never says so.
            if not view_public_id:
                await_view(turn, entry, copy)
            if not self.rollout:
                check_media(self.session, self.thread, turn, copy)
        elif not view_public_id and not copy.id and (self.rollout or turn.review == "over") and copy.is_from_model():
            push(turn.awaiting_views, entry.row)
        return entry

    def _take_view(self, copy: IncomingItem) -> str | None:
        return take_view(self.session, self.turn, copy, late=self.rollout is not None)

    def _response(self, copy: IncomingItem) -> str | None:
        if not copy.is_from_model() or (
            self.rollout and has_counted(self.session.turn_at[self.turn.row], self.rollout)
        ):
            return None
        if self.turn.review == "over" and self.turn.response_id is None:
            return None  # Codex itself words a review's result.
        return current_response(self.session, self.thread, self.turn)

    def _fold_trajectory(self, copy: IncomingItem) -> None:
        view_public_id = self._take_view(copy)
        known = self.session.unplaced.get(copy.digest)
        if known and copy.id and known.provider_id == copy.id and not view_public_id and not self._is_compacting():
            drop_echo(self.session, known, copy, "live: known id")
        else:
            response_id = self._response(copy)
            add(
                self.at,
                copy,
                "trajectory",
                item_class="trajectory",
                response_id=response_id,
                view_public_id=view_public_id,
            )

    def _fold_call(self, copy: IncomingItem) -> None:
        twin = self._twin_in_open_response(copy)
        if twin and copy.id:
            restate(self.at, twin, copy, "live: same call in the open response")
        elif twin:
            self._hold(twin, copy, "equal call in the open response")
        elif harness_supplied := self._unanswered_harness_call(copy):
            restate(self.at, harness_supplied, copy, "live: the harness stated this call")
            if not any(call.entry == harness_supplied.row for call in self.turn.calls):
                self._open(harness_supplied)
        elif not self.session.head.reuses_ids and (earlier := self._repeated_call(copy)):
            self._hold(earlier, copy, "repeats a call of an earlier response")
        else:
            view_public_id = self._take_view(copy)
            self._open(self._add(copy, "live: new call", view_public_id=view_public_id)).has_view = (
                view_public_id is not None
            )

    def _twin_in_open_response(self, copy: IncomingItem) -> ItemRow | None:
        turn = self.turn
        if turn.response_id is None or turn.after_output or not copy.call_id or self.rollout:
            return None
        for call in turn.calls:
            if call.call_id == copy.call_id and call.response_id == turn.response_id and call.parked is None:
                entry = self.session.entry_at[call.entry]
                if (entry.provider_id == copy.id and entry.type == copy.type) if copy.id else is_equal(entry, copy):
                    return entry
        return None

    def _unanswered_harness_call(self, copy: IncomingItem) -> ItemRow | None:
        call = self.timeline.latest(by_call_id, copy.call_id) if copy.call_id else None
        if call is None or not call.harness_supplied or self.timeline.is_answered(call):
            return None
        if call.thread is not None and ids_conflict(call.provider_id, copy.id):
            return None  # The provider's own copy of it has come already, under another id.
        if is_equal(call, copy):
            return call
        # Once its turn has ended it no longer stands for whatever comes under its id.
        turns = self.timeline.turns
        in_this_turn = call.turn == self.turn.row or (
            call.turn is None and (len(turns) < 2 or turns[-2].row < call.row)
        )
        return call if in_this_turn else None

    def _repeated_call(self, copy: IncomingItem) -> ItemRow | None:
        if not copy.call_id or self.rollout or not self.timeline.positions(by_call_id, copy.call_id):
            return None
        known = self._with_same_id(copy)
        if known and is_equal(known, copy):
            return known
        equal = self.timeline.latest(by_content, (copy.digest, copy.call_id))
        return equal if equal and equal.harness_supplied else None

    def _hold(self, original: ItemRow, copy: IncomingItem, rule: str) -> None:
        if self.turn is not self.thread.state.turn:
            drop_echo(self.session, original, copy, f"live: {rule}")
            return
        call = hold_call(self.session, self.turn.calls, original, copy, rule)
        call.response_id = None if self.turn.after_output else self.turn.response_id

    def add_held(self, call: OpenCall) -> None:
        """Add a held call that the server is running, which shows that it was no echo."""
        assert call.parked is not None
        copy = unpark(self.session, call.parked)
        entry = self._add(copy, "live: the server ran a held call", response_id=call.response_id)
        call.entry, call.parked, call.response_id = entry.row, None, entry.response_id

    def _open(self, entry: ItemRow) -> OpenCall:
        return open_call(self.session, self.turn.calls, OpenCall(entry.call_id or "", entry.row, entry.response_id))

    def _fold_output(self, copy: IncomingItem) -> None:
        session, turn = self.session, self.turn
        waiting = pairing.oldest_waiting(turn.calls, copy.call_id)
        known = self._with_same_id(copy)
        if known and self._is_copy_of(known, copy, waiting):
            restate(self.at, known, copy, "live: known id")
            if waiting and waiting.parked is not None:
                close_call(session, turn.calls, waiting)
            return
        if waiting and waiting.parked is not None and self._shows_held_call_ran(session.entry_at[waiting.entry], copy):
            self.add_held(waiting)
        if waiting:
            close_call(session, turn.calls, waiting)
        call = pairing.unanswered_call(self.at, waiting, copy)
        if call is None and copy.call_id:
            call = self.timeline.latest(by_call_id, copy.call_id)
        view_public_id = None if call and call.turn == turn.row else call_known_by_view(session, turn, copy.call_id)
        if call is None or (view_public_id and not waiting):
            self._add(copy, "live: an output with no call", view_public_id=view_public_id)
        elif self.timeline.is_answered(call):
            self._fold_output_of_answered_call(call, copy)
        else:
            self._add(copy, "live: answers its call", answers=call)
            note_output(session, turn, call.public_call_id, "resolved")
        turn.after_output = True

    def _is_copy_of(self, known: ItemRow, copy: IncomingItem, waiting: OpenCall | None) -> bool:
        """Whether an output repeats a known one.

        A known id makes an output a copy, unless it can only be a reused id on the answer to another call.
        """
        if known.call_id != copy.call_id:
            return False
        if waiting is None or waiting.parked is not None:
            return True
        return is_equal(known, copy) and not self.session.head.reuses_ids

    def _shows_held_call_ran(self, original: ItemRow, output: IncomingItem) -> bool:
        known = self.timeline.outputs_of(original)
        return bool(output.id) or not any(other.harness_supplied or is_equal(other, output) for other in known)

    def _fold_output_of_answered_call(self, call: ItemRow, copy: IncomingItem) -> None:
        outputs = self.timeline.outputs_of(call)
        equal = next((output for output in outputs if is_equal(output, copy)), None)
        if harness_supplied := next((output for output in outputs if output.harness_supplied), None):
            restate(self.at, harness_supplied, copy, "live: the harness stated this output")
        elif copy.id or self.rollout or (copy.type == "custom_tool_call_output" and equal is None):
            self._add(copy, "live: a further output", answers=call)
        else:
            restate(self.at, equal or outputs[-1], copy, "live: its call is answered")

    def _with_same_id(self, copy: IncomingItem) -> ItemRow | None:
        latest = self.timeline.latest(by_id, (copy.type, copy.id)) if copy.id and not self.rollout else None
        if latest is None or is_equal(latest, copy):
            return latest
        equal = self.timeline.latest(by_id_and_content, (copy.id, copy.digest, copy.call_id))
        return equal or (latest if has_same_role(latest, copy) else None)

    def _add(
        self,
        copy: IncomingItem,
        rule: str,
        *,
        answers: ItemRow | None = None,
        view_public_id: str | None = None,
        response_id: str | None = None,
    ) -> ItemRow:
        response_id = response_id or self._response(copy)
        entry = add(self.at, copy, rule, answers=answers, response_id=response_id, view_public_id=view_public_id)
        if not self.turn.prompted and (copy.is_from_model() or copy.type == "agent_message" or is_prompt(copy.item)):
            self.turn.prompted = True
            if self.thread.row.opening:
                self.session.change(self.thread.row, opening=False)
        self.thread.cursor.pass_live(len(self.timeline.entries) - 1)
        self.thread.cursor.pass_known()
        return entry
