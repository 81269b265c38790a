"""Which of a thread's rows a message is for, when more than one server has written the thread's timeline.

The message's thread id is replaced by that row's name, so no rule needs to know of writers.
"""

from itemfold.core.codex.forks import claim_for_fork, leave_main
from itemfold.core.codex.reading import REPLY, Incoming
from itemfold.core.history.write import is_equal
from itemfold.core.lifecycle import beginnings, moves, placement, seen, takeovers, threads, turns, writers
from itemfold.core.model.rows import CUT, ThreadRow, TurnRow, WriterRow
from itemfold.core.model.session import Session
from itemfold.wire.codex import methods
from itemfold.wire.codex.methods import REPLAY_TURN_PREFIX
from itemfold.wire.events import MAIN
from itemfold.wire.positions import RolloutPosition

_FROM_THE_HARNESS = frozenset({methods.HARNESS_ITEM, methods.SNAPSHOT, methods.HISTORY_REPLACED})
_ABOUT_THE_OPEN_TURN = frozenset(
    {methods.THREAD_CLOSED, methods.REQUEST_RESOLVED, methods.MODEL_REROUTED, methods.FOLLOWING}
)
_WRITE_NOTHING = _ABOUT_THE_OPEN_TURN | {
    methods.START_TURN,
    methods.SAMPLE,
    methods.FORK,
    methods.SETTINGS_UPDATED,
    methods.TOKEN_USAGE,
    methods.HOOK_STARTED,
    methods.HOOK_COMPLETED,
}
_NOT_ADDRESSED = frozenset(
    {REPLY, methods.THREAD_STARTED, methods.TOOL_RESULT, methods.SERVICE_TIERS, methods.CHUNK, methods.THREAD_NAMED}
)
_USAGE = frozenset({methods.TOKEN_USAGE, methods.RAW_RESPONSE})
_CUTS = frozenset({methods.REVERT, methods.ROLLBACK, methods.THREAD_REVERTED})


def address(session: Session, incoming: Incoming) -> bool:
    """Point a message at its writer's row, and return whether it is still to be folded."""
    method, rollout = incoming.method, incoming.message.rollout
    if method == methods.THREAD_STARTED and rollout and rollout.by == "catch_up" and not rollout.review:
        if (known := session.thread_rows.get(incoming.params.thread.id)) and known.timeline:
            _catching_up(session, incoming, known)  # Its file may have nothing more.
        return True
    if method in _NOT_ADDRESSED or (rollout and rollout.review):
        return True
    if method in _FROM_THE_HARNESS:
        _address_for_harness(session, incoming)
        return True
    if not (provider_id := incoming.params.thread_id):
        return True
    if method == methods.TURN_STARTED and not rollout:
        threads.branch_if_concurrent(session, provider_id)
    thread = session.thread_rows.get(provider_id)
    if thread is None or thread.timeline is None:
        if method in _WRITE_NOTHING:
            return True
        session.place(thread := threads.thread_row(session, provider_id), MAIN)
    if rollout and not claim_for_fork(session, incoming, thread, rollout):
        if rollout.by == "catch_up":
            _catching_up(session, incoming, thread)
        session.output.rules.append("rollout: the fork has inherited it")
        return False
    if rollout and rollout.by != "follower":
        row: ThreadRow | None = _row_for_a_rollout(session, incoming, thread, rollout)
    else:
        row = _row_for_a_server(session, incoming, thread)
    if row and row.stands_in:
        incoming.params.thread_id = row.name
    return row is not None


def note_opening(session: Session, incoming: Incoming, *, is_new: bool) -> None:
    """Note who starts, resumes or forks a thread. Only a reply says that a known thread is opened again."""
    thread, rollout = threads.thread_row(session, incoming.params.thread.id), incoming.message.rollout
    if incoming.is_backfill:
        writer = writers.writer_of(session, thread, incoming.connection, None)
    elif incoming.method == REPLY or (thread.row, incoming.connection) not in session.writers:
        writer = writers.open_writer(session, thread, incoming.connection, incoming.timestamp_ms)
    else:
        writer = session.writers[thread.row, incoming.connection]
    if is_new and not incoming.params.thread.forked_from_id:
        session.change(writer, began_by=writer.began_by or "start", total_tokens=writer.total_tokens or 0)
    if rollout and rollout.by == "catch_up":
        incoming.writer = writer
    else:
        _note_server(session, writer, incoming)


