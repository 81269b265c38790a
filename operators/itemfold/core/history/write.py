"""The three things that can happen to a copy: it is added, it revises an item, or it is dropped as an echo."""

from typing import Any

from msgspec import UNSET, Struct

from itemfold.core.item.incoming import CALL, OUTPUT, USER, IncomingItem
from itemfold.core.model.outcome import Decision
from itemfold.core.model.rows import ItemRow, TurnRow
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import Timeline, by_call_id, by_id
from itemfold.wire.codex.context import METADATA, reads_like_context
from itemfold.wire.events import ItemAdded, ItemClass, ItemEvent, ItemRevised, Origin
from itemfold.wire.references import is_marked
from itemfold.wire.vocabulary import ITEM_TYPES, OTHER_ITEM_TYPE, EchoReason


class FoldContext(Struct, gc=False):
    """Where a copy came in, and from whom."""

    session: Session
    timeline: Timeline
    origin: Origin
    provider_thread_id: str | None
    turn: TurnRow | None = None
    live_thread: int | None = None
    harness_supplied: bool = False
    pause: int | None = None


def add(
    at: FoldContext,
    copy: IncomingItem,
    rule: str,
    *,
    item_class: ItemClass = "history",
    answers: ItemRow | None = None,
    response_id: str | None = None,
    view_public_id: str | None = None,
) -> ItemRow:
    """Append a distinct item. `shown_as` is the public id that activity has already given it, or its call."""
    session, timeline, content, digest = at.session, at.timeline, copy.content, copy.digest
    thread, turn = at.provider_thread_id, at.turn.provider_id if at.turn else None
    is_history = item_class == "history"
    if is_history:
        _note_reused_ids(at, copy)
    public_call_id = None
    if answers:
        public_call_id = answers.public_call_id
    elif copy.call_id is not None and view_public_id:
        public_call_id, view_public_id = view_public_id, None
    elif copy.call_id is not None:
        public_call_id = session.assign("call", copy.call_id, thread, turn, digest)
    entry = ItemRow(
        len(session.rows),
        timeline.name,
        len(timeline.entries) if is_history else None,
        item_class,
        copy.kind,
        copy.type,
        view_public_id or session.assign("item", copy.id, thread, turn, digest),
        copy.id,
        public_call_id,
        copy.call_id,
        digest,
        content.strippable,
        content.blanks,
        copy.metadata_checksum(),
        at.turn.row if at.turn else None,
        response_id,
        at.live_thread,
        at.harness_supplied,
        instructs=copy.instructs(),
        pause=at.pause,
        typed=is_history and copy.kind is USER and reads_like_context(copy.item),
    )
    session.add(entry)
    session.output.counts["items", item_class, _type_label(copy)] += 1
    emit_item(at, ItemAdded, entry, copy, rule, has_call=answers is not None and answers.timeline != timeline.name)
    return entry


def _note_reused_ids(at: FoldContext, copy: IncomingItem) -> None:
    session = at.session
    if copy.id and at.timeline.positions(by_id, (copy.type, copy.id)):
        session.head.reuses_ids = True
        session.output.counts["provider_ids_reused", "item"] += 1
    if copy.kind is CALL and copy.call_id and at.timeline.positions(by_call_id, copy.call_id):
        session.output.counts["provider_ids_reused", "call"] += 1


def is_equal(entry: ItemRow, copy: IncomingItem) -> bool:
    return entry.digest == copy.digest and entry.call_id == copy.call_id


def has_same_role(entry: ItemRow, copy: IncomingItem) -> bool:
    """Whether the two have the same role. A question and its answer are two items, even under one id."""
    return entry.kind is copy.kind and entry.instructs == copy.instructs()


def is_same(entry: ItemRow, copy: IncomingItem) -> bool:
    """Whether the two are equal, with nothing in the strippable fields that the item lacks."""
    strippable = copy.content.strippable
    return is_equal(entry, copy) and (not strippable or set(strippable).issubset(entry.strippable))


