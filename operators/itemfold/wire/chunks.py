"""How a rollout's lines travel: in chunks that form a hash chain, with references in place of repeated text.

A thread's log is the lines of its file, after those of any files that it goes on from. Each line has the digest of the
log up to there, so a chunk says what it follows by content, and forks, reverts and rival writers form a tree.
"""

import re
from collections.abc import Container, Iterator, Mapping
from hashlib import blake2b
from typing import Any

from msgspec.json import encode

from itemfold.wire.codex.context import METADATA

START = ""
"""The digest of an empty log."""
SHORTEST_SHARED = 48

PackedLine = list[str]
"""A line's JSON text in pieces. Between two pieces stands the key of the JSON string that belongs there."""

# It passes over the short strings, so that Python sees only the long ones.
_NEXT_LONG_STRING = re.compile(
    rb'(?:[^"]++|"(?:[^"\\]|\\.){0,%d}+")*+("(?:[^"\\]++|\\.)*+")?' % (SHORTEST_SHARED - 1), re.DOTALL
)
_NOT_IN_EVENTS = frozenset({"id", "call_id", METADATA})


def digest_after(before: str, line: bytes) -> str:
    return blake2b(before.encode() + line, digest_size=16).hexdigest()


def key_of(json_string: bytes) -> str:
    return blake2b(json_string, digest_size=12).hexdigest()


def texts_in(item: Any) -> Iterator[bytes]:
    """Yield, as JSON, the strings of an item that a line may refer to."""
    values = [value for key, value in item.items() if key not in _NOT_IN_EVENTS] if type(item) is dict else []
    while values:
        value = values.pop()
        if type(value) is str and len(value) >= SHORTEST_SHARED:
            yield encode(value)
        elif type(value) is list:
            values += value
        elif type(value) is dict:
            values += value.values()


def long_strings(json: bytes) -> Iterator[tuple[int, int]]:
    """Yield where each long string of a valid JSON text begins and ends."""
    return (found.span(1) for found in _NEXT_LONG_STRING.finditer(json) if found[1])


def pack(line: bytes, in_items: Container[str], in_chunk: set[str]) -> PackedLine:
    """Leave out the strings that an item has, or that the chunk has already. Add the others' keys to `in_chunk`."""
    packed, done = list[str](), 0
    for start, end in long_strings(line):
        if (key := key_of(line[start:end])) in in_items or key in in_chunk:
            packed += line[done:start].decode(), key
            done = end
        else:
            in_chunk.add(key)
    return [*packed, line[done:].decode()]


def unpack(packed: PackedLine, texts: dict[str, bytes]) -> bytes:
    """Return the line, and add its own long strings to `texts`. Raises KeyError if it refers to an unknown one."""
    pieces = []
    for index, part in enumerate(packed):
        pieces.append(piece := texts[part] if index % 2 else part.encode())
        if not index % 2:
            texts.update(keyed(piece[start:end] for start, end in long_strings(piece)))
    return b"".join(pieces)


def keyed(json_strings: Iterator[bytes]) -> Mapping[str, bytes]:
    return {key_of(each): each for each in json_strings}