def name_for(session: Session, provider_id: str | None, connection: str | None) -> str | None:
    """Name the row under which this connection writes a thread."""
    thread = session.thread_rows.get(provider_id or "")
    if thread and (forking := session.pending.source_of_fork(connection)) is not None:
        source = session.thread_at[forking]
        return source.name if source.provider_id == provider_id else provider_id
    writer = thread and session.writers.get((thread.row, connection))
    return session.thread_at[writer.writes_as].name if writer else provider_id


def _note_server(session: Session, writer: WriterRow, incoming: Incoming) -> None:
    writers.use_settings_of(session, writer)
    if writer.server_ms is None and incoming.message.emitted_at_ms is not None:
        session.change(writer, server_ms=incoming.message.emitted_at_ms)


def _row_for_a_server(session: Session, incoming: Incoming, thread: ThreadRow) -> ThreadRow | None:
    method, rollout = incoming.method, incoming.message.rollout
    writer = writers.writer_of(session, thread, incoming.connection, incoming.timestamp_ms)
    _note_server(session, writer, incoming)
    incoming.writer = writer if writer.connection == incoming.connection else None
    turn_id, own = rollout.turn if rollout else _turn_named_by(incoming), session.thread_at[writer.writes_as]
    turn = writers.find_turn(session, own, turn_id, rollout.run if rollout else None) if turn_id is not None else None
    is_start = method == methods.TURN_STARTED
    if (
        turn
        and is_start
        and not rollout
        and not turn.rollout_only
        and (turn.completed or writer.lost or not writer.holds)
    ):
        turn = None  # Another turn under the same id.
    if turn:
        if method not in _WRITE_NOTHING:
            _go_on_with_turn(session, incoming, writer, turn)
        if method in _USAGE and turn.presumed_dead and turn.writer == writer.row:
            turns.expect_usage(session, threads.use_thread(session, session.thread_at[turn.thread].name), turn, own)
        return session.thread_at[turn.thread]
    if method in _WRITE_NOTHING:
        return _row_without_a_write(session, incoming, writer)
    if is_start and not rollout and (reviewed := _under_review(session, own, thread)):
        return reviewed  # The turn is its reviewer's.
    if rollout and is_start and writers.is_running_a_turn(session, writer):  # So this turn is another server's.
        after = writers.find_turn(session, thread, rollout.after or "")
        return takeovers.branch_after(session, thread, moves.end_of_turn(session, after) if after else None)
    if is_start and turn_id and incoming.is_chained and thread.fresh and not (thread.public_id or thread.has_rollout):
        beginnings.note_missing(session, thread, turn_id)
    is_replay = not turn_id and method not in _CUTS
    if not turn_id and rollout and thread.injected:  # The wire has shown this opening.
        return own
    if method == methods.INJECT and (told := seen.late_rebuild(session, writer, incoming.copies)):
        session.change(writer, has_injected=True)
        incoming.inherited = told
        return takeovers.give_branch(session, writer) if writer.lost else own
    if method == methods.INJECT and (told := seen.after_dead_turn(session, writer, incoming.copies)):
        incoming.inherited = told
        return own
    if not turn_id and thread.is_ahead and not writer.lost:  # The session may have had this already.
        place = writer.loaded if is_replay and writer.loaded and writer.loaded[2] != CUT else None
        session.change(writer, loaded=place and (*place[:2], None), last_entry=None)
        return own
    if thread.is_ahead:
        session.change(thread, is_ahead=False)
    is_echo = is_replay and method == methods.RAW_ITEM and not rollout
    if is_echo and (original := seen.take_late_echo(session, writer, incoming.copies[0])):
        incoming.inherited = {0: original}
        return own
    if method == methods.INJECT and not writer.has_injected:
        session.change(writer, has_injected=True)
    incoming.items_before = _items_loaded(writer)
    copies = incoming.copies if method == methods.INJECT else []
    incoming.inherited = takeovers.begin_write(session, writer, is_replay=is_replay, copies=copies)
    if turn_id:
        takeovers.begin_turn(session, writer)
    return session.thread_at[writer.writes_as]


