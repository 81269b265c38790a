"""Translating one thread's rollout lines into the messages that a live server would have sent."""

import re
from typing import Any

from msgspec import Raw, Struct, ValidationError
from msgspec.json import decode, encode

from itemfold.capture.lines import display_name
from itemfold.capture.rollouts.files import Rollout
from itemfold.capture.rollouts.lineage import Lineage
from itemfold.capture.rollouts.messages import Outbox, RolloutMessage
from itemfold.capture.rollouts.opening import OUTSIDE_ANY_TURN, ThreadOpening
from itemfold.capture.rollouts.parser import ParsedLine
from itemfold.capture.rollouts.turns import Turns
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods, rollouts, script_views, views
from itemfold.wire.codex.rollouts import TURN_ENDS, TURN_STARTS, UNREADABLE, Header, ItemHead
from itemfold.wire.records import Defect

_LINE_TYPE = re.compile(rb'\{[^{]{0,200}?"type":\s*"(\w+)"')
_ITEM_LINE = re.compile(rb'"type":\s*"(?:response_item|inter_agent_communication)"')
_SUMMARY = re.compile(rb'[^{]*\{[^{]*(\{\s*"message":\s*"(?:[^"\\]++|\\.)*+")')


class JoinedRollouts(ItemfoldError):
    """Several rollouts were joined into one file."""


class _Calls(Struct):
    """The ids of the calls and views that a turn has had."""

    turn: str | None = None
    ids: set[str] = set()
    has_script: bool = False


