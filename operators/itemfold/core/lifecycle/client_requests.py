"""What a client asks for, and what its reply makes of that."""

from collections.abc import Mapping

from itemfold.core.history import injections, retractions
from itemfold.core.item.incoming import IncomingItem
from itemfold.core.lifecycle import threads
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import ClientRequest
from itemfold.core.model.pending import Ask, RequestKey
from itemfold.core.model.rows import ItemRow, ThreadRow
from itemfold.core.model.session import Session


def choose_model(
    session: Session, key: RequestKey, row: ThreadRow, model: str | None, tier: str | None, tier_for_turn: str | None
) -> None:
    session.await_reply(key, Ask.TURN, row).earlier_settings = row.model, row.service_tier
    session.change(
        row, model=model or row.model, service_tier=tier or row.service_tier, tier_for_next_turn=tier_for_turn
    )


def inject(
    session: Session, key: RequestKey, thread: Thread, copies: list[IncomingItem], inherited: Mapping[int, ItemRow]
) -> None:
    threads.note_live_replay(session, thread)
    request = session.await_reply(key, Ask.INJECTION, thread.row)
    injections.inject(
        session, thread, request, copies, inherited, is_taken_back=retractions.is_in_backfilled_cut(thread)
    )


def revert(session: Session, key: RequestKey, thread: Thread, before_turn: str) -> None:
    thread.state.revert_before = before_turn
    session.await_reply(key, Ask.REVERT, thread.row)


def confirm(session: Session, request: ClientRequest) -> None:
    if request.method not in (Ask.REVERT, Ask.ROLLBACK):
        return
    thread = threads.use_thread(session, session.thread_at[request.thread].name)
    if request.method == Ask.REVERT:
        retractions.note_revert_confirmed(session, thread)
    else:
        retractions.roll_back(session, thread, request.count or 0)
    threads.release_if_idle(session, thread)


def refuse(session: Session, request: ClientRequest) -> None:
    row = session.thread_at[request.thread]
    if request.earlier_settings:
        model, tier = request.earlier_settings
        session.change(row, model=model, service_tier=tier, tier_for_next_turn=None)
    elif request.method in (Ask.REVERT, Ask.INJECTION):
        thread = threads.use_thread(session, row.name)
        if request.method == Ask.INJECTION:
            injections.cancel(session, thread, request)
        else:
            thread.state.revert_before = None
        threads.release_if_idle(session, thread)
