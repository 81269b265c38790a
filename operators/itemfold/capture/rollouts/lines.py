"""A rollout's lines in today's shape: parsed, with the turns that an old file only implies.

Before February 2026 there were no turn events, and in mid-2025 no wrapper around an item either.
"""

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from hashlib import sha256
from uuid import UUID

from msgspec import Raw, Struct
from msgspec.json import decode

from itemfold.capture.rollouts import entries
from itemfold.capture.rollouts.entries import Entry, Header, ItemHead, NumberedLine
from itemfold.capture.traffic import UNREADABLE
from itemfold.wire.codex import context
from itemfold.wire.jsontext import decode_object
from itemfold.wire.records import Defect

TURN_STARTS = ("task_started", "turn_started")
TURN_ENDS = ("task_complete", "turn_complete")
_MOST_LINES_AHEAD = 64


class Line(Struct):
    number: int
    text: bytes
    defect: Defect | None
    entry: Entry | None = None
    kind: str | None = None
    """Its type or, for an event, that of the event."""
    is_prompt: bool = False
    typed: bool = False
    """It reads like context, but the next line says that a person typed it."""
    implied_turn: str | None = None
    """The id of the turn that begins with it."""


class _Bare(Struct):
    type: str | None = None


class Lines:
    """Keeps a user message back until the lines after it have shown what it is."""

    def __init__(self, header: Header, *, is_bare: bool = False) -> None:
        self._bare_time = header.timestamp if is_bare else None
        self._root = header.forked_from_id or header.id
        self._latest_implied: str | None = None
        self._in_real_turn = False
        self._held: list[Line] = []
        self._was_announced = False

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def take(self, numbered: NumberedLine) -> Iterator[Line]:
        line = self._parse(*numbered)
        is_user = line.kind == "response_item" and self._classify(line)
        if self._held and (line.is_prompt or line.kind in TURN_STARTS or len(self._held) > _MOST_LINES_AHEAD):
            yield from self.flush()
        if self._held and not self._held[0].is_prompt:
            first = self._held[0]
            first.typed = first.is_prompt = line.kind == "user_message" and _is_text_of(first, line)
            if self._in_real_turn or not first.is_prompt:
                yield from self.flush()
        self._note(line)
        if self._held or (is_user and not (line.is_prompt and self._in_real_turn)):
            self._held.append(line)
            if line.kind == "token_count" and self._first_answer():
                yield from self.flush()
        else:
            self._was_announced = line.kind == "user_message"
            yield line

    def flush(self) -> Iterator[Line]:
        held, has_begun = self._held, self._bare_time or self._was_announced
        if held and held[0].is_prompt and not self._in_real_turn:
            has_begun = has_begun or any(line.kind == "user_message" for line in held)
            if has_begun or (held[-1].kind == "token_count" and self._first_answer() and self._has_context(held)):
                held[0].implied_turn = self._latest_implied = self._next_id(held[0], self._first_answer())
        self._held, self._was_announced = [], False
        yield from held

    @staticmethod
    def _has_context(held: list[Line]) -> bool:
        """An injected prompt and its answer have no `turn_context` between them."""
        return any(line.kind == "turn_context" for line in held)

    def _next_id(self, prompt: Line, answer: bytes) -> str:
        """From all that has led up to it, so that a fork's copy of a turn has the id of the original."""
        assert prompt.entry is not None
        chain = (self._latest_implied or self._root).encode() + bytes(prompt.entry.payload) + answer
        return str(UUID(bytes=sha256(chain).digest()[:16], version=5))

    def _first_answer(self) -> bytes:
        for line in self._held[1:]:
            with suppress(*UNREADABLE):
                if (
                    line.entry
                    and line.kind == "response_item"
                    and decode(line.entry.payload, type=ItemHead).is_from_model
                ):
                    return bytes(line.entry.payload)
        return b""

    def _note(self, line: Line) -> None:
        with suppress(*UNREADABLE):
            if line.entry and line.kind in TURN_STARTS:
                self._in_real_turn |= decode(line.entry.payload, type=entries.TurnEvent).turn_id is not None
            elif line.kind in (*TURN_ENDS, "turn_aborted"):
                self._in_real_turn = False
            elif line.entry and line.kind == "session_meta":
                header = decode(line.entry.payload, type=Header)
                self._root = header.forked_from_id or header.id

    @staticmethod
    def _classify(line: Line) -> bool:
        """Whether it is a prompt, or a user message that only the next line can show to be one."""
        assert line.entry is not None
        with suppress(*UNREADABLE):
            if decode(line.entry.payload, type=ItemHead).role == "user":
                item = decode_object(bytes(line.entry.payload))
                line.is_prompt = context.is_prompt(item)
                return line.is_prompt or (context.reads_like_context(item) and not context.kinds_of(item))
        return False

    def _parse(self, number: int, text: bytes, defect: Defect | None) -> Line:
        line = Line(number, text, defect)
        if defect is None:
            with suppress(*UNREADABLE):
                line.entry = entry = self._entry(text, self._bare_time)
                line.kind = decode(entry.payload, type=entries.Kind).type if entry.type == "event_msg" else entry.type
        return line

    @staticmethod
    def _entry(text: bytes, bare_time: datetime | None) -> Entry:
        # A later Codex that resumes a bare file goes on in its own layout.
        with suppress(*UNREADABLE if bare_time else ()):
            return decode(text, type=Entry)
        assert bare_time is not None
        is_item = decode(text, type=_Bare).type is not None
        return Entry(bare_time, "response_item" if is_item else "world_state", Raw(text))


def _is_text_of(message: Line, event: Line) -> bool:
    assert message.entry and event.entry
    said = decode_object(bytes(event.entry.payload)).get("message")
    return bool(said) and said == entries.message_text(message.entry.payload)
