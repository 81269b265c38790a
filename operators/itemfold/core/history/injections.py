"""`thread/inject_items`, and the echoes that it leads the server to send."""

from collections.abc import Mapping, Sequence

from itemfold.core.history.context import is_context, is_supplied_context
from itemfold.core.history.open_calls import close_calls, park, unpark
from itemfold.core.history.replayed import fold_replayed
from itemfold.core.history.write import FoldContext, drop, drop_echo
from itemfold.core.item.incoming import IncomingItem
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import ClientRequest, Expected
from itemfold.core.model.pages import Table
from itemfold.core.model.pending import Ask
from itemfold.core.model.rows import ItemRow
from itemfold.core.model.session import Session

_EXPECTED = "expected echo of an injection"
LOOK_AHEAD = 16
"""How many expected items a server may leave unechoed in a row without the rest being mistaken for new."""


def inject(
    session: Session,
    thread: Thread,
    request: ClientRequest,
    copies: list[IncomingItem],
    inherited: Mapping[int, ItemRow],
    *,
    is_taken_back: bool,
) -> None:
    """Into an idle thread the items take effect now. During a turn each takes its place when it is echoed.

    `inherited` has, by their place among the copies, the items that the thread's branch has from its parent.
    """
    state, expected = thread.state, session.expected(thread.row)
    at = FoldContext(session, thread.timeline, "harness", thread.row.provider_id)
    during_turn = state.turn is not None and state.turn.announced
    request.first_expected, request.last_match = len(expected.values), thread.cursor.last_match
    for index, copy in enumerate(copies):
        # As it was sent: folding may put a provider's call id back, and the server echoes what it was given.
        as_sent, row, parked = (
            (copy.type, copy.id, copy.call_id, 0 if copy.call_id else copy.echo_checksum()),
            None,
            None,
        )
        if is_supplied_context(at, copy):
            fold_replayed(at, thread.cursor, copy)
            continue
        if is_taken_back:
            drop(session, copy, "identical", "this item came from a rollout, which took it back")
        elif index in inherited:
            row = inherited[index].row
            drop_echo(session, inherited[index], copy, "replay: its branch inherits this item")
        elif during_turn:
            parked = park(session, copy)
        elif entry := fold_replayed(at, thread.cursor, copy):
            row = entry.row
        expected.append(Expected(*as_sent, row, parked))
    request.count = len(expected.values) - request.first_expected
    # The turn may end before the server gets to the request, so such echoes can outlast it.
    state.turns_to_expect = 2 if during_turn else 1
    if not expected.values:
        end_expectation(session, thread)
    elif during_turn:
        session.output.rules.append("injected during a turn: waits for its echo")


def take_expected_echo(session: Session, thread: Thread, copy: IncomingItem, *, in_replay: bool) -> bool:
    """Deal with a raw item if it is the echo that is due, and say whether it was."""
    state, expected = thread.state, session.injected(thread.row.row)
    if not expected:
        return False
    passed = 0
    for index in range(state.next_expected, len(expected)):
        due = expected[index]
        if due.cancelled:
            continue
        if _agrees(due, copy) and (in_replay or not _has_other_attachments(session, due, copy)):
            if index > state.next_expected:
                _give_up_on(session, thread, expected[state.next_expected : index])
            _take_echo(session, thread, due, copy)
            state.next_expected = index + 1
            if state.next_expected == len(expected):
                end_expectation(session, thread)
            return True
        passed += 1
        if passed == LOOK_AHEAD or not in_replay or (passed == 1 and is_context(session, copy, supplied=False)):
            break
    return False


def drop_if_plainly_due(session: Session, thread: Thread, copy: IncomingItem) -> bool:
    """Drop an echo that is plainly the next one due. It is one step, which cannot fail half done."""
    index, expected = thread.state.next_expected, session.injected(thread.row.row)
    if index + 1 >= len(expected) or (due := expected[index]).entry is None or due.cancelled or not _agrees(due, copy):
        return False
    drop_echo(session, session.entry_at[due.entry], copy, _EXPECTED)
    thread.state.next_expected = index + 1
    return True


