"""How much one record may hold. A record's time and memory follow its values, not its bytes."""

import re
from contextlib import suppress

from msgspec import Raw, Struct
from msgspec.json import Decoder

MAX_ITEMS = 100_000
MAX_CONTAINERS = 1_200_000
MAX_VALUES = 4_000_000
ALWAYS_WITHIN_BYTES = 2 * MAX_ITEMS

_STRINGS = re.compile(rb'"[^"]*"')
_NO_STRUCTURE = bytes(set(range(256)) - set(b'"{[,'))


class _Params(Struct):
    items: list[Raw] = []


class _WithItems(Struct):
    params: _Params | None = None


_decode_items = Decoder(_WithItems).decode


def excess(value: bytes) -> str | None:
    """Name the limit that a message is past, without building the message."""
    if len(value) <= ALWAYS_WITHIN_BYTES:
        return None
    if _has_too_many_values(value) and _has_too_many_values(_without_strings(value)):
        return f"it has more than {MAX_CONTAINERS:,} objects and lists, or {MAX_VALUES:,} values"
    if value.count(b"{") > MAX_ITEMS:
        with suppress(ValueError, RecursionError):  # Reading it in full names those faults.
            params = _decode_items(value).params
            if params and len(params.items) > MAX_ITEMS:
                return f"it has {len(params.items):,} items, past the limit of {MAX_ITEMS:,}"
    return None


def _has_too_many_values(text: bytes) -> bool:
    return text.count(b"{") + text.count(b"[") > MAX_CONTAINERS or text.count(b",") > MAX_VALUES


def _without_strings(value: bytes) -> bytes:
    """Remove the strings from JSON text. Escapes go first, so that every quote that is left begins or ends a string."""
    plain = value.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_STRUCTURE)
    return _STRINGS.sub(b"", plain.replace(b'""', b""))
