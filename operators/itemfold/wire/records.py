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
    """One JSON-RPC message as it was on the wire, and where it came from.

    Give every record its own `offset` or `timestamp_ms`. Public ids derive from a session's first record and its place,
    so a session that comes back after a close with the same bytes in the same place gets the same epoch.

    - `session`: The session's id. Without one, the record belongs to a session named after its thread.
    - `value`: The message, as UTF-8 JSON.
    - `offset`: The Kafka offset, or how many records of the input came before this one.
    - `timestamp_ms`: When the message was captured.
    - `source`, `partition`, `line`: The topic or file, and the place in it. Dead letters show these.
    - `direction`, `connection`, `sequence`, `previous`, `labels`: The headers of the raw topic.
    - `defect`: Set by a reader that could not make a whole record. The record then becomes a dead letter.
    """

    session: str | None
    value: bytes | None
    offset: int = 0
    timestamp_ms: int | None = None
    source: str = ""
    partition: int | None = None
    line: int | None = None
    direction: str | None = None
    connection: str | None = None
    sequence: int | None = None
    defect: "Defect | None" = None
    previous: str | None = None
    labels: dict[str, str] | None = None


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
"""Why a record is rejected.

- `invalid_json`: The value is not JSON.
- `invalid_utf8`: The value, the key or a header is not UTF-8.
- `lone_surrogate`: A string has half of a surrogate pair.
- `wrong_shape`: A field that itemfold reads is missing or has the wrong type, or an id, session or connection is longer
  than 1,024 characters.
- `null_value`: The record has no value, or the value is `null`.
- `no_session`: The record has no key, and names no thread.
- `too_large`: The record is larger than `--max-record-bytes`.
- `too_deep`: The JSON is nested more than 200 levels deep.
- `output_too_large`: An event made from the record would not fit the output topics.
- `too_many_items`: The record has more than 100,000 items, 1,200,000 objects and lists, or 4,000,000 values.
- `rule_failed`: The record made itemfold raise an exception, which `detail` names. The session stays as it was, and is
  marked incomplete.
- `label_conflict`: The record gives a label another value, or has a turn of another owner. One such dead letter also
  reports each session that is kept apart because another owner has its id. That session loses no record.
"""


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
