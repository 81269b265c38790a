"""What folding produces: events and a verdict for each record, and running counts."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct

from itemfold.core.model.pages import Journal
from itemfold.core.model.rows import ItemRow
from itemfold.wire.events import Event, Topic
from itemfold.wire.vocabulary import Verdict

Counts = defaultdict[tuple[Any, ...], int]
"""Keyed by a counter's name in the metric catalogue, followed by its labels."""


class Outcome(Struct, gc=False):
    """What became of one record.

    - `session`, `method`: The record's session and JSON-RPC method.
    - `verdict`: `emitted`, `echo`, `ignored` or `rejected`.
    - `rules`: The rule that decided each of the record's items, or the record as a whole.
    - `events`: Pairs of a topic and an event.
    """

    session: str | None
    method: str | None
    verdict: Verdict
    rules: list[str]
    events: list[tuple[Topic, Event]]

    @property
    def rule(self) -> str:
        """The rules, as one line for people."""
        return ", ".join(rule if n == 1 else f"{rule} ({n} items)" for rule, n in Counter(self.rules).items())


class Decision(Struct, gc=False):
    """What became of one copy of an item. `entry` is that item, where it is known."""

    is_kept: bool
    rule: str
    type: str
    provider_ids: tuple[str | None, str | None]
    entry: ItemRow | None
    turn_id: str | None


class Gauges(Struct, gc=False):
    sessions: int = 0
    open_turns: int = 0
    open_responses: int = 0
    waiting_calls: int = 0


class Output:
    """Where the rules put what they produce. One is shared by all of a folder's sessions."""

    __slots__ = (
        "audit_from",
        "branched",
        "counts",
        "decisions",
        "dropped",
        "entries",
        "events",
        "gauges",
        "journal",
        "kept",
        "mixed_sessions",
        "rules",
        "time_ms",
    )

    def __init__(self) -> None:
        self.counts: Counts = defaultdict(int)
        self.gauges = Gauges()
        self.journal: Journal = []
        self.mixed_sessions: deque[str] = deque(maxlen=10)
        self.decisions: list[Decision] | None = None
        self.begin(None)

    def begin(self, time_ms: int | None) -> None:
        self.time_ms = time_ms
        self.journal.clear()
        self.events: list[tuple[Topic, Event]] = []
        self.rules: list[str] = []
        self.entries: list[ItemRow | None] = []
        """For each history item of the record, the entry that it is or repeats, if that is known."""
        self.audit_from: int | None = None
        """Set if more than the record's own entries need an audit: all that have this row or a later one."""
        self.branched: list[tuple[str, ItemRow]] = []
        """The branches that the record has begun, each with the last item that it inherits from its parent."""
        self.kept = False
        self.dropped = False

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """Keep what the rules do meanwhile out of the metrics."""
        kept = self.counts, self.gauges, self.mixed_sessions
        self.counts, self.gauges, self.mixed_sessions = defaultdict(int), Gauges(), deque()
        try:
            yield
        finally:
            self.counts, self.gauges, self.mixed_sessions = kept

    def verdict(self) -> Verdict:
        # An echo can be the first sign of a rebuild, and so bring on events that are not about it.
        if self.dropped and not self.kept:
            return "echo"
        return "emitted" if self.events else "ignored"
