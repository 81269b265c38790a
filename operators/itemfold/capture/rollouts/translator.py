"""Translating one thread's rollout lines into the messages that a live server would have sent."""

import re
from hashlib import sha256
from typing import Any
from uuid import UUID

from msgspec import Raw, ValidationError
from msgspec.json import decode, encode

from itemfold.capture.lines import display_name
from itemfold.capture.rollouts.files import Rollout
from itemfold.capture.rollouts.lineage import Lineage, RolloutTurn
from itemfold.capture.rollouts.messages import RolloutMessage
from itemfold.capture.rollouts.parser import ParsedLine
from itemfold.capture.rollouts.tiers import TierTracker
from itemfold.capture.rollouts.usage import UsageCounter
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods, rollouts, views
from itemfold.wire.codex.rollouts import TURN_ENDS, TURN_STARTS, UNREADABLE, Header, ItemHead, TokenUsage
from itemfold.wire.positions import RolloutPosition
from itemfold.wire.records import Defect, Direction

OUTSIDE_ANY_TURN = f"{methods.REPLAY_TURN_PREFIX}0"

_LINE_TYPE = re.compile(rb'\{[^{]{0,200}?"type":\s*"(\w+)"')
_ITEM_LINE = re.compile(rb'"type":\s*"(?:response_item|inter_agent_communication)"')
_SUMMARY = re.compile(rb'[^{]*\{[^{]*(\{\s*"message":\s*"(?:[^"\\]++|\\.)*+")')


class JoinedRollouts(ItemfoldError):
    """Several rollouts were joined into one file."""


