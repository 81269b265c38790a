"""One conversation's state: its index, what is under way, and the means to emit events and assign ids.

Only `head` and `tables` are stored. Everything else is derived from them, in the same way when a row is
added as when the session is loaded, so that saving and restoring changes no output. Nothing in it may refer back
to it: a cycle would outlive its place in the cache.
"""

from bisect import insort
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar, cast

from msgspec.structs import replace

from itemfold.core.model.active import ActiveThreads, Thread
from itemfold.core.model.by_turn import ByTurn
from itemfold.core.model.cursor import Cursor
from itemfold.core.model.ids import derive_id
from itemfold.core.model.open_work import ClientRequest, Expected, Head, ReplayPosition, ThreadState, Turn
from itemfold.core.model.outcome import Output
from itemfold.core.model.pages import Pages, Table
from itemfold.core.model.pending import Ask, PendingRequests, RequestKey
from itemfold.core.model.rows import ChunkRow, ConnectionRow, ItemRow, Link, Request, Row, ThreadRow, TurnRow, WriterRow
from itemfold.core.model.timeline import Timeline, by_content
from itemfold.wire.events import (
    MAIN,
    IdentityAssigned,
    IdKind,
    IncompleteReason,
    SessionEvent,
    TimelineIncomplete,
    Topic,
)
from itemfold.wire.records import RESERVED_SESSIONS

COMPACTION = "(compaction)"
"""The type of the link that stands for a compaction."""

_EXPECTED = Table.EXPECTED  # Reading a member through its enum is slow.

TableKey = tuple[Table, int]
SomeRow = TypeVar("SomeRow", bound=Row)


class Sessions(Protocol):
    """Where a folder keeps its sessions. Any session that it gets may be changed."""

    def get(self, session_id: str, /) -> "Session | None": ...
    def __setitem__(self, session_id: str, session: "Session", /) -> None: ...
    def __delitem__(self, session_id: str, /) -> None: ...


