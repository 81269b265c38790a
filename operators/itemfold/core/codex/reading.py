"""From a record's bytes to a checked message. All that can go wrong does so here, before any state changes."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from itemfold.core.item.incoming import IncomingItem
from itemfold.core.model.rows import ItemRow, WriterRow
from itemfold.core.settings import Settings
from itemfold.wire import jsontext, references
from itemfold.wire.codex import methods, views
from itemfold.wire.codex.messages import (
    PARAMS,
    AnyActivity,
    Compacted,
    HarnessItem,
    HarnessItems,
    InjectItems,
    Message,
    PlainRawItem,
    RawItem,
    Sampled,
    SessionLabels,
    ThreadOpened,
)
from itemfold.wire.codex.methods import is_activity, is_fragment
from itemfold.wire.jsontext import BadRecord
from itemfold.wire.labels import LabelValue, checked_labels
from itemfold.wire.limits import ALWAYS_WITHIN_BYTES, excess
from itemfold.wire.positions import BACKFILL_CONNECTION, RolloutPosition
from itemfold.wire.records import RESERVED_SESSIONS, Defect, OrderSensitivity, Record
from itemfold.wire.session_ids import requested_id
from itemfold.wire.shapes import MAX_ID_LENGTH

MAX_SEQUENCE = 2**63 - 1
REPLY = "(reply)"
SESSION_ID_RULE = f"a session id has at most {MAX_ID_LENGTH} characters, and does not begin as the operator's own do"
METHOD_WITHIN = 80
"""Servers put the method at the start of a message, so these bytes are enough for a guess at it.

On bytes `find` takes half the time of `in`, which first tries its operand as a number.
"""

_EVENT_HEADROOM = 16 * 1024
"""Room in an output record for the event's own fields, its key and its headers."""
_GROWTH_PER_ID = 40
_IDS_OUTSIDE_LISTS = 8
_CARRY_ITEMS = frozenset({RawItem, HarnessItem, InjectItems, HarnessItems, Compacted})
_RAW_ITEM = methods.RAW_ITEM.encode()
_decode_raw_item = jsontext.decoder(PlainRawItem)

Shaped = TypeVar("Shaped")


class Incoming(msgspec.Struct, gc=False):
    """A message that some rule reads. `params` has the shape that wire/messages.py gives its method."""

    message: Message
    method: str
    params: Any
    copies: list[IncomingItem]
    direction: str | None
    connection: str | None
    timestamp_ms: int | None = None
    items_before: int | None = None
    """At a turn's start, how many items of the turn before it the server's rollout has."""
    is_chained: bool = False
    """A tap sent it, and so would have sent the opening of its thread."""
    inherited: Mapping[int, ItemRow] = {}
    """Those of its copies that its writer's branch inherits, by their index."""
    writer: WriterRow | None = None
    """The server that sent it, if that was seen to open its thread."""

    @property
    def thread_id(self) -> str | None:
        params = self.params
        return params.thread.id if type(params) is ThreadOpened else getattr(params, "thread_id", None)

    @property
    def is_backfill(self) -> bool:
        return self.message.rollout is not None and self.message.rollout.by == "backfill"


class Unused(msgspec.Struct, gc=False):
    method: str
    why: str


Read = Incoming | Defect


def read_or_refuse(record: Record, settings: Settings) -> Read | Unused:
    """Return the message, or why no rule needs it, or why it cannot be used."""
    try:
        return _read(record, _checked_value(record, settings), settings)
    except BadRecord as error:
        return error.defect
    except MemoryError:
        raise
    except Exception as error:
        return Defect.of_failure(error)