class Translator:
    """Sends one thread's items and compactions to `out`, and passes the lines about its turns to `turns`."""

    def __init__(self, header: Header, parent: "Translator | None", item_ids: set[str] | None) -> None:
        """`item_ids` has those that its session has seen. With None, the items are left out."""
        self._header, self._item_ids, self._summaries = header, item_ids, 0
        self._calls = _Calls()
        self._ancestors = {header.id, header.forked_from_id, header.spawned_by}
        self._lineage: Lineage = Lineage(header, parent._lineage if parent else None)
        self.out = Outbox(header.id, header.timestamp)
        self.opening = ThreadOpening(header, self._lineage, self.out)
        self.turns = Turns(header, self._lineage, self.opening, self.out)

    def begin_file(self, rollout: Rollout) -> None:
        header, self.turns.tiers.home = rollout.header, rollout.home
        self.out.source, self.out.line, self.out.time = display_name(rollout.path), 1, header.timestamp
        if header is not self._header:
            self.turns.revert_to(header.history_end)
        elif header.history_base and not self._lineage.parent:
            self.report_loss(b"", Defect("wrong_shape", "this rollout goes on from one that is not among the inputs"))

    def translate(self, parsed: ParsedLine) -> None:
        self.out.line = parsed.number
        try:
            if parsed.line:
                self.out.time = parsed.line.timestamp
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
                    self.turns.start(parsed.implied_turn, ordinal, implied=True, alias=parsed.alias)
                self._item(payload, parsed, ordinal)
            case "token_count":
                count = decode(payload, type=rollouts.TokenCount)
                self._lineage.latest_own().is_abridged |= count.itemfold_abridged
                self.turns.note_count(count.info)
            case "token_usage_record":
                self.turns.note_record(decode(payload, type=rollouts.UsageRecord))
            case "item_completed" if b"EnteredReviewMode" in parsed.text:
                if decode(payload, type=rollouts.CompletedView).item.type == "EnteredReviewMode":
                    self.turns.note_review(parsed.turn_id)
            case kind if kind in script_views.EVENTS and self._calls.has_script:
                self._show_script_step(payload)
            case "entered_review_mode":
                self.turns.note_review(parsed.turn_id)
            case "inter_agent_communication":
                self._item(Raw(encode(decode(payload, type=rollouts.BetweenAgents).as_item())), parsed, ordinal)
            case kind if kind in TURN_STARTS:
                self.turns.note_start(decode(payload, type=rollouts.TurnEvent).turn_id, ordinal)
            case kind if kind in TURN_ENDS:
                event = decode(payload, type=rollouts.TurnEvent)
                error = event.error_on_the_wire() if event.error else None
                self.turns.note_end(parsed.turn_id, "failed" if error else "completed", error)
            case "turn_aborted":
                self.turns.note_end(parsed.turn_id, "interrupted")
            case "turn_context":
                self.turns.set_model(decode(payload, type=rollouts.TurnContext).model)
            case "thread_settings_applied" if b'"thread_settings"' in parsed.text:
                self.turns.tiers.note_setting(decode(payload, type=rollouts.SettingsApplied))
            case "compacted":
                self._compacted(decode(payload, type=rollouts.Compacted))
            case "thread_rolled_back":
                self.turns.roll_back(decode(payload, type=rollouts.RolledBack).num_turns)
            case "session_meta":
                self._check_header(decode(payload, type=Header))

    # Items

    def _item(self, item: Raw, parsed: ParsedLine, ordinal: int) -> None:
        head = parsed.item or decode(item, type=ItemHead)
        is_copy = self._lineage.note_item(item, self.turns.open, is_prompt=parsed.is_prompt)
        if (is_from_model := head.is_from_model) or parsed.is_prompt or head.type == "agent_message":
            self.turns.tiers.note_request()
        if is_copy and not self.opening.is_announced:
            if self.opening.inherits:
                self.opening.inherited.append((item, self._lineage.last_turn_id(), parsed.typed))
            return
        self.opening.announce()
        if self._header.forked_from_id and self.out.time < self._header.timestamp:
            self._lineage.lacks_parent = True  # A restored fork lies beside an older copy of its parent.
        if is_from_model:
            self.turns.note_model_item(head.turn_id)
        if self._item_ids is not None:
            message = self._send_item(item, head, self._item_ids, typed=parsed.typed)
            message.awaited_as = "user" if parsed.is_prompt else head.call_id if is_from_model else None
        if head.type != rollouts.REMOVED_BY_MIGRATION:
            self._lineage.latest_own().item_ordinals.append(ordinal)

    def _send_item(self, item: Raw, head: ItemHead, known_ids: set[str], *, typed: bool) -> RolloutMessage:
        if head.role != "developer":  # A sub-agent's own instructions are context only while they open it.
            self.opening.send_inherited()
        if not (view := head.view) or self.out.held_text is not None:
            self.out.release()
        turn, at = (
            self.turns.own,
            self._lineage.position(typed=typed, unnumbered=head.type == rollouts.REMOVED_BY_MIGRATION),
        )
        if view and turn:
            self.out.held, self.out.held_text = self.out.held or [], item if view == views.ANSWER else None
            if head.id in known_ids and not turn.implied:
                # Each line is a distinct item, so the provider has reused the id.
                self.out.notify(methods.ITEM_STARTED, at, turnId=turn.id, item={"type": view, "id": head.id})
        if type(head.call_id) is str and turn:
            if self._calls.turn != turn.id:
                self._calls = _Calls(turn.id)
            self._calls.ids.add(head.call_id)
            self._calls.has_script |= head.type == "custom_tool_call" and head.name == "exec"
        if view and head.id:
            known_ids.add(head.id)
        # A killed server's turn has no end, and only an item's own turn id shows that it is no part of that turn.
        turn_id = turn.id if turn and not head.turn_id.startswith(methods.REPLAY_TURN_PREFIX) else OUTSIDE_ANY_TURN
        return self.out.notify(methods.RAW_ITEM, at, turnId=turn_id, item=item)

    def _show_script_step(self, event: Raw) -> None:
        """Send the view of what a script ran, for which the history has no call."""
        if turn := self.turns.own:
            view = script_views.script_view(decode(event, type=dict[str, Any]))
            if view and view["id"] not in self._calls.ids:
                self._calls.ids.add(view["id"])
                self.out.notify(methods.ITEM_COMPLETED, self._lineage.position(), turnId=turn.id, item=view)

    def _compacted(self, compacted: rollouts.Compacted) -> None:
        summary = rollouts.message_text(self.out.held_text) if self.out.held_text is not None else ""
        if summary and compacted.message.endswith(summary):
            self._release_as_summary()
        self.out.release()
        history = compacted.replacement_history
        if self.opening.is_announced:
            turn = self._lineage.latest_own()
            self.out.notify(methods.COMPACTED, self._lineage.position(repeat=turn.compactions), items=history or None)
            turn.compactions += 1
        elif self.opening.inherits and history and (items := decode(history, type=list[Raw] | None)) is not None:
            self.opening.inherited = [(item, None, False) for item in items]

    def _release_as_summary(self) -> None:
        held, self.out.held = self.out.held or [], None
        positions = [message.position for message in held if message.position and message.method == methods.RAW_ITEM]
        for position in positions:
            position.summary = True
        view = {"type": views.COMPACTION, "id": f"compaction-{self._summaries}"}
        self._summaries += 1
        self.out.notify(methods.ITEM_STARTED, positions[0], turnId=positions[0].turn, item=view)
        self.out.ready += held
        self.out.notify(methods.ITEM_COMPLETED, self._lineage.position(), turnId=positions[0].turn, item=view)

    # Damage

    def _check_header(self, header: Header) -> None:
        """Refuse any header but an ancestor's, which the file of a fork or a sub-agent repeats."""
        opens_fork = self._header.parent and not self.opening.is_announced and header.timestamp < self._header.timestamp
        if header.id not in self._ancestors and not opens_fork:
            raise JoinedRollouts(f"{self.out.source}:{self.out.line}: another rollout begins. Pass each as a file")
        self._ancestors |= {header.id, header.forked_from_id, header.spawned_by}

    def report_loss(self, text: bytes, defect: Defect | None) -> None:
        """Send an item that is cut short, with the line inside: a dead letter that marks the history as incomplete."""
        self.opening.announce()
        start = encode({"method": methods.RAW_ITEM, "params": {"threadId": self._header.id}}).removesuffix(b"}}")
        message = self.out.send(start + b',"rolloutLine":' + text, None)
        message.defect, message.loses_item = defect, True

    def _unreadable(self, text: bytes, defect: Defect | None) -> None:
        kind = found[1] if (found := _LINE_TYPE.match(text)) else None
        is_too_large = defect is not None and defect.reason == "too_large"
        if kind in (None, b"response_item") or (not defect and (self.out.line == 1 or _ITEM_LINE.search(text))):
            self.report_loss(text, defect)
            if is_too_large and kind:
                self._lineage.latest_own().item_ordinals.append(0)  # Another reader may have room for it.
        elif not is_too_large:
            self.out.send(text, None).defect = defect
        if kind == b"compacted":
            # It repeats the history, images and all, after the one field that shows which item was its summary.
            summary = _SUMMARY.match(text) if defect else None
            self._compacted(decode(summary[1] + b"}", type=rollouts.Compacted) if summary else rollouts.Compacted())
