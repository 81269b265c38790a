"""Parsing a rollout's lines into today's layout, with the turns that an old file only implies.

Before February 2026 there were no turn events, and in mid-2025 no wrapper around an item either. The turn events that
`codex migrate-rollouts` adds to such a file are left out, so that its turns keep their ids.
"""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from uuid import UUID

from msgspec import Raw, Struct
from msgspec.json import Decoder, decode

from itemfold.capture.lines import NumberedLine
from itemfold.capture.rollouts.files import Rollout
from itemfold.wire.codex import context, rollouts
from itemfold.wire.codex.rollouts import TURN_ENDS, TURN_STARTS, UNREADABLE, Header, ItemHead, RolloutLine
from itemfold.wire.jsontext import decode_object
from itemfold.wire.records import Defect

_MOST_LINES_AHEAD = 64
_decode_line = Decoder(RolloutLine).decode
_decode_event = Decoder(rollouts.Event).decode
_decode_head = Decoder(ItemHead).decode


class ParsedLine(Struct, gc=False):
    number: int
    text: bytes
    defect: Defect | None
    line: RolloutLine | None = None
    """None if it cannot be read."""
    kind: str | None = None
    """Its type or, for an event, that of the event."""
    turn_id: str | None = None
    item: ItemHead | None = None
    is_prompt: bool = False
    may_be_typed: bool = False
    """It is a user message that reads like context."""
    typed: bool = False
    """The next line says that a person typed it all the same."""
    implied_turn: str | None = None
    """The id of the turn that begins with it."""
    alias: str | None = None
    """What a migration has named that turn."""

    @property
    def payload(self) -> Raw:
        assert self.line is not None
        return self.line.payload


