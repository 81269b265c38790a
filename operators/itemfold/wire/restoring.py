"""What a cache answers when it is asked for a thread's rollouts."""

from msgspec import Struct


class ThreadLog(Struct):
    """One thread, as it is to be written into a Codex home.

    - `thread_id`: Codex's id of the thread.
    - `lines`: The thread's rollout, beginning with its header. It is null if `have` showed that the caller has it.
    - `digest`: The digest of the lines that were recorded. Any lines after those were made from the history.
    - `unrecorded_turn_id`: The last turn that only those later lines have.
    - `folded_turn_id`: The last turn that the session has whole, if it is open. A tap sends only what follows it.
    """

    thread_id: str
    lines: list[str] | None
    digest: str
    unrecorded_turn_id: str | None
    folded_turn_id: str | None


class ThreadOwner(Struct):
    """Whose a thread is.

    - `session`: The session's id, as publishers give it.
    - `labels`: The session's labels.
    """

    session: str
    labels: dict[str, str]


class ThreadRollouts(Struct):
    """All that is needed to restore a thread.

    - `owner`: Whose the thread is.
    - `threads`: The thread, and then its sub-agents. After those, a fork whose session has been closed has the threads
      that it came from.
    - `reasons`: Why items may be missing. It is empty if nothing is known to be missing.
    - `not_restored`: Sentences about what was never recorded, or cannot be read.
    """

    owner: ThreadOwner
    threads: list[ThreadLog]
    reasons: list[str]
    not_restored: list[str]
