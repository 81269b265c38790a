"""A rollout's turns: their starts and ends, their responses, and the cuts that take them back."""

from hashlib import sha256
from typing import Any
from uuid import UUID

from msgspec.structs import asdict

from itemfold.capture.rollouts.lineage import Lineage, RolloutTurn
from itemfold.capture.rollouts.messages import Outbox
from itemfold.capture.rollouts.opening import ThreadOpening
from itemfold.capture.rollouts.usage import TierTracker, UsageCounter
from itemfold.wire.codex import methods
from itemfold.wire.codex.messages import TokenCounts
from itemfold.wire.codex.rollouts import Header, TokenInfo, UsageRecord
from itemfold.wire.positions import RolloutPosition


class Turns:
    """Follows one thread's turns. Those that its file only repeats of its parent's send nothing."""

    def __init__(self, header: Header, lineage: Lineage, opening: ThreadOpening, out: Outbox) -> None:
        self._id, self._header, self._lineage, self._opening, self._out = header.id, header, lineage, opening, out
        self._usage = UsageCounter(has_earlier_total=bool(header.history_base or header.forked_from_id))
        self.tiers = TierTracker(header)
        self.open: RolloutTurn | None = None
        self._overtaken: dict[str, RolloutTurn] = {}
        """The turns that were open when another began. Their server died, or two servers write the file."""
        self._speaker = ""
        """The turn that the latest item names."""
        self._review_turn: str | None = None

    @property
    def own(self) -> RolloutTurn | None:
        """The open turn, unless that is the parent's."""
        return self.open if self.open and self.open.thread == self._id else None

    def note_review(self, turn_id: str | None) -> None:
        """Note the id that the client was given. The `task_started` that follows has the reviewer's."""
        if turn_id and not (self.open and self.open.id == turn_id):
            self._review_turn = turn_id

    def note_start(self, turn_id: str | None, ordinal: int) -> None:
        turn_id, self._review_turn = self._review_turn or turn_id, None
        if turn_id is not None:
            self.start(turn_id, ordinal)

    def start(self, turn_id: str, ordinal: int, *, implied: bool = False, alias: str | None = None) -> None:
        if self.open and turn_id == self.open.id:
            return
        new = RolloutTurn(turn_id, self._id, ordinal, implied=implied, alias=alias)
        self.interrupt()
        self._overtaken.pop(new.id, None)
        self._usage.start_turn()
        after, before = self._lineage.last_turn_id(), self._lineage.latest_own()
        self.open, self._speaker = self._lineage.start_turn(new, may_be_inherited=not self._opening.is_announced), ""
        self.tiers.start_turn(is_inherited=self.open is not new or self._lineage.predates_thread(new.id))
        if self.open is not new:
            return
        new.model = self._opening.model
        if self._header.is_review:
            self._lineage.review_id = self._lineage.review_id or new.id
        self._opening.announce()
        self._opening.send_inherited()
        items = len(before.item_ordinals) if before.id and not before.is_abridged else None
        at = self._lineage.position(after=after, after_items=items)
        self._out.notify(methods.TURN_STARTED, at, turn={"id": new.id, "status": "inProgress"})

    def note_end(self, turn_id: str | None, status: str, error: Any = None) -> None:
        if turn := self._overtaken.pop(turn_id or "", None):
            self._send_end(turn, status, error)
        else:
            self._end(status, error)

    def end_file(self) -> None:
        self._out.release()
        if self.open and self.open.implied:
            self._end()
        elif self.own:
            self._out.notify(methods.CAUGHT_UP, self._lineage.position()).is_provisional = True

    def interrupt(self) -> None:
        """End the open turn for now. Its server may prove to be alive, and what it then writes is still that turn's."""
        if (running := self.own) and not running.implied:
            self._overtaken[running.id] = running
        self._end()

    def _end(self, status: str | None = None, error: Any = None) -> None:
        """End the open turn. With no status, the file has no end for it."""
        self._out.release()
        if turn := self.own:
            turn.is_finished = status is not None and not turn.implied
            self._send_end(turn, status or ("completed" if turn.implied else "interrupted"), error)
            self._out.ready[-1].is_provisional = status is None
        self.open = None
        self.tiers.end_turn()

    def _send_end(self, turn: RolloutTurn, status: str, error: Any = None) -> None:
        if status == "completed" and (usage := self._usage.complete_turn()):
            self._send_response(turn, UsageRecord(usage))
        at = self._lineage.position(turn, model=turn.model, service_tier=self.tiers.sent_for(turn.model))
        ended = {"id": turn.id, "status": status} | ({"error": error} if error else {})
        self._out.notify(methods.TURN_COMPLETED, at, turn=ended)

    def set_model(self, model: str | None) -> None:
        if model and model != self._opening.model and self._opening.is_announced:
            self._out.request(methods.START_TURN, self._lineage.position(), model=model)
        self._opening.model = model or self._opening.model
        if turn := self.own:
            turn.model = self._opening.model

    def roll_back(self, prompts: int) -> None:
        self._end()
        turns, earliest = self._lineage.roll_back(prompts)
        if self._opening.is_announced:
            at = self._lineage.position(earliest) if earliest else RolloutPosition(by="backfill")
            self._out.request(methods.ROLLBACK, at, numTurns=turns)
        standing = {None, "", *(turn.id for turn in self._lineage.standing)}
        self._opening.inherited = [each for each in self._opening.inherited if each[1] in standing]

    def revert_to(self, end: int) -> None:
        self._end()
        self._usage.note_revert()
        gone = self._lineage.take_back_while(lambda turn: turn.ordinal >= end)
        if gone and self._opening.is_announced:
            self._out.request(methods.REVERT, self._lineage.position(gone[-1]), beforeTurnId=gone[-1].id)

    # Responses

    def note_model_item(self, turn_id: str) -> None:
        self._usage.note_model_item()
        self._speaker = turn_id

    def note_count(self, info: TokenInfo | None) -> None:
        if info and (usage := self._usage.count(info)):
            self._end_response(UsageRecord(usage, self._speaker))

    def note_record(self, record: UsageRecord) -> None:
        self._usage.note_record(record.usage)
        self._end_response(record)

    def _end_response(self, record: UsageRecord) -> None:
        """Give a response to the turn that it names, or the open one, or else one that may still be running."""
        turn = self._overtaken.get(record.turn_id or "") or self.open or next(reversed(self._overtaken.values()), None)
        turn = turn or self._lineage.latest_own()
        if turn.id and turn.thread == self._id:
            self._send_response(turn, record)
        elif not turn.id and not self._header.forked_from_id:  # A fork's file may repeat its parent's counts.
            self._send_in_own_turn(record)

    def _send_response(self, turn: RolloutTurn, record: UsageRecord) -> None:
        usage = None if self._lineage.predates_thread(turn.id) else record.usage
        mark = (usage.input_tokens, usage.output_tokens, usage.total_tokens) if usage else ()
        model = record.model or turn.model
        tier = self.tiers.sent_for(model)
        at = self._lineage.position(turn, repeat=turn.responses[mark], model=model, service_tier=tier)
        turn.responses[mark] += 1
        counts = usage and TokenCounts(**asdict(usage))
        self._out.notify(methods.RAW_RESPONSE, at, turnId=turn.id, responseId=record.response_id, usage=counts)

    def _send_in_own_turn(self, record: UsageRecord) -> None:
        """Send a response that comes before any turn. Usage belongs to a turn, so it gets one with no items."""
        opening = self._lineage.opening
        name = sha256(f"{self._id} {opening.responses.total()}".encode()).digest()[:16]
        opening.responses[()] += 1
        turn = RolloutTurn(str(UUID(bytes=name, version=5)), self._id, implied=True, model=self._opening.model)
        self._opening.announce()
        self._send_response(turn, record)
        self._send_end(turn, "completed")
