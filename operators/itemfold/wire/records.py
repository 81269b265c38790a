"""One input record, whether it came from a topic or from a file."""

from typing import Literal

from msgspec import Raw, Struct

MAX_RECORD_BYTES = 32 * 1024 * 1024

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
]


class Defect(Struct, frozen=True, gc=False):
    """Why a record cannot be used. `detail` never quotes the record."""

    reason: DeadLetterReason
    detail: str
    size: int | None = None
    """The record's whole size, where the reader kept only its start."""


class Line(Struct, omit_defaults=True, gc=False):
    """A line of an input file that names its session. The other kind of line is a bare message."""

    session: str | None = None
    message: Raw = Raw()
    direction: Direction | None = None
    connection: str | None = None
    sequence: int | None = None
