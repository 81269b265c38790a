"""One thread's rollout lines, as the messages that a live server would have sent."""

import itertools
import re
from typing import Any, Literal

from msgspec import Raw, ValidationError
from msgspec.json import decode, encode

from itemfold.capture.following.old_inheritance import Inheritance, Inherited
from itemfold.capture.following.old_lineage import Lineage, Turn, history_end
from itemfold.capture.following.old_tiers import TierLines
from itemfold.capture.following.old_usage import UsageLines
from itemfold.capture.rollouts import entries
from itemfold.capture.rollouts.entries import Counts, Entry, Header, ItemHead, Rollout
from itemfold.capture.rollouts.lines import TURN_ENDS, TURN_STARTS, Line
from itemfold.capture.rollouts.outbox import Outbox, Told
from itemfold.capture.traffic import UNREADABLE
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods, views
from itemfold.wire.records import Defect
from itemfold.wire.telling import Telling

OUTSIDE_ANY_TURN = "auto-compact-0"

Teller = Literal["backfill", "catch_up", "follower"]

_LINE_TYPE = re.compile(rb'\{[^{]{0,200}?"type":\s*"(\w+)"')
_ITEM_LINE = re.compile(rb'"type":\s*"(?:response_item|inter_agent_communication)"')
_SUMMARY = re.compile(rb'[^{]*\{[^{]*(\{\s*"message":\s*"(?:[^"\\]++|\\.)*+")')


class AnotherRollout(ItemfoldError):
    """Files were joined into one."""


