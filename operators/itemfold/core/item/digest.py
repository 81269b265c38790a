"""An item's content with its encoding taken away. Stored digests depend on every detail here."""

from contextlib import suppress
from decimal import MAX_EMAX, MAX_PREC, MIN_EMIN, Context
from hashlib import sha256
from typing import Any

import msgspec

from itemfold.wire.codex.context import METADATA
from itemfold.wire.jsontext import MAX_DEPTH, has_spelled_numbers, is_too_deep

_IDENTITY = frozenset({"id", "call_id", METADATA})
_STRIPPED_FROM_ITEMS = ("status", "phase")
_STRIPPED_FROM_PARTS = ("annotations", "logprobs")
_LISTS_OF_PARTS = frozenset({"content", "summary", "output", "tools"})
_EXACT = Context(prec=MAX_PREC, Emax=MAX_EMAX, Emin=MIN_EMIN)

encode_sorted = msgspec.json.Encoder(order="sorted").encode


def digest_of(encoded: bytes) -> bytes:
    return sha256(encoded).digest()[:16]


class Content:
    """`fields` is what two copies must agree on. A later copy may lack any of `strippable`."""

    __slots__ = ("blanks", "fields", "strippable")

    def __init__(self, item: dict[str, Any]) -> None:
        self.fields: dict[str, Any] = {}
        self.strippable: tuple[str, ...] = ()
        self.blanks = 0
        """How many optional fields were null or empty."""
        fields = self.fields
        for key, value in item.items():
            if key in _IDENTITY:
                continue
            if type(value) is str and key not in _STRIPPED_FROM_ITEMS:
                fields[key] = value
            elif value is None or (value == [] and key != "arguments"):
                self.blanks += 1
            elif key in _STRIPPED_FROM_ITEMS:
                self._note_strippable(key, value)
            elif type(value) is list and key in _LISTS_OF_PARTS:
                fields[key] = self._parts(value)
            elif key == "action":
                fields[key] = self._part(value)
            else:
                fields[key] = _tool_data(value)

    def encoded(self) -> bytes:
        arguments = self.fields.get("arguments")
        if type(arguments) is str:
            return encode_sorted(self.fields | {"arguments": _parsed_arguments(arguments)})
        return encode_sorted(self.fields)

    def _parts(self, parts: list[Any]) -> list[Any]:
        cleaned, has_strippable = [], False
        for part in parts:
            cleaned.append(part := self._part(part))
            has_strippable |= type(part) is dict and not part.keys().isdisjoint(_STRIPPED_FROM_PARTS)
        for key in _STRIPPED_FROM_PARTS if has_strippable else ():
            found = [part.pop(key, None) if type(part) is dict else None for part in cleaned]
            if any(found):
                self._note_strippable(key, found)
        return cleaned

    def _part(self, part: Any) -> Any:
        """Normalize a content part.

        A part's own fields are optional. Anything deeper is a tool's data, where a null counts.
        """
        if type(part) is not dict:
            return _tool_data(part)
        cleaned = {}
        for key, value in part.items():
            if type(value) is str:
                cleaned[key] = value
            elif value is None or value == []:
                self.blanks += 1
            else:
                cleaned[key] = _tool_data(value)
        return cleaned

    def _note_strippable(self, key: str, value: Any) -> None:
        if value != "completed":
            value = digest_of(encode_sorted(value)).hex()
        self.strippable += (f"{key}={value}",)


def _plain_number(text: str) -> int | msgspec.Raw:
    """Give a number one spelling: 1.10 is 1.1, and 1e2 is 100."""
    with suppress(ArithmeticError):
        number = _EXACT.create_decimal(text).normalize(_EXACT)
        if number.adjusted() < 64 and number == number.to_integral_value():
            return int(number)
        text = str(number)
    return msgspec.Raw(text)


_decode_data = msgspec.json.Decoder(float_hook=_plain_number).decode


def _tool_data(value: Any) -> Any:
    return _decode_data(encode_sorted(value)) if has_spelled_numbers(value) else value


def _parsed_arguments(text: str) -> dict[str, Any]:
    with suppress(msgspec.DecodeError, RecursionError):
        value = _decode_data(text)
        if len(text) <= 2 * MAX_DEPTH or not is_too_deep(value):
            return {"json": value}
    return {"text": text}
