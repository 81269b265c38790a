"""Reading events that a later version wrote. It may have more types, and more reasons, than this one knows."""

from typing import Any, Generic, TypeVar

import msgspec
from msgspec import inspect

from itemfold.wire.events import SessionEvent
from itemfold.wire.jsontext import decode_object

Known = TypeVar("Known")


class UnknownEvent(SessionEvent, tag="unknown", kw_only=True):
    """An event of a type that a later release added. It has only the fields that every event has."""


class TolerantDecoder(Generic[Known]):
    """Raises ValueError or RecursionError for what no version would write."""

    def __init__(self, events: Any) -> None:
        # Raw keeps the spelling of a number such as 1.10.
        self._strict = msgspec.json.Decoder(events, float_hook=msgspec.Raw).decode
        info = inspect.type_info(events)
        members = info.types if isinstance(info, inspect.UnionType) else (info,)
        self._types = {member.tag: member for member in members if isinstance(member, inspect.StructType)}

    def decode(self, value: bytes) -> Known | UnknownEvent:
        try:
            event: Known = self._strict(value)
        except msgspec.ValidationError:
            return self._from_later_version(decode_object(value))
        return event

    def _from_later_version(self, fields: dict[str, Any]) -> Known | UnknownEvent:
        name = fields.get("type")
        if type(name) is not str:
            raise ValueError("it has no type")
        if name not in self._types:
            # Like a dead letter, it may have no session.
            return msgspec.convert(fields | {"type": "unknown", "session": fields.get("session") or ""}, UnknownEvent)
        words = {}
        for field in self._types[name].fields:
            word = fields.get(field.encode_name)
            if isinstance(field.type, inspect.LiteralType) and field.name != "v" and type(word) is str:
                words[field.name], fields[field.encode_name] = word, field.type.values[0]
        event: Known = self._strict(msgspec.json.encode(fields))
        for attribute, word in words.items():
            setattr(event, attribute, word)
        return event
