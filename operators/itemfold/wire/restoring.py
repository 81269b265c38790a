"""What a cache answers when it is asked for a thread's rollouts."""

from msgspec import Struct


class ThreadLog(Struct):
    """One thread, as it is to be written."""

    thread_id: str
    lines: list[str] | None
    """Its log, beginning with a header. Null if the caller said that it has this."""
    digest: str
    """The digest of the part that was recorded as lines. Any lines after that part were made from the history."""
    unrecorded_turn_id: str | None
    """The last turn that only those later lines have."""
    folded_turn_id: str | None
    """The last turn that the session has whole, if the session is open. A tap sends only what follows it."""


class ThreadOwner(Struct):
    """Whose a thread is. The session has the id that publishers use."""

    session: str
    labels: dict[str, str]


class ThreadRollouts(Struct):
    """A thread and then its sub-agents, and whether they can be relied on."""

    owner: ThreadOwner
    threads: list[ThreadLog]
    reasons: list[str]
    """Why items may be missing. It is empty if nothing is known to be."""
    not_restored: list[str]
    """Sentences about what was never recorded, or cannot be read."""
