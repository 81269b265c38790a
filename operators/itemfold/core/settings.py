"""What can be chosen about folding."""

from dataclasses import dataclass

from itemfold.wire.records import MAX_RECORD_BYTES


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """The choices that decide how records are folded.

    - `namespace`: Public ids derive from it. Two namespaces never share an id, so give unrelated inputs their own.
    - `deltas`: Whether `activity` includes streamed fragments.
    - `erase_with_last_thread`: Whether a session is erased once Codex has deleted all of its threads.
    - `max_record_bytes`: A larger record becomes a dead letter.
    - `max_event_bytes`: A record whose event might be larger becomes a dead letter.
    """

    namespace: str = "default"
    deltas: bool = True
    erase_with_last_thread: bool = False
    max_record_bytes: int = MAX_RECORD_BYTES
    max_event_bytes: int | None = None