def _agrees(due: Expected, copy: IncomingItem) -> bool:
    if copy.type != due.type:
        return copy.type == "other"
    if due.call_id or copy.call_id:
        return copy.call_id == due.call_id
    return (bool(copy.id) and copy.id == due.id) or copy.echo_checksum() == due.echo_checksum


def _has_other_attachments(session: Session, due: Expected, copy: IncomingItem) -> bool:
    """Whether a message has other attachments than the injected one.

    Under a live turn's id, the same words with another image may be a new prompt.
    """
    if due.entry is None or (copy.id and copy.id == due.id) or not copy.attachments():
        return False
    return bool(session.entry_at[due.entry].digest != copy.digest)


def _take_echo(session: Session, thread: Thread, due: Expected, echo: IncomingItem) -> None:
    if due.parked is not None:
        injected = unpark(session, due.parked)
        if injected.id is None and echo.id is not None:
            injected.id = injected.item["id"] = echo.id
        _place(session, thread, injected)
    elif due.entry is None:
        drop(session, echo, "identical", _EXPECTED)
    else:
        drop_echo(session, session.entry_at[due.entry], echo, _EXPECTED)


def _place(session: Session, thread: Thread, injected: IncomingItem) -> None:
    turn = session.turn_at[thread.state.turn.row] if thread.state.turn else None
    fold_replayed(
        FoldContext(session, thread.timeline, "harness", thread.row.provider_id, turn), thread.cursor, injected
    )


def _give_up_on(session: Session, thread: Thread, unechoed: Sequence[Expected]) -> None:
    """Stop waiting for these echoes.

    Items that still wait for their place are kept, though where the model saw them is not known.
    """
    parked = [due.parked for due in unechoed if due.parked is not None and not due.cancelled]
    for number in parked:
        _place(session, thread, unpark(session, number))
    if parked:
        session.mark_incomplete(thread.timeline.name, "injection_not_echoed")


def awaits_its_place(session: Session, thread: Thread) -> bool:
    """Whether the next echo is of something injected during a turn."""
    first = next((due for due in _still_expected(session, thread) if not due.cancelled), None)
    return first is not None and first.parked is not None


def _still_expected(session: Session, thread: Thread) -> Sequence[Expected]:
    is_expecting = session.is_expecting(thread.row.row)
    return session.expected(thread.row).values[thread.state.next_expected :] if is_expecting else ()


def end_expectation(session: Session, thread: Thread) -> None:
    if session.is_expecting(thread.row.row):
        _give_up_on(session, thread, _still_expected(session, thread))
        session.drop_table(Table.EXPECTED, thread.row.row)
        thread.state.next_expected = 0
        session.pending.forget([Ask.INJECTION], lambda other: other == thread.row.row)


def note_turn_end(session: Session, thread: Thread) -> None:
    if session.is_expecting(thread.row.row):
        thread.state.turns_to_expect -= 1
        if thread.state.turns_to_expect <= 0:
            end_expectation(session, thread)


def cancel(session: Session, thread: Thread, request: ClientRequest) -> None:
    """Cancel an injection that the server refused. What it added stays, but a second attempt has to find it again."""
    pages = session.expected(thread.row)
    first = max(request.first_expected, thread.state.next_expected)
    for index in range(first, request.first_expected + (request.count or 0)):
        due = pages.values[index]
        pages.change(index, {"cancelled": True})
        if due.parked is not None:
            session.drop_table(Table.PARKED, due.parked)
        elif due.entry is not None:
            thread.cursor.let_go(session.entry_at[due.entry])
    thread.cursor.back_to(request.last_match)
    close_calls(session, thread.cursor.calls)
    if all(due.cancelled for due in _still_expected(session, thread)):
        end_expectation(session, thread)