class Translator:
    """Translates one thread. Until its first line of its own, the file is a copy of its parent's, and is left out."""

    def __init__(self, header: Header, parent: "Translator | None", item_ids: set[str]) -> None:
        self.id, self._header, self._item_ids = header.id, header, item_ids
        self._has_parent = parent is not None
        self._lineage: Lineage = Lineage(header, parent._lineage if parent else None)
        self._ancestors = {header.id, header.forked_from_id, header.spawned_by}
        self._usage = UsageCounter(has_earlier_total=bool(header.history_base or header.forked_from_id))
        self._tiers = TierTracker(header)
        self._source, self._line, self._time_ms = "", 1, 0
        self._ready: list[RolloutMessage] = []
        self._held: list[RolloutMessage] | None = None
        """What has come since the model's latest text began, which may prove to be a compaction's summary."""
        self._held_text: Raw | None = None
        self._announced = False
        self._model: str | None = None
        self._turn: RolloutTurn | None = None
        self._overtaken: dict[str, RolloutTurn] = {}
        """The turns that were open when another began. Their server died, or two servers write the file."""
        self._speaker = ""
        """The turn that the latest item names."""
        self._inherited: list[tuple[Raw, str | None, bool]] = []
        """The parent's items that a sub-agent begins with, each with its turn and whether it was typed."""
        self._inherits = bool(header.spawned_by and header.forked_from_id and not header.is_helper)
        self._summaries = 0
        self._review_turn: str | None = None
        self._reviewer_id: str | None = None

    @property
    def _own_turn(self) -> RolloutTurn | None:
        return self._turn if self._turn and self._turn.thread == self.id else None

    @property
    def is_in_turn(self) -> bool:
        return self._turn is not None or not self._announced

    def take(self) -> list[RolloutMessage]:
        """Return the messages that are ready."""
        ready, self._ready = self._ready, []
        return ready

    def begin_file(self, rollout: Rollout) -> None:
        header = rollout.header
        self._source, self._line, self._time_ms = (
            display_name(rollout.path),
            1,
            round(header.timestamp.timestamp() * 1000),
        )
        self._tiers.home = rollout.home
        if header is not self._header:
            self._revert_to(header.history_end)
        elif header.history_base and not self._has_parent:
            self.report_loss(b"", Defect("wrong_shape", "this rollout goes on from one that is not among the inputs"))

    def end_file(self) -> None:
        self.release()
        if self._turn and self._turn.implied:
            self.end_turn()
        elif self._own_turn:
            self._notify(methods.CAUGHT_UP, self._position()).is_provisional = True

    def translate(self, parsed: ParsedLine) -> None:
        self._line = parsed.number
        try:
            if parsed.line:
                self._time_ms = round(parsed.line.timestamp.timestamp() * 1000)
                self._dispatch(parsed, parsed.line.payload, parsed.line.ordinal)
            else:
                self._unreadable(parsed.text, parsed.defect)
        except UNREADABLE as error:
            is_json = isinstance(error, ValidationError)
            self._unreadable(parsed.text, Defect("wrong_shape", str(error)) if is_json else None)

    def _dispatch(self, parsed: ParsedLine, payload: Raw, ordinal: int) -> None:
        match parsed.kind or decode(payload, type=rollouts.Event).type:
            case "response_item":
                if parsed.implied_turn:
                    self._start_turn(
                        RolloutTurn(parsed.implied_turn, self.id, ordinal, implied=True, alias=parsed.alias)
                    )
                self._item(payload, parsed, ordinal)
            case "token_count":
                info = decode(payload, type=rollouts.TokenCount).info
                if info and (usage := self._usage.count(info)):
                    self._end_response(rollouts.UsageRecord(usage, self._speaker))
            case "token_usage_record":
                record = decode(payload, type=rollouts.UsageRecord)
                self._usage.note_record(record.usage)
                self._end_response(record)
            case "item_completed" if b"EnteredReviewMode" in parsed.text:
                if decode(payload, type=rollouts.CompletedView).item.type == "EnteredReviewMode":
                    self._enter_review(parsed.turn_id)
            case "entered_review_mode":
                self._enter_review(parsed.turn_id)
            case "inter_agent_communication":
                self._item(Raw(encode(decode(payload, type=rollouts.BetweenAgents).as_item())), parsed, ordinal)
            case kind if kind in TURN_STARTS:
                turn_id, self._review_turn = self._review_turn or decode(payload, type=rollouts.TurnEvent).turn_id, None
                if turn_id is not None:
                    self._start_turn(RolloutTurn(turn_id, self.id, ordinal))
            case kind if kind in TURN_ENDS:
                event = decode(payload, type=rollouts.TurnEvent)
                error = event.error_on_the_wire() if event.error else None
                self._turn_ended(parsed.turn_id, "failed" if error else "completed", error)
            case "turn_aborted":
                self._turn_ended(parsed.turn_id, "interrupted")
            case "turn_context":
                self._set_model(decode(payload, type=rollouts.TurnContext).model)
            case "thread_settings_applied" if b'"thread_settings"' in parsed.text:
                self._tiers.note_setting(decode(payload, type=rollouts.SettingsApplied))
            case "compacted":
                self._compacted(decode(payload, type=rollouts.Compacted))
            case "thread_rolled_back":
                self._roll_back(decode(payload, type=rollouts.RolledBack).num_turns)
            case "session_meta":
                self._check_header(decode(payload, type=Header))

    # Sending

    def _send(
        self, body: dict[str, Any] | bytes, at: RolloutPosition | None, to: Direction = "server"
    ) -> RolloutMessage:
        message = RolloutMessage(self.id, body, at, self._source, self._line, self._time_ms, to)
        (self._ready if self._held is None else self._held).append(message)
        return message

    def _notify(self, method: str, at: RolloutPosition, **params: Any) -> RolloutMessage:
        return self._send({"method": method, "params": {"threadId": self.id, **params}}, at)

    def _request(self, method: str, at: RolloutPosition, **params: Any) -> None:
        self._send({"id": 0, "method": method, "params": {"threadId": self.id, **params}}, at, "client")

    def _position(self, turn: RolloutTurn | None = None, **more: Any) -> RolloutPosition:
        turn = turn or self._lineage.latest_own()
        return RolloutPosition(
            by="backfill",
            turn=turn.id,
            run=turn.run,
            index=len(turn.item_ordinals),
            response=turn.responses.total(),
            implied=turn.implied,
            alias=turn.alias,
            review=self._reviewer_id,
            **more,
        )

    def release(self) -> None:
        """Let go of what is held back."""
        self._ready += self._held or ()
        self._held = self._held_text = None

    def announce(self) -> None:
        """Start the thread, as a fork or a sub-agent if its parent is known."""
        if self._announced:
            return
        self._announced = True
        thread, at = {"id": self.id, "model": self._model}, RolloutPosition(by="backfill", review=self._reviewer_id)
        inherited = [turn for turn in self._lineage.standing if turn.thread != self.id]
        if fork := self._lineage.fork_request(inherited):
            params, items = fork
            cut = RolloutPosition(by="backfill", after=inherited[-1].id if inherited else None, after_items=items)
            self._request(methods.FORK, cut, **params)
            thread["forkedFromId"] = params["threadId"]
        elif self._has_parent:
            thread |= {"parentThreadId": self._header.spawned_by, **self._header.agent()}
        self._send({"method": methods.THREAD_STARTED, "params": {"thread": thread}}, at)

    # Items

    def _item(self, item: Raw, parsed: ParsedLine, ordinal: int) -> None:
        head = parsed.item or decode(item, type=ItemHead)
        is_from_model, view = head.is_from_model, head.view
        is_copy = self._lineage.note_item(item, self._turn, is_prompt=parsed.is_prompt)
        if parsed.is_prompt or is_from_model or head.type == "agent_message":
            self._tiers.note_request()
        if is_copy and not self._announced:
            if self._inherits:
                self._inherited.append((item, self._lineage.last_turn_id(), parsed.typed))
            return
        self.announce()
        if head.role != "developer":  # A sub-agent's own instructions are context only while they open it.
            self._send_inherited()
        if is_from_model:
            self._usage.note_model_item()
            self._speaker = head.turn_id
        if not view or self._held_text is not None:
            self.release()
        turn, at = (
            self._own_turn,
            self._position(typed=parsed.typed, unnumbered=head.type == rollouts.REMOVED_BY_MIGRATION),
        )
        if view and turn:
            self._held, self._held_text = self._held or [], item if view == views.ANSWER else None
            if head.id in self._item_ids and not turn.implied:
                # Each line is a distinct item, so the provider has reused the id.
                self._notify(methods.ITEM_STARTED, at, turnId=turn.id, item={"type": view, "id": head.id})
        if view and head.id:
            self._item_ids.add(head.id)
        # A killed server's turn has no end, and only an item's own turn id shows that it is no part of that turn.
        turn_id = turn.id if turn and not head.turn_id.startswith(methods.REPLAY_TURN_PREFIX) else OUTSIDE_ANY_TURN
        message = self._notify(methods.RAW_ITEM, at, turnId=turn_id, item=item)
        message.awaited_as = "user" if parsed.is_prompt else head.call_id if is_from_model else None
        if not at.unnumbered:
            self._lineage.latest_own().item_ordinals.append(ordinal)

    def _send_inherited(self) -> None:
        """Send the parent's items as the sub-agent's opening, as if they had been injected."""
        opening = self._lineage.opening
        for item, _, typed in self._inherited:
            self._notify(methods.RAW_ITEM, self._position(opening, typed=typed), turnId=OUTSIDE_ANY_TURN, item=item)
            opening.item_ordinals.append(0)
        self._inherited.clear()

    def _compacted(self, compacted: rollouts.Compacted) -> None:
        summary = rollouts.message_text(self._held_text) if self._held_text is not None else ""
        if summary and compacted.message.endswith(summary):
            self._release_as_summary()
        self.release()
        history = compacted.replacement_history
        if self._announced:
            turn = self._lineage.latest_own()
            self._notify(methods.COMPACTED, self._position(repeat=turn.compactions), items=history or None)
            turn.compactions += 1
        elif self._inherits and history and (items := decode(history, type=list[Raw] | None)) is not None:
            self._inherited = [(item, None, False) for item in items]

    def _release_as_summary(self) -> None:
        held, self._held = self._held or [], None
        positions = [message.position for message in held if message.position and message.method == methods.RAW_ITEM]
        for position in positions:
            position.summary = True
        view = {"type": views.COMPACTION, "id": f"compaction-{self._summaries}"}
        self._summaries += 1
        self._notify(methods.ITEM_STARTED, positions[0], turnId=positions[0].turn, item=view)
        self._ready += held
        self._notify(methods.ITEM_COMPLETED, self._position(), turnId=positions[0].turn, item=view)

    # Turns

    def _enter_review(self, turn_id: str | None) -> None:
        """Note the id that the client was given. The `task_started` that follows has the reviewer's."""
        if turn_id and not (self._turn and self._turn.id == turn_id):
            self._review_turn = turn_id

    def _start_turn(self, new: RolloutTurn) -> None:
        if self._turn and new.id == self._turn.id:
            return
        self.interrupt()
        self._overtaken.pop(new.id, None)
        self._usage.start_turn()
        after, before = self._lineage.last_turn_id(), self._lineage.latest_own()
        self._turn, self._speaker = self._lineage.start_turn(new, may_be_inherited=not self._announced), ""
        self._tiers.start_turn(is_inherited=self._turn is not new or self._lineage.predates_thread(new.id))
        if self._turn is not new:
            return
        new.model = self._model
        if self._header.is_review:
            self._reviewer_id = self._reviewer_id or new.id
        self.announce()
        self._send_inherited()
        at = self._position(after=after, after_items=len(before.item_ordinals) if before.id else None)
        self._notify(methods.TURN_STARTED, at, turn={"id": new.id, "status": "inProgress"})

    def _turn_ended(self, turn_id: str | None, status: str, error: Any = None) -> None:
        if turn := self._overtaken.pop(turn_id or "", None):
            self._send_end(turn, status, error)
        else:
            self.end_turn(status, error)

    def interrupt(self) -> None:
        """End the open turn for now. Its server may prove to be alive, and what it then writes is still that turn's."""
        if (running := self._own_turn) and not running.implied:
            self._overtaken[running.id] = running
        self.end_turn()

    def end_turn(self, status: str | None = None, error: Any = None) -> None:
        """End the open turn. With no status, the file has no end for it."""
        self.release()
        if turn := self._own_turn:
            turn.is_finished = not turn.implied
            self._send_end(turn, status or ("completed" if turn.implied else "interrupted"), error)
            self._ready[-1].is_provisional = status is None
        self._turn = None
        self._tiers.end_turn()

    def _send_end(self, turn: RolloutTurn, status: str, error: Any = None) -> None:
        if status == "completed" and (usage := self._usage.complete_turn()):
            self._send_response(turn, rollouts.UsageRecord(usage))
        at = self._position(turn, model=turn.model, service_tier=self._tiers.sent_for(turn.model))
        self._notify(
            methods.TURN_COMPLETED, at, turn={"id": turn.id, "status": status} | ({"error": error} if error else {})
        )

    def _set_model(self, model: str | None) -> None:
        if model and model != self._model and self._announced:
            self._request(methods.START_TURN, self._position(), model=model)
        self._model = model or self._model
        if turn := self._own_turn:
            turn.model = self._model

    def _roll_back(self, prompts: int) -> None:
        self.end_turn()
        turns, earliest = self._lineage.roll_back(prompts)
        if self._announced:
            at = self._position(earliest) if earliest else RolloutPosition(by="backfill")
            self._request(methods.ROLLBACK, at, numTurns=turns)
        standing = {None, "", *(turn.id for turn in self._lineage.standing)}
        self._inherited = [each for each in self._inherited if each[1] in standing]

    def _revert_to(self, end: int) -> None:
        self.end_turn()
        gone = self._lineage.take_back_while(lambda turn: turn.ordinal >= end)
        if gone and self._announced:
            self._request(methods.REVERT, self._position(gone[-1]), beforeTurnId=gone[-1].id)

    # Responses

    def _end_response(self, record: rollouts.UsageRecord) -> None:
        """Give a response to the turn that it names, or the open one, or else one that may still be running."""
        turn = self._overtaken.get(record.turn_id or "") or self._turn or next(reversed(self._overtaken.values()), None)
        turn = turn or self._lineage.latest_own()
        if turn.id and turn.thread == self.id:
            self._send_response(turn, record)
        elif not turn.id and not self._header.forked_from_id:  # A fork's file may repeat its parent's counts.
            self._send_in_own_turn(record)

    def _send_response(self, turn: RolloutTurn, record: rollouts.UsageRecord) -> None:
        usage: TokenUsage | None = None if self._lineage.predates_thread(turn.id) else record.usage
        mark = (usage.input_tokens, usage.output_tokens, usage.total_tokens) if usage else ()
        model = record.model or turn.model
        at = self._position(turn, repeat=turn.responses[mark], model=model, service_tier=self._tiers.sent_for(model))
        turn.responses[mark] += 1
        counts = usage and usage.on_the_wire()
        self._notify(methods.RAW_RESPONSE, at, turnId=turn.id, responseId=record.response_id, usage=counts)

    def _send_in_own_turn(self, record: rollouts.UsageRecord) -> None:
        """Send a response that comes before any turn. Usage belongs to a turn, so it gets one with no items."""
        opening = self._lineage.opening
        name = sha256(f"{self.id} {opening.responses.total()}".encode()).digest()[:16]
        opening.responses[()] += 1
        turn = RolloutTurn(str(UUID(bytes=name, version=5)), self.id, implied=True, model=self._model)
        self.announce()
        self._send_response(turn, record)
        self._send_end(turn, "completed")

    # Damage

    def _check_header(self, header: Header) -> None:
        """Refuse any header but an ancestor's, which the file of a fork or a sub-agent repeats."""
        opens_fork = self._header.parent and not self._announced and header.timestamp < self._header.timestamp
        if header.id not in self._ancestors and not opens_fork:
            raise JoinedRollouts(f"{self._source}:{self._line}: another rollout begins. Pass each as a file")
        self._ancestors |= {header.id, header.forked_from_id, header.spawned_by}

    def report_loss(self, text: bytes, defect: Defect | None) -> None:
        """Send an item that is cut short, with the line inside: a dead letter that marks the history as incomplete."""
        self.announce()
        start = encode({"method": methods.RAW_ITEM, "params": {"threadId": self.id}}).removesuffix(b"}}")
        message = self._send(start + b',"rolloutLine":' + text, None)
        message.defect, message.loses_item = defect, True

    def _unreadable(self, text: bytes, defect: Defect | None) -> None:
        kind = found[1] if (found := _LINE_TYPE.match(text)) else None
        is_too_large = defect is not None and defect.reason == "too_large"
        if kind in (None, b"response_item") or (not defect and (self._line == 1 or _ITEM_LINE.search(text))):
            self.report_loss(text, defect)
            if is_too_large and kind:
                self._lineage.latest_own().item_ordinals.append(0)  # Another reader may have room for it.
        elif not is_too_large:
            self._send(text, None).defect = defect
        if kind == b"compacted":
            # It repeats the history, images and all, after the one field that shows which item was its summary.
            summary = _SUMMARY.match(text) if defect else None
            self._compacted(decode(summary[1] + b"}", type=rollouts.Compacted) if summary else rollouts.Compacted())