def _read(record: Record, value: bytes, settings: Settings) -> Incoming | Unused:
    if value.find(_RAW_ITEM, 0, METHOD_WITHIN) >= 0 and (plain := _plain_raw_item(value)):
        copies = [IncomingItem(plain.params.item, len(value))]
        incoming = Incoming(plain, methods.RAW_ITEM, plain.params, copies, record.direction, record.connection)
    elif isinstance(found := _read_any(record, value, settings), Incoming) and found.method != REPLY:
        incoming = found
    else:
        return found
    for copy in incoming.copies if incoming.message.blobs else ():
        if references.PREFIX.encode() in jsontext.encode(copy.item):
            references.mark(copy.item)
    limit = settings.max_event_bytes
    # The shortest id in a list takes three bytes, so nothing grows sixteenfold.
    if limit is not None and len(value) * 16 > limit - _EVENT_HEADROOM:
        _check_events_fit(incoming, len(value), limit)
    return incoming


def _plain_raw_item(value: bytes) -> PlainRawItem | None:
    """Decode an ordinary raw item in one step. `_read_any` names whatever is wrong with any other."""
    try:
        message = _decode_raw_item(value)
    except (ValueError, RecursionError):
        return None
    return None if message.method != methods.RAW_ITEM or jsontext.is_too_deep(message.params.item, 2) else message


def _read_any(record: Record, value: bytes, settings: Settings) -> Incoming | Unused:
    fields = jsontext.parse(value)
    method = fields.get("method")
    shape = PARAMS.get(method) if type(method) is str else None
    if shape is None and type(method) is str:
        if not is_activity(method, has_id="id" in fields):
            return Unused(method, "no rule uses this method")
        if not settings.deltas and is_fragment(method):
            return Unused(method, "fragments are left out")
        shape = AnyActivity
    if method == methods.THREAD_DELETED and not settings.erase_with_last_thread:
        return Unused(method, "deleting a thread erases nothing")
    if method == methods.LABELS:
        return _read_labels(record, value)
    message = _shaped(fields, Message)
    if shape is None or method is None:
        return _read_reply(record, message, fields)
    if method == methods.THREAD_STARTED and (record.connection or "").startswith(BACKFILL_CONNECTION):
        message.rollout = message.rollout or RolloutPosition(by="backfill")  # Raw topics hold some without.
    params = _shaped({} if message.params is None else message.params, shape)
    copies = _copies(params, len(value)) if shape in _CARRY_ITEMS else []
    return Incoming(message, method, params, copies, record.direction, record.connection)


def _read_labels(record: Record, value: bytes) -> Incoming:
    message = _shaped(msgspec.json.decode(value), Message)  # With fractions as numbers, which no other rule wants.
    params = SessionLabels(labels={**_as_labels(_shaped(message.params, SessionLabels).labels)})
    return Incoming(message, methods.LABELS, params, [], record.direction, record.connection)


def _as_labels(labels: Mapping[str, LabelValue]) -> dict[str, str]:
    try:
        return checked_labels(labels)
    except ValueError as error:
        raise BadRecord("wrong_shape", str(error)) from None


def labels_of(record: Record) -> dict[str, str]:
    """Return the labels that a record carries. Raises BadRecord."""
    return _as_labels(record.labels) if record.labels else {}


def _checked_value(record: Record, settings: Settings) -> bytes:
    if record.defect:
        raise BadRecord(record.defect.reason, record.defect.detail)
    if (value := record.value) is None:
        raise BadRecord("null_value", "the record has no value")
    if (size := len(value)) > settings.max_record_bytes:
        raise BadRecord("too_large", f"{size} bytes is past the limit of {settings.max_record_bytes}")
    if size > ALWAYS_WITHIN_BYTES and (too_much := excess(value)):
        raise BadRecord("too_many_items", too_much)
    if record.connection is not None and not has_usable_headers(record):
        raise BadRecord("wrong_shape", f"a connection has at most {MAX_ID_LENGTH} characters, and a sequence 63 bits")
    return value


def is_session_id(name: str) -> bool:
    is_short = len(name) <= MAX_ID_LENGTH or len(requested_id(name)) <= MAX_ID_LENGTH
    return is_short and not name.startswith(RESERVED_SESSIONS)


