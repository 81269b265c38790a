"""JSON in and out, with numbers kept as they were spelled and every refusal given a cause."""

import gc
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from itemfold.wire.records import DeadLetterReason, Defect

MAX_DEPTH = 200

Decoded = TypeVar("Decoded")

_inside = gc.get_referents
"""The values inside a whole level of lists and dicts, gathered in C."""

_NESTING = frozenset({dict, list})
_SPELLED = frozenset({msgspec.Raw, float})

encode = msgspec.json.Encoder().encode
"""Return an event or an item as JSON bytes. Unlike `json.dumps`, it keeps fractions as they were spelled."""
encode_lines = msgspec.json.Encoder().encode_lines

_SURROGATE_PAIR_OR_ESCAPE = re.compile(rb"\\u[dD][89abAB]..\\u[dD][c-fC-F]..|(\\u[dD][89a-fA-F]..)|\\.")


class BadRecord(Exception):
    def __init__(self, reason: DeadLetterReason, detail: str) -> None:
        super().__init__(detail)
        self.defect = Defect(reason, detail)


def decoder(shape: type[Decoded]) -> Callable[[bytes], Decoded]:
    # A float would lose digits, or overflow. As Raw it is written out exactly as it came.
    return msgspec.json.Decoder(shape, float_hook=msgspec.Raw).decode


decode_object = decoder(dict[str, Any])


def parse(data: bytes) -> dict[str, Any]:
    """Decode a JSON object, or raise BadRecord."""
    try:
        value = decode_object(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _diagnose(data, error) from None
    except RecursionError:
        raise _too_deep() from None
    if len(data) > 2 * MAX_DEPTH and is_too_deep(value):
        raise _too_deep()
    return value


def is_too_deep(value: Any, depth: int = 0) -> bool:
    """Whether a value is nested past the limit. `depth` is how many levels are around the value."""
    level = _inside(*_inside(*_inside(value)))
    depth += 3
    while level and depth < MAX_DEPTH:
        level, depth = _inside(*level), depth + 1
    return bool(level) and not _NESTING.isdisjoint(map(type, level))


def has_spelled_numbers(value: Any) -> bool:
    """Whether a decoded value holds a fraction or an exponent anywhere."""
    level = [value]
    while level:
        if not _SPELLED.isdisjoint(map(type, level)):
            return True
        level = _inside(*level)
    return False


def _too_deep() -> BadRecord:
    return BadRecord("too_deep", f"nested more than {MAX_DEPTH} levels deep")


def _diagnose(data: bytes, error: Exception) -> BadRecord:
    try:
        data.decode()
    except UnicodeDecodeError as invalid:
        return BadRecord("invalid_utf8", f"not UTF-8 at byte {invalid.start}")
    if data.strip() == b"null":
        return BadRecord("null_value", "the message is null")
    if isinstance(error, msgspec.ValidationError):
        return BadRecord("wrong_shape", str(error))
    # msgspec reports some lone surrogates as truncated input.
    for escape in _SURROGATE_PAIR_OR_ESCAPE.finditer(data):
        if escape[1]:
            return BadRecord("lone_surrogate", f"half a surrogate pair at byte {escape.start()}")
    return BadRecord("invalid_json", str(error))
