"""Passing on a rollout's own lines, and a tap's barrier. No rule reads either."""

from msgspec import UNSET

from itemfold.core.codex.reading import Incoming
from itemfold.core.item.digest import digest_of
from itemfold.core.model.outcome import Output
from itemfold.core.model.rows import ChunkRow
from itemfold.core.model.session import Session
from itemfold.wire.events import BarrierReached, RolloutRecorded
from itemfold.wire.positions import BACKFILL_CONNECTION


def fold_chunk(session: Session, incoming: Incoming) -> None:
    chunk = incoming.params
    if not session.rows:
        session.output.rules.append("its session has been closed")
        return
    if (incoming.connection or "").startswith(BACKFILL_CONNECTION):  # A tap knows what it has sent.
        checksum = digest_of(f"{chunk.thread_id} {chunk.after} {chunk.digest}".encode())
        if checksum in session.chunks:
            session.output.rules.append("rollout: these lines are known")
            return
        session.add(ChunkRow(len(session.rows), checksum))
    event = RolloutRecorded(
        provider_thread_id=chunk.thread_id,
        provider_turn_id=chunk.turn_id,
        after=chunk.after,
        digest=chunk.digest,
        lines=chunk.lines,
        blobs=incoming.message.blobs or UNSET,
    )
    session.emit("items", event)


def fold_barrier(output: Output, incoming: Incoming) -> None:
    """Emit a barrier outside any session, so that it opens no epoch in one that is closed."""
    output.events.append(("items", BarrierReached(epoch=incoming.params.id, time_ms=output.time_ms)))