def _under_review(session: Session, *rows: ThreadRow) -> ThreadRow | None:
    threads = filter(None, (session.active.get(row.name) for row in rows))
    entered = (t.row for t in threads for turn in (t.state.turn, t.state.aside) if turn and turn.review == "entered")
    return next(entered, None)


def _items_loaded(writer: WriterRow) -> int | None:
    return writer.loaded[2] if writer.loaded and writer.loaded[2] != CUT else None


def _turn_named_by(incoming: Incoming) -> str | None:
    params = incoming.params
    turn_id = getattr(params, "turn_id", None) or ((turn := getattr(params, "turn", None)) and turn.id)
    return None if not turn_id or turn_id.startswith(REPLAY_TURN_PREFIX) else str(turn_id)


def _row_without_a_write(session: Session, incoming: Incoming, writer: WriterRow) -> ThreadRow | None:
    method, row = incoming.method, session.thread_at[writer.writes_as]
    if method == methods.FORK:
        named = incoming.params.before_turn_id or incoming.params.last_turn_id
        turn = writers.find_turn(session, row, named) if named else None
        return session.thread_at[turn.thread] if turn else placement.row_to_fork(session, writer)
    holder = session.holders.get(row.timeline or MAIN)
    if method in _ABOUT_THE_OPEN_TURN and holder and holder is not writer and holder.writes_as == row.row:
        if method == methods.FOLLOWING:
            session.change(row, source="rollout" if incoming.params.found else "nowhere")
        session.output.rules.append("its server has lost the timeline")
        return None
    return row


def _catching_up(session: Session, incoming: Incoming, thread: ThreadRow) -> WriterRow:
    incoming.writer = writer = writers.open_writer(session, thread, incoming.connection, incoming.timestamp_ms)
    loaded = writer.loaded or (None if writer.holds else ("", 0, 0))
    session.change(writer, began_by=writer.began_by or "catch_up", loaded=loaded)
    return writer


def _go_on_with_turn(session: Session, incoming: Incoming, writer: WriterRow, turn: TurnRow) -> None:
    if turn.rollout_only and not incoming.message.rollout:
        placement.see_turn_live(session, writer, turn)
    elif turn.presumed_dead and (_is_new_item(session, incoming, turn) or _is_request(incoming)):
        is_own = turn.writer == writer.row or not incoming.message.rollout
        placement.go_on_with(session, writer, turn, is_live=is_own)
    elif writer.lost and not writer.holds and not turn.completed and incoming.method == methods.RAW_ITEM:
        placement.take_out_running_turn(session, writer, turn)
    elif writer.loaded and writer.holds and writer.loaded[2] is not None:
        session.change(writer, loaded=None)  # It has gone on since.


def _is_request(incoming: Incoming) -> bool:
    return incoming.message.id is not None and not incoming.message.rollout


def _is_new_item(session: Session, incoming: Incoming, turn: TurnRow) -> bool:
    if incoming.method != methods.RAW_ITEM or incoming.params.turn_id.startswith(REPLAY_TURN_PREFIX):
        return False
    by_turn, copy, rollout = session.by_turn(), incoming.copies[0], incoming.message.rollout
    if (rollout and rollout.index < turn.rollout_items) or copy.digest in session.unplaced:
        return False
    first = by_turn.first_live_only if rollout else by_turn.first_rollout_only
    return (
        first(turn.row, lambda entry: is_equal(entry, copy) or bool(copy.id and entry.provider_id == copy.id)) is None
    )