def has_usable_headers(record: Record) -> bool:
    return len(record.connection or "") <= MAX_ID_LENGTH and 0 <= (record.sequence or 0) < MAX_SEQUENCE


def _shaped(value: Any, shape: type[Shaped]) -> Shaped:
    try:
        return msgspec.convert(value, shape)
    except msgspec.ValidationError as error:
        raise BadRecord("wrong_shape", f"{shape.__name__}: {error}") from None


def _read_reply(record: Record, message: Message, fields: dict[str, Any]) -> Incoming:
    if "id" not in fields or not ("result" in fields or "error" in fields):
        raise BadRecord("wrong_shape", "a message needs a `method`, or an `id` and a `result` or `error`")
    result = message.result
    opens_thread = type(result) is dict and "thread" in result and "model" in result and record.direction != "client"
    is_sample = type(result) is dict and "sourceTurnId" in result and record.direction != "client"
    params = _shaped(result, ThreadOpened) if opens_thread else _shaped(result, Sampled) if is_sample else None
    return Incoming(message, REPLY, params, [], record.direction, record.connection)


def _copies(params: Any, record_size: int) -> list[IncomingItem]:
    if type(params) is RawItem or type(params) is HarnessItem:
        return [IncomingItem(params.item, record_size)]
    return [IncomingItem(item) for item in params.items or ()]


def _check_events_fit(incoming: Incoming, record_size: int, limit: int) -> None:
    if isinstance(incoming.params, AnyActivity):
        needed = record_size + _GROWTH_PER_ID * _count_ids(incoming.params)
    elif isinstance(incoming.params, Compacted):
        needed = 0
        if record_size + 4 * _GROWTH_PER_ID * len(incoming.copies) + _EVENT_HEADROOM > limit:
            incoming.params.items = None  # The compaction is still known to have happened.
    elif incoming.copies:
        needed = max(len(jsontext.encode(copy.item)) for copy in incoming.copies)
    else:
        needed = record_size if incoming.method in (methods.TOOL_RESULT, methods.CHUNK) else 0
    if needed + _EVENT_HEADROOM > limit:
        raise BadRecord("output_too_large", f"an event of about {needed} bytes does not fit the topics' {limit}")


def _count_ids(activity: AnyActivity) -> int:
    shown = [activity.item, *((activity.turn and activity.turn.items) or ())]
    count = _IDS_OUTSIDE_LISTS
    for view in filter(None, shown):
        cited = view.memory_citation and view.memory_citation.thread_ids
        lists = (view.receiver_thread_ids, view.agents_states, view.fragments, cited)
        count += _IDS_OUTSIDE_LISTS + sum(len(ids) for ids in lists if ids)
    return count


_ANYWHERE = frozenset(
    {
        methods.RAW_RESPONSE,
        methods.TOKEN_USAGE,
        methods.SETTINGS_UPDATED,
        methods.MODEL_REROUTED,
        methods.SAMPLE,
        methods.SERVICE_TIERS,
    }
)
_IN_ORDER = frozenset({methods.RAW_ITEM, methods.HARNESS_ITEM, methods.SNAPSHOT})


def order_sensitivity(incoming: Incoming) -> OrderSensitivity:
    method, params = incoming.method, incoming.params
    if not methods.is_link(method):
        return OrderSensitivity.NO_LINK
    if method in _ANYWHERE or method == methods.REQUEST_RESOLVED:
        return OrderSensitivity.ANYWHERE
    if not isinstance(params, AnyActivity) or method == methods.TURN_STARTED or methods.is_hook(method):
        return OrderSensitivity.IN_ORDER if method in _IN_ORDER else OrderSensitivity.AT_ONCE
    view = params.item
    is_plain = view is None or (view.type in views.OF_RAW_ITEMS and not view.receiver_thread_ids)
    return OrderSensitivity.ANYWHERE if is_plain else OrderSensitivity.AT_ONCE
