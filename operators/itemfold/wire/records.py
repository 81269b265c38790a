"""One input record, whether it came from a topic or from a file."""

from enum import Enum, auto
from typing import Literal

from msgspec import Raw, Struct

from itemfold.wire.labels import LabelValue

MAX_RECORD_BYTES = 32 * 1024 * 1024

RESERVED_SESSIONS = "\0itemfold "
"""How the ids of the operator's own sessions begin. No record may have one."""
NO_PREVIOUS = "none"
LOST_BY_PUBLISHER = "lostByPublisher"
LOST_AS_TOO_LARGE = "too large"

Direction = Literal["client", "server"]


class Record(Struct, gc=False):
    """A JSON-RPC message as it was on the wire, and where it came from."""

    session: str | None
    value: bytes | None
    offset: int = 0
    """The Kafka offset, or how many records of the input came before this one."""
    timestamp_ms: int | None = None
    source: str = ""
    """The topic, or the file's name."""
    partition: int | None = None
    line: int | None = None
    direction: str | None = None
    connection: str | None = None
    sequence: int | None = None
    defect: "Defect | None" = None
    """Set by a reader that could not make a whole record. The record becomes a dead letter."""
    previous: str | None = None
    """The session's record before this one: `SEQUENCE`, `SEQUENCE@CONNECTION` or `none`. Only a tap knows."""
    labels: dict[str, str] | None = None
    """Whose the record is. Records with conflicting labels never share a session."""


DeadLetterReason = Literal[
    "invalid_json",
    "invalid_utf8",
    "lone_surrogate",
    "wrong_shape",
    "null_value",
    "no_session",
    "too_large",
    "too_deep",
    "output_too_large",
    "too_many_items",
    "rule_failed",
    "label_conflict",
]


class Defect(Struct, frozen=True, gc=False):
    """Why a record cannot be used. `detail` never quotes the record."""

    reason: DeadLetterReason
    detail: str
    size: int | None = None
    """The record's whole size, where the reader kept only its start."""

    @classmethod
    def of_failure(cls, error: Exception) -> "Defect":
        """Name an exception by its type and place. Its message may quote the record."""
        trace = error.__traceback__
        while trace and trace.tb_next:
            trace = trace.tb_next
        place = f" in {trace.tb_frame.f_code.co_qualname}" if trace else ""
        return cls("rule_failed", f"{type(error).__name__}{place}")


class Line(Struct, omit_defaults=True, gc=False):
    """A line of an input file that names its session. The other kind of line is a bare message."""

    session: str | None = None
    message: Raw = Raw()
    direction: Direction | None = None
    connection: str | None = None
    sequence: int | None = None
    previous: str | None = None
    labels: dict[str, LabelValue] | None = None


class OrderSensitivity(Enum):
    """How much a record's place among the others matters to the history."""

    NO_LINK = auto()
    """No record names it."""
    ANYWHERE = auto()
    IN_ORDER = auto()
    """It is right if it comes before the next record that changes the history."""
    AT_ONCE = auto()
    """Any record that overtakes it may be misread."""