class Translation:
    """A thread is announced only at its first line of its own. Until then it is a copy of its parent, left out."""

    def __init__(self, header: Header, parent: "Translation | None", item_ids: set[str], by: Teller) -> None:
        self.id, self.header, self.item_ids, self.by = header.id, header, item_ids, by
        self.out = Outbox(header.id)
        self._has_parent = parent is not None
        self._lineage: Lineage = Lineage(header, parent._lineage if parent else None)
        self._ancestors = {header.id, header.forked_from_id, header.spawned_by}
        self._usage = UsageLines()
        self._compactions = itertools.count()
        self._announced = False
        self._in_sequence = False
        """Whether version 0.1, which knew fewer lines, had announced it by here."""
        self._model: str | None = None
        self._tiers = TierLines(header)
        is_forked_sub_agent = header.spawned_by and header.forked_from_id and not header.is_helper
        self._inheritance = Inheritance() if is_forked_sub_agent else None
        self._turn: Turn | None = None
        self._own_turn = False
        self._review_turn: str | None = None
        self._reviewer_id: str | None = None
        self._last_text: Raw | None = None
        """The model's latest message, while it is held back: it may prove to be a compaction's summary."""

    @property
    def open_turn(self) -> str | None:
        return self._turn.id if self._turn and self._own_turn else None

    @property
    def is_in_turn(self) -> bool:
        return self._turn is not None or not self._announced

    def begin_file(self, rollout: Rollout) -> None:
        header, out = rollout.header, self.out
        out.source, out.line, out.time_ms = rollout.source, 1, round(header.timestamp.timestamp() * 1000)
        self._usage, self._tiers.home = UsageLines(), rollout.home
        if header is not self.header:
            self._revert_to(history_end(header))
        elif header.history_base and not self._has_parent:
            self.announce()
            out.report_loss(b"", Defect("wrong_shape", "this rollout goes on from one that is not among the inputs"))

    def translate(self, line: Line) -> None:
        self.out.line = line.number
        try:
            if line.entry:
                self.out.time_ms = line.entry.time_ms
                self._entry(line, line.entry)
            else:
                self._unreadable(line.text, line.defect)
        except UNREADABLE as error:
            self._unreadable(
                line.text, Defect("wrong_shape", str(error)) if isinstance(error, ValidationError) else None
            )

    def end_file(self) -> None:
        self.release()
        if self._turn and self._turn.implied:
            self.end_turn("completed")
        elif self.open_turn:
            self.out.notify(methods.CAUGHT_UP, self._place(), is_extra=True)

    def announce(self, *, is_extra: bool = False) -> None:
        self._in_sequence |= not is_extra
        if self._announced:
            return
        self._announced = True
        thread, place = {"id": self.id, "model": self._model}, Telling(by=self.by, review=self._reviewer_id)
        if fork := self._lineage.fork_request():
            self.out.send({"id": 0, "method": methods.FORK, "params": fork}, place, "client")
            thread["forkedFromId"] = fork["threadId"]
        elif self._has_parent:
            thread |= {"parentThreadId": self.header.spawned_by, **self.header.agent()}
        # A session's ids come from the bytes of its first record.
        may_be_first = self.by == "backfill" and not self._has_parent
        self.out.send({"method": methods.THREAD_STARTED, "params": {"thread": thread}}, None if may_be_first else place)

    def _place(self, turn: Turn | None = None, **more: Any) -> Telling:
        turn = turn or self._lineage.latest_own()
        where = {"turn": turn.id, "run": turn.run, "index": turn.items, "response": turn.responses.total()}
        return Telling(by=self.by, implied=turn.implied, review=self._reviewer_id, **where | more)  # type: ignore[arg-type]

    @property
    def _is_implied(self) -> bool:
        return self._turn is not None and self._turn.implied

    def _entry(self, line: Line, entry: Entry) -> None:
        payload = entry.payload
        match line.kind or decode(payload, type=entries.Kind).type:
            case "response_item":
                if line.implied_turn:
                    self._start_turn(line.implied_turn, entry.ordinal, implied=True)
                self._item(payload, line)
            case "inter_agent_communication":
                item = Raw(encode(decode(payload, type=entries.BetweenAgents).as_item()))
                self._item(item, line, is_extra=True)
            case kind if kind in TURN_STARTS:
                turn_id, self._review_turn = self._review_turn or decode(payload, type=entries.TurnEvent).turn_id, None
                self._start_turn(turn_id, entry.ordinal)
            case kind if kind in TURN_ENDS:
                event = decode(payload, type=entries.TurnEvent)
                self.end_turn("failed" if event.error else "completed", event.error and event.error_on_the_wire())
            case "turn_aborted":
                self.end_turn("interrupted")
            case "entered_review_mode":
                self._enter_review(decode(payload, type=entries.TurnEvent).turn_id)
            case "item_completed" if b"EnteredReviewMode" in line.text:
                view = decode(payload, type=entries.CompletedView)
                self._enter_review(view.turn_id if view.item.type == "EnteredReviewMode" else None)
            case "turn_context":
                self._set_model(decode(payload, type=entries.TurnContext).model)
            case "thread_settings_applied" if b'"thread_settings"' in line.text:
                self._tiers.note_setting(decode(payload, type=entries.SettingsApplied))
            case "token_usage_record":
                record = decode(payload, type=entries.UsageRecord)
                self._usage.note_record()
                self._end_response(record.usage, record.response_id, record.model)
            case "token_count":
                info = decode(payload, type=entries.TokenCount).info
                if info and (usage := self._usage.newly_counted(info)):
                    self._end_response(usage, None, None)
            case "compacted":
                self._compacted(decode(payload, type=entries.Compacted))
            case "thread_rolled_back":
                self._roll_back(decode(payload, type=entries.RolledBack).num_turns)
            case "session_meta":
                self._check_header(decode(payload, type=Header))

    def _enter_review(self, turn_id: str | None) -> None:
        """The `task_started` that follows has the reviewer's turn id, and not the one that the client was given."""
        if turn_id and not (self._turn and self._turn.id == turn_id):
            self._review_turn = turn_id

    def _item(self, item: Raw, line: Line, *, is_extra: bool = False) -> None:
        head, out, turn_id = decode(item, type=ItemHead), self.out, self._turn.id if self._turn else None
        inherited = self._lineage.note_item(item, turn_id, is_prompt=line.is_prompt)
        if line.is_prompt or head.is_from_model or head.type == "agent_message":
            self._tiers.note_request()
        if inherited and not self._announced:
            if self._inheritance:
                self._inheritance.add(Inherited(item, self._lineage.last_turn_id(), line.typed))
            return
        is_extra |= inherited and not self._in_sequence
        self.announce(is_extra=is_extra)
        if head.role != "developer":  # The sub-agent's own instructions are context only while they open it.
            self._tell_inheritance()
        if head.is_from_model:
            self._usage.note_model_item()
        if not head.view or self._last_text is not None:
            self.release()
        place = self._place(typed=line.typed)
        if head.view and self._own_turn:
            out.hold()
            self._last_text = item if head.view == views.ANSWER else None
            if head.id in self.item_ids and not self._is_implied:
                # Each line is a distinct item, so the provider has reused the id.
                out.notify(methods.ITEM_STARTED, place, turnId=turn_id, item={"type": head.view, "id": head.id})
        if head.view and head.id:
            self.item_ids.add(head.id)
        within = None if head.came_between_turns else self.open_turn
        told = out.notify(methods.RAW_ITEM, place, is_extra=is_extra, turnId=within or OUTSIDE_ANY_TURN, item=item)
        told.awaited_as = "user" if line.is_prompt else head.call_id if head.is_from_model else None
        self._lineage.latest_own().items += 1

    def _tell_inheritance(self) -> None:
        """Send the parent's items as the sub-agent's opening, as if they had been injected."""
        opening = self._lineage.opening
        for each in self._inheritance.take() if self._inheritance else ():
            place = self._place(opening, typed=each.typed)
            self.out.notify(methods.RAW_ITEM, place, is_extra=True, turnId=OUTSIDE_ANY_TURN, item=each.item)
            opening.items += 1

    def release(self) -> None:
        self.out.release()
        self._last_text = None

    def _compacted(self, compacted: entries.Compacted) -> None:
        out, summary = self.out, entries.message_text(self._last_text) if self._last_text is not None else ""
        if summary and compacted.message.endswith(summary):
            self._send_as_summary(out.take_held())
        self.release()
        if self._announced:
            turn = self._lineage.latest_own()
            place = self._place(repeat=turn.compactions)
            out.notify(methods.COMPACTED, place, is_extra=True, items=compacted.replacement_history or None)
            turn.compactions += 1
        elif self._inheritance:
            self._inheritance.replace(compacted.replacement_history)

    def _send_as_summary(self, held: list[Told]) -> None:
        out, view = self.out, {"type": views.COMPACTION, "id": f"compaction-{next(self._compactions)}"}
        places = [told.place for told in held if told.place and told.method == methods.RAW_ITEM]
        for place in places:
            place.summary = True
        out.notify(methods.ITEM_STARTED, places[0], is_extra=self._is_implied, turnId=self.open_turn, item=view)
        out.release(held)
        out.notify(methods.ITEM_COMPLETED, self._place(), is_extra=self._is_implied, turnId=self.open_turn, item=view)

    def _start_turn(self, turn_id: str | None, ordinal: int, *, implied: bool = False) -> None:
        if turn_id is None or (self._turn and turn_id == self._turn.id):
            return
        self.end_turn("completed" if self._is_implied else "interrupted")  # With a turn still open, its server died.
        self._usage.note_turn()
        after = self._lineage.last_turn_id()
        self._turn = self._lineage.start_turn(turn_id, ordinal, may_be_inherited=not self._announced, implied=implied)
        self._own_turn = self._turn.owner == self.id
        self._tiers.start_turn(is_inherited=not self._own_turn or self._lineage.predates_thread(turn_id))
        if not self._own_turn:
            return
        if implied and not self._announced:
            self._usage.forget_total()
        if self.header.is_review:
            self._reviewer_id = self._reviewer_id or turn_id
        self.announce(is_extra=implied)
        self._tell_inheritance()
        turn = {"id": turn_id, "status": "inProgress"}
        self.out.notify(methods.TURN_STARTED, self._place(after=after), is_extra=implied, turn=turn)

    def end_turn(self, status: str, error: Any = None) -> None:
        self.release()
        if self._turn and not self._is_implied:
            self._lineage.finish_turn(self._turn.id)
        if self._own_turn:
            turn = {"id": self.open_turn, "status": status} | ({"error": error} if error else {})
            place = self._place(model=self._model, service_tier=self._tiers.sent_for(self._model))
            self.out.notify(methods.TURN_COMPLETED, place, is_extra=self._is_implied, turn=turn)
        self._turn, self._own_turn = None, False
        self._tiers.end_turn()

    def _end_response(self, usage: Counts, response_id: str | None, model: str | None) -> None:
        if not (self._turn and self._own_turn):
            return
        counted = None if self._lineage.predates_thread(self._turn.id) else usage.on_the_wire()
        mark = (usage.input_tokens, usage.output_tokens, usage.total_tokens) if counted else ()
        model = model or self._model
        place = self._place(repeat=self._turn.responses[mark], model=model, service_tier=self._tiers.sent_for(model))
        self._turn.responses[mark] += 1
        params = {"turnId": self._turn.id, "responseId": response_id, "usage": counted}
        self.out.notify(methods.RAW_RESPONSE, place, is_extra=self._is_implied, **params)

    def _set_model(self, model: str | None) -> None:
        if model and model != self._model and self._announced:
            request = {"id": 0, "method": methods.START_TURN, "params": {"threadId": self.id, "model": model}}
            self.out.send(request, self._place(), "client", is_extra=not self._in_sequence)
        self._model = model or self._model

    def _roll_back(self, prompts: int) -> None:
        self.end_turn("completed" if self._is_implied else "interrupted")
        turns, earliest = self._lineage.roll_back(prompts)
        if self._announced:
            place = self._place(earliest) if earliest else Telling(by=self.by)
            self.out.request(methods.ROLLBACK, place, is_extra=not self._in_sequence, numTurns=turns)
        elif self._inheritance:
            self._inheritance.keep_only(turn.id for turn in self._lineage.standing)

    def _revert_to(self, end: int) -> None:
        self.end_turn("interrupted")
        gone = self._lineage.take_back_while(lambda turn: turn.ordinal >= end)
        if gone and self._announced:
            self.out.request(methods.REVERT, self._place(gone[-1]), beforeTurnId=gone[-1].id)
            self.out.notify(methods.THREAD_REVERTED, self._place(gone[-1]))

    def _check_header(self, header: Header) -> None:
        """The file of a fork or a sub-agent repeats its ancestors' headers."""
        if header.id not in self._ancestors:
            raise AnotherRollout(f"{self.out.source}:{self.out.line}: another rollout begins. Pass each as a file")
        self._ancestors |= {header.forked_from_id, header.spawned_by}

    def _unreadable(self, line: bytes, defect: Defect | None) -> None:
        found = _LINE_TYPE.match(line)
        is_damaged_start = self.out.line == 1 and not defect
        if not found or found[1] == b"response_item" or is_damaged_start or (not defect and _ITEM_LINE.search(line)):
            self.announce()
            self.out.report_loss(line, defect)
            if defect and defect.reason == "too_large" and found and found[1] == b"response_item":
                self._lineage.latest_own().items += 1  # Another reader may have room for it.
        elif not defect or defect.reason != "too_large":
            self.out.send(line, None).defect = defect
        if found and found[1] == b"compacted":
            # It repeats the history, images and all, after the one field that shows which item was its summary.
            summary = _SUMMARY.match(line) if defect else None
            self._compacted(decode(summary[1] + b"}", type=entries.Compacted) if summary else entries.Compacted())
