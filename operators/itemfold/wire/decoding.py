"""Reading back the events that caches and tables are made of."""

from typing import Literal

from itemfold.wire.events import Activity, IdentitiesEvent, ItemsEvent, SessionEvent
from itemfold.wire.tolerant import TolerantDecoder

CachedTopic = Literal["items", "identities", "activity"]
CACHED_TOPICS: tuple[CachedTopic, ...] = ("items", "identities")

WITH_ACTIVITY: tuple[CachedTopic, ...] = (*CACHED_TOPICS, "activity")
_DECODERS: dict[str, TolerantDecoder[SessionEvent]] = {
    "items": TolerantDecoder(ItemsEvent),
    "identities": TolerantDecoder(IdentitiesEvent),
    "activity": TolerantDecoder(Activity),
}


class Unreadable(Exception):
    """These bytes are no event of any version. The message may quote them, so it is not for logs."""


def decode_event(topic: CachedTopic, value: bytes) -> SessionEvent:
    try:
        event: SessionEvent = _DECODERS[topic].decode(value)
    except (ValueError, RecursionError) as error:
        raise Unreadable(str(error)) from None
    numbers = (event.seq, getattr(event, "position", None), getattr(event, "parent_position", None))
    if not (event.epoch and event.epoch.isprintable() and all(0 <= number < 2**62 for number in numbers if number)):
        raise Unreadable("it has no epoch, or a seq or position out of range")
    if event.time_ms and abs(event.time_ms) >= 2**62:
        event.time_ms = None
    return event
