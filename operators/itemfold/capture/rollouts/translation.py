"""One thread's rollout lines, as the messages that a live server would have sent."""

import itertools
import re
from contextlib import suppress

from msgspec import Raw, ValidationError
from msgspec.json import decode

from itemfold.capture.rollouts import entries
from itemfold.capture.rollouts.entries import Counts, Entry, Header, ItemHead, Rollout
from itemfold.capture.rollouts.lineage import Lineage, history_end
from itemfold.capture.rollouts.outbox import Outbox
from itemfold.capture.rollouts.usage import UsageLines
from itemfold.capture.traffic import RAW_ITEM, UNREADABLE
from itemfold.errors import ItemfoldError
from itemfold.wire.records import Defect, Record

OUTSIDE_ANY_TURN = "auto-compact-0"

_LINE_TYPE = re.compile(rb'\{[^{]{0,200}?"type":\s*"(\w+)"')
_SUMMARY = re.compile(rb'[^{]*\{[^{]*(\{\s*"message":\s*"(?:[^"\\]++|\\.)*+")')


class Translation:
    """A thread is announced only at its first line of its own. Until then it is a copy of its parent, left out."""

    def __init__(self, header: Header, session: str, parent: "Translation | None", item_ids: set[str]) -> None:
        self.id, self.session, self.item_ids = header.id, session, item_ids
        self._header = header
        self._has_parent = parent is not None
        self._lineage: Lineage = Lineage(header, parent._lineage if parent else None)
        self._ancestors = {header.id, header.forked_from_id}
        self._out = Outbox(session, header.id)
        self._usage = UsageLines()
        self._compactions = itertools.count()
        self._announced = False
        self._model: str | None = None
        self._turn: str | None = None
        self._own_turn = False
        self._last_text: Raw | None = None
        """The model's latest message, while it is held back: it may prove to be a compaction's summary."""

    def begin_file(self, rollout: Rollout) -> list[Record]:
        header, out = rollout.header, self._out
        out.source, out.line, out.time_ms = rollout.source, 1, round(header.timestamp.timestamp() * 1000)
        self._usage = UsageLines()
        if header is not self._header:
            self._revert_to(history_end(header))
        elif header.history_base and not self._has_parent:
            self._announce()
            out.report_loss(b"", Defect("wrong_shape", "this rollout goes on from one that is not among the inputs"))
        return out.take()

    @staticmethod
    def parse(line: bytes, defect: Defect | None) -> Entry | None:
        with suppress(*UNREADABLE):
            return None if defect else decode(line, type=Entry)
        return None

    def translate(self, number: int, line: bytes, defect: Defect | None, entry: Entry | None) -> list[Record]:
        self._out.line = number
        try:
            if entry:
                self._out.time_ms = entry.time_ms
                self._entry(entry)
            else:
                self._unreadable(line, defect)
        except UNREADABLE as error:
            self._unreadable(line, Defect("wrong_shape", str(error)) if isinstance(error, ValidationError) else None)
        return self._out.take()

    def announce(self) -> list[Record]:
        self._announce()
        return self._out.take()

    def end_file(self) -> list[Record]:
        self._release()
        return self._out.take()

    def _announce(self) -> None:
        if self._announced:
            return
        self._announced = True
        thread = {"id": self.id, "model": self._model}
        if fork := self._lineage.fork_request():
            self._out.send({"id": 0, "method": "thread/fork", "params": fork}, "client")
            thread["forkedFromId"] = fork["threadId"]
        elif self._has_parent:
            thread["parentThreadId"] = self._header.spawned_by
        self._out.send({"method": "thread/started", "params": {"thread": thread}})

    def _entry(self, entry: Entry) -> None:
        payload = entry.payload
        match decode(payload, type=entries.Kind).type if entry.type == "event_msg" else entry.type:
            case "response_item":
                self._item(payload)
            case "task_started" | "turn_started":
                self._start_turn(decode(payload, type=entries.TurnEvent).turn_id, entry.ordinal)
            case "task_complete" | "turn_complete":
                self._end_turn("failed" if decode(payload, type=entries.TurnEvent).error else "completed")
            case "turn_aborted":
                self._end_turn("interrupted")
            case "user_message" if self._turn and self._own_turn:
                self._lineage.note_typed_prompt(self._turn)
            case "turn_context":
                self._set_model(decode(payload, type=entries.TurnContext).model)
            case "token_usage_record":
                record = decode(payload, type=entries.UsageRecord)
                self._usage.note_record()
                self._end_response(record.usage, record.response_id)
            case "token_count":
                info = decode(payload, type=entries.TokenCount).info
                if info and (usage := self._usage.newly_counted(info)):
                    self._end_response(usage, None)
            case "compacted":
                self._compacted(decode(payload, type=entries.Compacted).message)
            case "thread_rolled_back":
                self._roll_back(decode(payload, type=entries.RolledBack).num_turns)
            case "session_meta":
                self._check_header(decode(payload, type=Header))

    def _item(self, item: Raw) -> None:
        head = decode(item, type=ItemHead)
        inherited = self._lineage.note_item(item, self._turn, is_prompt=head.role == "user")
        if inherited and not self._announced:
            return
        self._announce()
        turn_id = self._turn if self._own_turn else OUTSIDE_ANY_TURN
        if head.view or head.type.endswith("_call"):
            self._usage.note_model_item()
        if not head.view or self._last_text is not None:
            self._release()
        if head.view and self._own_turn:
            self._out.hold()
            self._last_text = item if head.view == "agentMessage" else None
            if head.id in self.item_ids:
                # Each line is a distinct item, so the provider has reused the id.
                self._out.notify("item/started", turnId=turn_id, item={"type": head.view, "id": head.id})
        if head.view and head.id:
            self.item_ids.add(head.id)
        self._out.notify(RAW_ITEM, turnId=turn_id, item=item)

    def _release(self) -> None:
        self._out.release()
        self._last_text = None

    def _compacted(self, message: str) -> None:
        summary = entries.message_text(self._last_text) if self._last_text is not None else ""
        if summary and message.endswith(summary):
            held = self._out.take_held()
            view = {"type": "contextCompaction", "id": f"compaction-{next(self._compactions)}"}
            self._out.notify("item/started", turnId=self._turn, item=view)
            self._out.release(held)
            self._out.notify("item/completed", turnId=self._turn, item=view)
        self._release()

    def _start_turn(self, turn_id: str | None, ordinal: int) -> None:
        if turn_id is None or turn_id == self._turn:
            return
        self._end_turn("interrupted")  # Its server died.
        self._usage.note_turn()
        self._turn = turn_id
        self._own_turn = not self._lineage.start_turn(turn_id, ordinal) or self._announced
        if self._own_turn:
            self._announce()
            self._out.notify("turn/started", turn={"id": turn_id, "status": "inProgress"})

    def _end_turn(self, status: str) -> None:
        self._release()
        if self._turn:
            self._lineage.finish_turn(self._turn)
        if self._own_turn:
            self._out.notify("turn/completed", turn={"id": self._turn, "status": status})
        self._turn, self._own_turn = None, False

    def _end_response(self, usage: Counts, response_id: str | None) -> None:
        if self._turn and self._own_turn:
            counted = None if self._lineage.predates_thread(self._turn) else usage.on_the_wire()
            self._out.notify("rawResponse/completed", turnId=self._turn, responseId=response_id, usage=counted)

    def _set_model(self, model: str | None) -> None:
        if model and model != self._model and self._announced:
            self._out.send({"id": 0, "method": "turn/start", "params": {"threadId": self.id, "model": model}}, "client")
        self._model = model or self._model

    def _roll_back(self, prompts: int) -> None:
        self._end_turn("interrupted")
        turns = self._lineage.roll_back(prompts)
        if self._announced:
            self._out.request("thread/rollback", numTurns=turns)

    def _revert_to(self, end: int) -> None:
        self._end_turn("interrupted")
        gone = self._lineage.take_back_while(lambda turn: turn.ordinal >= end)
        if gone and self._announced:
            self._out.request("thread/revert", beforeTurnId=gone[-1].id)
            self._out.notify("thread/reverted")

    def _check_header(self, header: Header) -> None:
        """A fork's file repeats its ancestors' headers."""
        if header.id not in self._ancestors:
            raise ItemfoldError(f"{self._out.source}:{self._out.line}: another rollout begins. Pass each as a file")
        self._ancestors.add(header.forked_from_id)

    def _unreadable(self, line: bytes, defect: Defect | None) -> None:
        found = _LINE_TYPE.match(line)
        if not found or found[1] == b"response_item":
            self._announce()
            self._out.report_loss(line, defect)
        elif not defect or defect.reason != "too_large":
            self._out.add(line, defect=defect)
        elif found[1] == b"compacted" and (summary := _SUMMARY.match(line)):
            # It repeats the history, images and all, after the one field that matters.
            self._compacted(decode(summary[1] + b"}", type=entries.Compacted).message)