class LineParser:
    """Parses one file. It holds a user message back until the lines after it have shown what it is."""

    def __init__(self, rollout: Rollout, root: str) -> None:
        """Prepare to parse a file. `root` is the earliest ancestor whose lines the file may repeat."""
        self._bare_time = rollout.header.timestamp if rollout.is_bare else None
        self._thread, self.root = rollout.header.id, root
        self._latest_implied: str | None = None
        self._alias: str | None = None
        self._in_real_turn = self._was_announced = False
        self.held: list[ParsedLine] = []
        self.review: list[ParsedLine] = []
        """The lines of an inline review whose turn id is still to come."""

    def parse(self, numbered: NumberedLine) -> Iterator[ParsedLine]:
        """Yield the lines that this one lets go, in order."""
        line = self._decode(*numbered)
        if self.review or (line.kind == "entered_review_mode" and line.turn_id is None):
            return self._hold_review(line)
        return self._take(line)

    def _hold_review(self, line: ParsedLine) -> Iterator[ParsedLine]:
        """Hold a review back until its end. On Codex 0.133, only that has the turn id that the client was given."""
        has_started = any(each.kind in TURN_STARTS for each in self.review)
        self.review.append(line)
        is_end = line.kind in (*TURN_ENDS, "turn_aborted")
        if is_end and has_started:
            self.review[0].turn_id = line.turn_id
        # An older file has no turn events, and a review that was cut off has no end.
        if is_end or line.kind in (TURN_STARTS if has_started else ("user_message", "response_item")):
            yield from self._release_review()

    def _release_review(self) -> list[ParsedLine]:
        review, self.review = self.review, []
        return [each for line in review for each in self._take(line)]

    def _take(self, line: ParsedLine) -> Iterator[ParsedLine]:
        if line.turn_id and rollouts.MIGRATED_TURN.fullmatch(line.turn_id) and not self._undo_migration(line):
            return
        if self.held and (line.is_prompt or line.kind in TURN_STARTS or len(self.held) > _MOST_LINES_AHEAD):
            yield from self._release_prompt()
        if self.held and not (first := self.held[0]).is_prompt:
            first.typed = first.is_prompt = line.kind == "user_message" and _is_text_of(first, line)
            if self._in_real_turn or not first.is_prompt:
                yield from self._release_prompt()
        self._note_turn_or_header(line)
        if self.held or line.may_be_typed or (line.is_prompt and not self._in_real_turn):
            self.held.append(line)
            if line.kind == "token_count" and self._first_answer():
                yield from self._release_prompt()
        else:
            self._was_announced = line.kind == "user_message"
            yield line

    def flush(self) -> list[ParsedLine]:
        """Let go of all that is held."""
        return self._release_review() + self._release_prompt()

    def _release_prompt(self) -> list[ParsedLine]:
        """Let go of a user message and the lines after it, and decide whether a turn begins with it."""
        held = self.held
        if held and held[0].is_prompt and not self._in_real_turn and self._begins_turn():
            # From all that has led up to it, so that a fork's copy of a turn has the id of the original.
            chain = (self._latest_implied or self.root).encode() + bytes(held[0].payload) + self._first_answer()
            held[0].implied_turn = self._latest_implied = str(UUID(bytes=sha256(chain).digest()[:16], version=5))
            held[0].alias, self._alias = self._alias, None
        self.held, self._was_announced = [], False
        return held

    def _begins_turn(self) -> bool:
        kinds = [line.kind for line in self.held]
        # An injected prompt and its answer have no `turn_context` between them.
        was_answered = kinds[-1] == "token_count" and "turn_context" in kinds and self._first_answer()
        return bool(self._bare_time or self._was_announced or "user_message" in kinds or was_answered)

    def _first_answer(self) -> bytes:
        return next((bytes(line.payload) for line in self.held[1:] if line.item and line.item.is_from_model), b"")

    def _undo_migration(self, line: ParsedLine) -> bool:
        """Make an event of a migrated turn what it was before. Return False if the migration added it."""
        if line.kind in TURN_STARTS:
            self._alias = line.turn_id
        elif line.kind == "item_completed":
            with suppress(*UNREADABLE):
                if decode(line.payload, type=rollouts.CompletedView).item.type == "UserMessage":
                    line.kind = "user_message"
        return line.kind not in (*TURN_STARTS, *TURN_ENDS, "item_completed")

    def _note_turn_or_header(self, line: ParsedLine) -> None:
        if line.kind in TURN_STARTS:
            self._in_real_turn |= line.turn_id is not None
        elif line.kind in TURN_ENDS or line.kind == "turn_aborted":
            self._in_real_turn = False
        elif line.kind == "session_meta":
            with suppress(*UNREADABLE):
                header = decode(line.payload, type=Header)
                if header.id != self._thread:
                    self.root = header.forked_from_id or header.id

    def _decode(self, number: int, text: bytes, defect: Defect | None) -> ParsedLine:
        parsed = ParsedLine(number, text, defect)
        if defect:
            return parsed
        try:
            parsed.line = line = self._decode_bare(text) if self._bare_time else _decode_line(text)
            if line.type == "event_msg":
                event = _decode_event(line.payload)
                parsed.kind, parsed.turn_id = event.type, event.turn_id if type(event.turn_id) is str else None
                return parsed
            parsed.kind = line.type
            if line.type == "response_item":
                parsed.item = _decode_head(line.payload)
            if parsed.item and parsed.item.role == "user":
                item = decode_object(bytes(line.payload))
                parsed.is_prompt = context.is_prompt(item)
                parsed.may_be_typed = not (parsed.is_prompt or context.kinds_of(item)) and context.reads_like_context(
                    item
                )
        except UNREADABLE:
            pass  # The translator meets the same fault, and reports it.
        return parsed

    def _decode_bare(self, text: bytes) -> RolloutLine:
        with suppress(*UNREADABLE):  # A later Codex that resumes a bare file goes on in its own layout.
            return _decode_line(text)
        assert self._bare_time is not None
        is_item = decode(text, type=rollouts.BareLine).type is not None
        return RolloutLine(self._bare_time, "response_item" if is_item else "world_state", Raw(text))


def _is_text_of(message: ParsedLine, event: ParsedLine) -> bool:
    said = decode_object(bytes(event.payload)).get("message") or rollouts.message_text(event.payload)
    return bool(said) and said == rollouts.message_text(message.payload)
