"""A thread's log: the lines of its rollouts that Codex loads, each with the digest of all up to there."""

from contextlib import suppress

from msgspec import Struct
from msgspec.json import Decoder

from itemfold.wire.chunks import START, digest_after
from itemfold.wire.codex.headers import without_credentials
from itemfold.wire.codex.rollouts import TURN_ENDS, TURN_STARTS, UNREADABLE, Event, RolloutLine
from itemfold.wire.jsontext import BadRecord
from itemfold.wire.shapes import MAX_ID_LENGTH

_decode_line = Decoder(RolloutLine).decode
_decode_event = Decoder(Event).decode


class LogLine(Struct, gc=False):
    text: bytes
    line: RolloutLine
    digest: str
    turn: str | None
    """The last turn that has begun."""
    ends_turn: bool


class Log:
    """Reads a log from its first line on."""

    def __init__(self) -> None:
        self.digest = START
        self._turn: str | None = None

    def add(self, text: bytes, before: int | None = None) -> LogLine | None:
        """Return the next line, unless Codex could not read it either, or its ordinal is not `before` that one."""
        with suppress(*UNREADABLE, BadRecord):
            text.decode()
            line, ends_turn = _decode_line(text), False
            if before is not None and line.ordinal >= before:
                return None
            if line.type == "session_meta":
                text = without_credentials(text)
            elif line.type == "event_msg":
                event = _decode_event(line.payload)
                ends_turn = event.type in (*TURN_ENDS, "turn_aborted")
                if event.type in TURN_STARTS and type(event.turn_id) is str and 0 < len(event.turn_id) <= MAX_ID_LENGTH:
                    self._turn = event.turn_id
            self.digest = digest_after(self.digest, text)
            return LogLine(text, line, self.digest, self._turn, ends_turn)
        return None