def _row_for_a_rollout(session: Session, incoming: Incoming, thread: ThreadRow, rollout: RolloutPosition) -> ThreadRow:
    """Find the row for a rollout's message.

    A backfill speaks for the thread's latest writer. A tap that catches up shows what its server has loaded.
    """
    method, is_backfill = incoming.method, rollout.by == "backfill"
    if is_backfill:
        writer = writers.writer_of(session, thread, incoming.connection, None)
    else:
        writer = _catching_up(session, incoming, thread)
    if method == methods.FORK:
        named = incoming.params.before_turn_id or incoming.params.last_turn_id
        if not named:
            return session.thread_at[writer.writes_as]
        turn = writers.find_turn(session, thread, named)
        return session.thread_at[turn.thread] if turn else thread
    if method == methods.TURN_STARTED:
        leave_main(session, thread, rollout.turn)
    row, turn = thread, writers.find_turn(session, thread, rollout.turn, rollout.run)
    if method == methods.RAW_ITEM and not (rollout.turn or rollout.unnumbered or rollout.implied):
        beginnings.make_room_for_opening(session, thread, incoming.copies[0])
        if rollout.abridged and thread.injected:
            seen.extend_rebuild(session, thread, incoming.copies[0])
    if method == methods.CAUGHT_UP and turn is None and rollout.turn and not is_backfill:
        beginnings.note_missing(session, thread, rollout.turn)
    elif thread.lacks_past is not None:
        is_start, is_end = method == methods.TURN_STARTED, method in (methods.TURN_COMPLETED, methods.CAUGHT_UP)
        beginnings.mend(session, thread, rollout, turn, is_start=is_start, is_end=is_end)
    if is_backfill and turn is None and not thread.is_ahead and (rollout.turn or not thread.injected):
        session.change(thread, is_ahead=True)
    if turn:
        if turn.presumed_dead and _is_new_item(session, incoming, turn):
            placement.go_on_with(session, writer, turn, is_live=False)
        row = session.thread_at[turn.thread]
    elif (
        method == methods.TURN_STARTED
        and rollout.after
        and (after := writers.find_turn(session, thread, rollout.after))
    ):
        row = placement.row_for_rollout_turn(session, writer, after, rollout.after_items, is_backfill=is_backfill)
    elif (
        method == methods.TURN_STARTED
        and rollout.after == ""
        and not is_backfill
        and placement.has_diverged(session, thread)
    ):
        row = takeovers.branch_after(session, thread, thread.opening_end)
    elif not rollout.turn and thread.injected:
        pass  # The wire has shown this opening.
    elif method not in _WRITE_NOTHING and method != methods.CAUGHT_UP and not writers.has_had_turns(session, thread):
        first = writers.first_writer(session, thread, incoming.message.emitted_at_ms)
        takeovers.begin_write(session, first, is_replay=not rollout.turn, copies=[])
        if rollout.turn:
            takeovers.begin_turn(session, first)
            if first is not writer and not first.is_rollout:  # The turn may be another server's.
                seen.note_what_it_saw(session, first)
        row = session.thread_at[first.writes_as]
    if not is_backfill:
        if method == methods.TURN_STARTED and writer.loaded and writer.loaded[0] == rollout.after:
            incoming.items_before = _items_loaded(writer)
        items = CUT if method in _CUTS else rollout.index + (method == methods.RAW_ITEM)
        if rollout.abridged and turn and items != CUT:
            items = turn.rollout_items + 1  # More than any rollout has shown, which stands for the whole turn.
        writers.note_loaded(session, writer, (rollout.turn, rollout.run, items))
    return row


def _address_for_harness(session: Session, incoming: Incoming) -> None:
    """Send a harness's message to its server's branch, if that server has lost `main`."""
    thread = session.thread_rows.get(incoming.params.thread_id or "")
    connection, holder = incoming.connection, session.holders.get(MAIN)
    if thread:
        writer = session.writers.get((thread.row, connection))
    else:
        is_other = connection is not None and holder and holder.connection != connection
        writer = writers.lost_main(session, connection) if is_other else None
    if writer and writer.lost and connection is not None:
        incoming.params.thread_id = takeovers.give_branch(session, writer).name