class Session:
    def __init__(self, session_id: str, head: Head, tables: dict[TableKey, Pages[Any]], output: Output) -> None:
        self.id = session_id
        self._is_reserved = session_id.startswith(RESERVED_SESSIONS)
        self.tables = tables
        self.dropped_tables: list[tuple[TableKey, int]] = []
        """Tables that went since the last save, each with how many pages of it were stored."""
        self.saved_head: bytes | None = None
        """The head as it is stored, without its counters."""
        self.output = output
        self.accepted_labels: dict[str, str] | None = None
        """The last that were found to be its owner's, to save work. They are never stored."""
        for pages in tables.values():
            pages.journal = output.journal
        self._derive_from(head)

    def _derive_from(self, head: Head) -> None:
        self.head = head
        self.pending = PendingRequests(head.requests)
        self._index: Pages[Row] = self._table(Table.INDEX, 0)
        self.rows = self._index.values
        self.set_field = self._index.set_field
        """What `change` does, for the fields that every record changes."""
        self.set_counter = self._index.set_counter
        # The same list, by what the number in hand refers to.
        self.entry_at = cast(Sequence[ItemRow], self.rows)
        self.thread_at = cast(Sequence[ThreadRow], self.rows)
        self.turn_at = cast(Sequence[TurnRow], self.rows)
        self.link_at = cast(Sequence[Link], self.rows)
        self.request_at = cast(Sequence[Request], self.rows)
        self.writer_at = cast(Sequence[WriterRow], self.rows)

        self.timelines: dict[str, Timeline] = {}
        self.unplaced: dict[bytes, ItemRow] = {}
        """Context and trajectory items, by digest."""
        self.thread_rows: dict[str, ThreadRow] = {}
        self.turn_rows: dict[tuple[int | None, str], TurnRow] = {}
        """By thread and provider id. With None for the thread, the latest of any thread."""
        self.links: dict[tuple[int, str], list[Link]] = {}
        self.requests_by_call: dict[str, list[Request]] = {}
        self.requests_by_rpc_id: dict[tuple[int, int | str], Request] = {}
        self.connections: dict[str, ConnectionRow] = {}
        self.chunks: set[bytes] = set()
        self.stand_ins: dict[str, list[ThreadRow]] = {}
        self.writers: dict[tuple[int, str | None], WriterRow] = {}
        """By thread and connection."""
        self.writers_of: dict[int | str | None, list[WriterRow]] = {}
        """By thread, and by connection, oldest first."""
        self.holders: dict[str, WriterRow] = {}
        """By timeline."""
        self.active = ActiveThreads(head.threads, self.output.journal)
        self.memo: object = None
        """What the last record left for the next, to save work. It is never stored."""
        self._by_turn: ByTurn | None = None
        for row in self.rows:
            self._derive(row)
        for timeline in self.timelines.values():
            timeline.entries.sort(key=lambda entry: entry.position or 0)
        for state in self.head.threads.values():
            self._activate(self.thread_at[state.row], state)

    @property
    def is_open(self) -> bool:
        """Whether it is a conversation that consumers have heard of: neither a stub nor a meter."""
        return self.head.epoch != "" and not self._is_reserved

    def begin_record(self) -> Head:
        """Begin a record, and return what `undo` needs besides the journal."""
        self.active.begin_record()
        before = replace(self.head)
        before.seq, before.requests = before.seq.copy(), before.requests.copy()
        return before

    def undo(self, before: Head) -> None:
        """Go back to how things were before the current record, whose rule has failed."""
        for step, *arguments in reversed(self.output.journal):
            step(*arguments)
        self._derive_from(before)

    def derive_again(self) -> None:
        """Rebuild the lookups after rows have changed timelines.

        Every Thread and Timeline got before is out of date.
        """
        self._derive_from(self.head)

    def add(self, row: SomeRow) -> SomeRow:
        """Append a row, which has `len(session.rows)` as its number, to the index."""
        self._index.append(row)
        self._derive(row)
        return row

    def change(self, row: Row, **fields: object) -> None:
        """Change a row, so that it is saved with the session's next changes. There is no other way."""
        self._index.change(row.row, fields)

    def await_reply(self, key: RequestKey, ask: Ask, thread: ThreadRow, count: int | None = None) -> ClientRequest:
        request = ClientRequest(*key, ask.value, thread.row, count)
        given_up = self.pending.add(request)
        if given_up and given_up.method in (Ask.ROLLBACK, Ask.REVERT, Ask.FORK):
            self.mark_incomplete(self.thread_at[given_up.thread].timeline or MAIN, "limit_reached")
        return request

    def _derive(self, row: Row) -> None:
        if type(row) is ItemRow:
            if row.position is not None:
                self.timeline(row.timeline).entries.append(row)
            elif row.stands_for is not None:
                self.timeline(row.timeline).summaries.setdefault(row.digest, []).append(row)
            elif row.item_class != "history":
                self.unplaced[row.digest] = row
        elif type(row) is Link:
            self.links.setdefault((row.turn, row.provider_id), []).append(row)
            if row.type == COMPACTION and (name := self.thread_at[self.turn_at[row.turn].thread].timeline):
                self.timeline(name).compactions.append(row)
        elif type(row) is TurnRow:
            self.turn_rows[row.thread, row.provider_id] = self.turn_rows[None, row.provider_id] = row
            if row.alias:
                self.turn_rows[row.thread, row.alias] = row
            if timeline := self.thread_at[row.thread].timeline:
                self.timeline(timeline).turns.append(row)
        elif type(row) is Request:
            self.requests_by_call.setdefault(row.public_call_id, []).append(row)
            self.requests_by_rpc_id[row.turn, row.rpc_id] = row
        elif type(row) is ThreadRow:
            self.thread_rows[row.name] = row
            if row.stands_in:
                self.stand_ins.setdefault(row.provider_id, []).append(row)
        elif type(row) is WriterRow:
            self.writers[row.thread, row.connection] = row
            for key in (row.thread, row.connection):
                self.writers_of.setdefault(key, []).append(row)
            if row.holds:
                self.holders[row.holds] = row
        elif type(row) is ConnectionRow:
            self.connections[row.name] = row
        elif type(row) is ChunkRow:
            self.chunks.add(row.checksum)

    def has_digest(self, call_id: str | None, digest: bytes) -> bool:
        is_unplaced = digest in self.unplaced or any(digest in each.summaries for each in self.timelines.values())
        return is_unplaced or self.first_equal(call_id, digest) is not None

    def first_equal(self, call_id: str | None, digest: bytes) -> ItemRow | None:
        """Find an entry with this content, on any timeline."""
        found = (t.entries[at] for t in self.timelines.values() for at in t.positions(by_content, (digest, call_id)))
        return next(found, None)

    def first_standing_turn(self, thread: ThreadRow) -> TurnRow | None:
        """Find the first turn of this row of a thread that has not been taken back."""
        turns = self.timeline(thread.timeline or MAIN).turns
        return next((turn for turn in turns if turn.thread == thread.row and turn.position is not None), None)

    def by_turn(self) -> ByTurn:
        """Return the rows by turn. They are indexed on first use, as only a session with rollouts needs that."""
        self._by_turn = self._by_turn or ByTurn(self.rows)
        return self._by_turn.up_to_date()

    def place(self, thread: ThreadRow, timeline: str) -> None:
        """Put a thread on a timeline, with any turns that were mentioned before."""
        self.change(thread, timeline=timeline)
        for row in self.rows[thread.row :]:
            if type(row) is TurnRow and row.thread == thread.row:
                insort(self.timeline(timeline).turns, row, key=lambda turn: turn.row)

    def timeline(self, name: str) -> Timeline:
        timeline = self.timelines.get(name)
        if timeline is None:
            timeline = self.timelines[name] = Timeline(name)
        return timeline

    def bits(self, owner: int) -> Pages[int]:
        return self._table(Table.HOLDS, owner)

    def expected(self, thread: ThreadRow) -> Pages[Expected]:
        return self._table(Table.EXPECTED, thread.row)

    def injected(self, thread: int) -> Sequence[Expected]:
        """Return what the thread expects to be echoed, or has just had echoed."""
        pages = self.tables.get((_EXPECTED, thread))
        return pages.values if pages else ()

    def is_expecting(self, thread: int) -> bool:
        return (_EXPECTED, thread) in self.tables

    def parked(self, number: int) -> Pages[bytes]:
        return self._table(Table.PARKED, number)

    def _table(self, table: Table, owner: int) -> Pages[Any]:
        pages = self.tables.get((table, owner))
        if pages is None:
            pages = self.tables[table, owner] = Pages(self.output.journal)
            self.output.journal.append((self.tables.pop, (table, owner)))
        return pages

    def drop_table(self, table: Table, owner: int) -> None:
        pages = self.tables.pop((table, owner), None)
        if pages:
            self.output.journal.append((self.tables.__setitem__, (table, owner), pages))
        if pages and pages.saved_pages:
            self.dropped_tables.append(((table, owner), pages.saved_pages))
            self.output.journal.append((self.dropped_tables.pop,))

    def activate(self, row: ThreadRow) -> Thread:
        assert row.timeline is not None
        last = min(row.last_position, len(self.timeline(row.timeline).entries) - 1)
        state = ThreadState(row.row, ReplayPosition(last_match=last, last_live=last))
        return self._activate(row, state)

    def _activate(self, row: ThreadRow, state: ThreadState) -> Thread:
        assert row.timeline is not None
        cursor = Cursor(self.timeline(row.timeline), state.place, self.bits(row.row), row.row)
        return self.active.add(Thread(row, state, cursor))

    def deactivate(self, thread: Thread) -> None:
        self.active.remove(thread)
        self.drop_table(Table.HOLDS, thread.row.row)

    def emit(self, topic: Topic, event: SessionEvent) -> None:
        head, output = self.head, self.output
        event.session = self.id
        event.epoch = head.epoch
        event.seq = seq = head.seq[topic]
        event.time_ms = output.time_ms
        head.seq[topic] = seq + 1
        output.events.append((topic, event))

    def mint(self, names: str) -> str:
        """Return a new public id. The caller owes it one `announce`."""
        head = self.head
        head.ids_assigned += 1
        return derive_id(head.epoch, head.ids_assigned, names)

    def announce(
        self, kind: IdKind, public_id: str, provider_id: str | None, thread: str | None, turn: str | None
    ) -> None:
        self.output.counts["ids_assigned", kind] += 1
        event = IdentityAssigned(
            kind=kind, public_id=public_id, provider_id=provider_id, provider_thread_id=thread, provider_turn_id=turn
        )
        self.emit("identities", event)

    def assign(
        self, kind: IdKind, provider_id: str | None, thread: str | None, turn: str | None, content: bytes = b""
    ) -> str:
        public_id = self.mint(f"{kind} {thread} {turn} {provider_id} {content.hex()}")
        self.announce(kind, public_id, provider_id, thread, turn)
        return public_id

    def assign_in_turn(self, kind: IdKind, provider_id: str | None, turn: TurnRow | None) -> str:
        thread_id, turn_id = (self.thread_at[turn.thread].provider_id, turn.provider_id) if turn else (None, None)
        return self.assign(kind, provider_id, thread_id, turn_id)

    def add_alias(self, turn: TurnRow, alias: str) -> None:
        if turn.alias != alias:
            self.change(turn, alias=alias)
            self.turn_rows[turn.thread, alias] = turn

    def thread_id(self, row: ThreadRow) -> str:
        """Return a thread's public id, assigned when an event first needs it."""
        return row.public_id or self._name(row, self.assign("thread", row.provider_id, row.provider_id, None))

    def turn_id(self, row: TurnRow) -> str:
        if row.public_id:
            return row.public_id
        return self._name(
            row, self.assign("turn", row.provider_id, self.thread_at[row.thread].provider_id, row.provider_id)
        )

    def _name(self, row: Row, public_id: str) -> str:
        self.change(row, public_id=public_id)
        return public_id

    def timeline_names(self) -> list[str]:
        return list(dict.fromkeys([MAIN, *(row.timeline or MAIN for row in self.thread_rows.values())]))

    def mark_all_incomplete(self, reason: IncompleteReason) -> None:
        for timeline in self.timeline_names():
            self.mark_incomplete(timeline, reason)

    def mark_incomplete(self, timeline: str, reason: IncompleteReason, turn: Turn | None = None) -> None:
        self.output.counts["incomplete_timelines", reason] += 1
        turn_id = self.turn_id(self.turn_at[turn.row]) if turn else None
        event = TimelineIncomplete(timeline=timeline, reason=reason, turn_id=turn_id)
        if reason == "records_missing" and (missing := self.head.missing) and missing.is_beginning:
            event.follows = "{1}@{0}".format(*missing.awaited[0])
        self.emit("items", event)