def restate(at: FoldContext, entry: ItemRow, copy: IncomingItem, rule: str) -> None:
    """Take another copy of a known item: an echo if it is the same, or else a revision."""
    if at.harness_supplied and not entry.harness_supplied:
        at.session.change(entry, harness_supplied=True)
    if entry.harness_supplied and not at.harness_supplied and entry.call_id is not None and not is_same(entry, copy):
        drop(at.session, copy, "harness_authority", rule, entry)
    elif is_same(entry, copy):
        drop(at.session, copy, difference(entry, copy), rule, entry)
    else:
        take_content(at, entry, copy)
        at.session.output.counts["revisions",] += 1
        emit_item(at, ItemRevised, entry, copy, f"revision: {rule}")


def take_content(at: FoldContext, entry: ItemRow, copy: IncomingItem) -> None:
    content = copy.content
    with at.session.timeline(entry.timeline).revising(entry):
        at.session.change(entry, digest=copy.digest, strippable=content.strippable, blanks=content.blanks)
    at.session.change(entry, metadata_checksum=copy.metadata_checksum(), revision=entry.revision + 1)


def difference(entry: ItemRow, copy: IncomingItem) -> EchoReason:
    """Name the main way in which an echo's encoding differs from its item's."""
    content = copy.content
    if len(content.strippable) < len(entry.strippable) or copy.type != entry.type:
        return "stripped_fields"
    if content.blanks != entry.blanks:
        return "null_or_absent"
    if copy.id != entry.provider_id or copy.metadata_checksum() != entry.metadata_checksum:
        return "restamped"
    return "identical"


def drop_echo(session: Session, entry: ItemRow, copy: IncomingItem, rule: str) -> None:
    drop(session, copy, difference(entry, copy), rule, entry)


def drop(session: Session, copy: IncomingItem, reason: EchoReason, rule: str, original: ItemRow | None = None) -> None:
    output, head, size = session.output, session.head, copy.size
    output.dropped = True
    if reason != "context":
        output.entries.append(original)
    output.rules.append(rule)
    output.counts["echoes", reason, _type_label(copy)] += 1
    output.counts["suppressed_bytes", reason] += size
    head.echoes += 1
    head.saved_bytes += size
    if output.decisions is not None:
        output.decisions.append(_decision(session, original, copy, rule, is_kept=False))


def _decision(session: Session, entry: ItemRow | None, copy: IncomingItem, rule: str, *, is_kept: bool) -> Decision:
    turn_id = session.turn_at[entry.turn].public_id if entry and entry.turn is not None else None
    return Decision(is_kept, rule, copy.type, (copy.id, copy.call_id), entry, turn_id)


def under_public_ids(entry: ItemRow, copy: IncomingItem) -> dict[str, Any]:
    item = copy.item.copy()
    item.pop(METADATA, None)
    if copy.id is not None:
        item["id"] = entry.public_id
    if copy.call_id is not None:
        item["call_id"] = entry.public_call_id
    return item


def emit_item(
    at: FoldContext,
    event_type: type[ItemEvent],
    entry: ItemRow,
    copy: IncomingItem,
    rule: str,
    *,
    has_call: bool = False,
) -> None:
    """Emit an item's event. `has_call` says that an output answers a call which its branch inherits."""
    session = at.session
    event = event_type(
        timeline=entry.timeline,
        position=entry.position,
        revision=entry.revision,
        item_class=entry.item_class,
        origin=at.origin,
        item_id=entry.public_id,
        call_id=entry.public_call_id,
        turn_id=None if entry.turn is None else session.turn_id(session.turn_at[entry.turn]),
        response_id=entry.response_id,
        orphan=entry.kind is OUTPUT and not has_call and at.timeline.call_with(entry.public_call_id) is None,
        typed=entry.typed,
        item=under_public_ids(entry, copy),
        blobs=is_marked(copy.item) or UNSET,
    )
    session.output.kept = True
    if entry.item_class == "history":
        session.output.entries.append(entry)
    session.output.rules.append(rule)
    session.emit("items", event)
    if session.output.decisions is not None:
        session.output.decisions.append(_decision(session, entry, copy, rule, is_kept=True))


def _type_label(copy: IncomingItem) -> str:
    return copy.type if copy.type in ITEM_TYPES else OTHER_ITEM_TYPE
