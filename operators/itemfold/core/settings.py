"""What can be chosen about folding."""

from dataclasses import dataclass

from itemfold.wire.records import MAX_RECORD_BYTES


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    namespace: str = "default"
    """Deployments with different namespaces never share a public id."""
    deltas: bool = True
    """Whether `activity` includes fragments."""
    erase_with_last_thread: bool = False
    """Whether a session is erased once Codex has deleted all of its threads."""
    max_record_bytes: int = MAX_RECORD_BYTES
    max_event_bytes: int | None = None
    """What the outputs can carry. A record that would need more becomes a dead letter."""
