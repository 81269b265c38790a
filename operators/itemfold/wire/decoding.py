"""Reading back the events of the output topics."""

from typing import Literal, cast

from itemfold.wire.events import (
    Activity,
    DeadLettersEvent,
    Event,
    IdentitiesEvent,
    ItemsEvent,
    ResultsEvent,
    SessionEvent,
    Topic,
)
from itemfold.wire.tolerant import TolerantDecoder

CachedTopic = Literal["items", "identities", "activity"]
CACHED_TOPICS: tuple[CachedTopic, ...] = ("items", "identities")

WITH_ACTIVITY: tuple[CachedTopic, ...] = (*CACHED_TOPICS, "activity")
_DECODERS: dict[str, TolerantDecoder[SessionEvent]] = {
    "items": TolerantDecoder(ItemsEvent),
    "identities": TolerantDecoder(IdentitiesEvent),
    "activity": TolerantDecoder(Activity),
}
_OTHER_DECODERS: dict[str, TolerantDecoder[Event]] = {
    "results": TolerantDecoder(ResultsEvent),
    "dead-letters": TolerantDecoder(DeadLettersEvent),
}


class Unreadable(Exception):
    """These bytes are not an event of any version. The message may quote them, so keep it out of logs."""


def decode_any(topic: Topic, value: bytes) -> Event:
    if topic in _DECODERS:
        return decode_event(cast(CachedTopic, topic), value)
    try:
        return _OTHER_DECODERS[topic].decode(value)
    except (ValueError, RecursionError) as error:
        raise Unreadable(str(error)) from None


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
