"""One arrival of an item: checked, sorted into its kind, and ready to compare."""

import re
from collections.abc import Callable
from enum import IntEnum
from typing import Any
from zlib import crc32

from itemfold.core.item.digest import Content, digest_of, encode_sorted
from itemfold.wire.codex.context import METADATA, text_of
from itemfold.wire.jsontext import BadRecord
from itemfold.wire.references import LONG, PREFIX, as_with_blobs
from itemfold.wire.repairs import is_aborted_output
from itemfold.wire.shapes import MAX_ID_LENGTH, Item

_MINTED = re.compile(r"_[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_MINTED_LENGTH = 37
_REFERENCE = PREFIX.encode()


class Kind(IntEnum):
    PLAIN = 0
    USER = 1
    CALL = 2
    OUTPUT = 3


# Reading an enum's member through its class is slow, and the rules do it several times for each record.
PLAIN, USER, CALL, OUTPUT = Kind


def is_issued(item_id: str | None) -> bool:
    """Whether an id came from the provider. One that the server minted (a prefix, `_`, a UUID) proves nothing."""
    if not item_id:
        return False
    return len(item_id) < _MINTED_LENGTH or not _MINTED.match(item_id, len(item_id) - _MINTED_LENGTH)


def ids_conflict(one: str | None, other: str | None) -> bool:
    return one != other and is_issued(one) and is_issued(other)


class IncomingItem:
    """Making one raises BadRecord for a wrong shape. Nothing about it can fail after that."""

    __slots__ = ("_digest", "_size", "call_id", "content", "id", "item", "kind", "type")

    def __init__(self, item: Item, size: int = 0) -> None:
        item_type, item_id, call_id = item.get("type"), item.get("id"), item.get("call_id")
        if type(item_type) is not str:
            raise BadRecord("wrong_shape", "an item needs a `type` that is a string")
        if (
            len(item_type) > MAX_ID_LENGTH
            or (item_id is not None and (type(item_id) is not str or len(item_id) > MAX_ID_LENGTH))
            or (call_id is not None and (type(call_id) is not str or len(call_id) > MAX_ID_LENGTH))
        ):
            raise BadRecord(
                "wrong_shape", f"an item's type, id and call_id are strings of up to {MAX_ID_LENGTH} characters"
            )
        self.item = item
        self.type: str = item_type
        self.id: str | None = item_id
        self.call_id: str | None = call_id
        if call_id is not None:
            self.kind = OUTPUT if item_type.endswith("_output") else CALL
        else:
            self.kind = USER if item_type == "message" and item.get("role") == "user" else PLAIN
        self.content = Content(item)
        self._digest = b""
        self._size = size

    @classmethod
    def of_function_call(cls, name: str, namespace: Any, arguments: Any) -> "IncomingItem":
        text = encode_sorted(arguments).decode()
        return cls({"type": "function_call", "name": name, "namespace": namespace, "arguments": text})

    @property
    def digest(self) -> bytes:
        """A digest that is equal for equal content, whatever the ids, the strippable fields and the use of blobs."""
        if not self._digest:
            encoded, arguments = self.content.encoded(), self.item.get("arguments")
            self._size = self._size or len(encoded)
            is_long = len(encoded) > LONG or (type(arguments) is str and len(arguments) > LONG)
            if is_long or encoded.find(_REFERENCE) >= 0:
                encoded = Content(as_with_blobs(self.item)).encoded()
            self._digest = digest_of(encoded)
        return self._digest

    def use_full_digest(self, is_known: Callable[[bytes], bool]) -> None:
        """Compare by the long strings themselves, if that is how state of format 1 knows the item."""
        if (full := digest_of(self.content.encoded())) != self.digest and is_known(full):
            self._digest = full

    @property
    def size(self) -> int:
        """The size of the record that carried it alone, or else of its content."""
        return self._size or len(self.content.encoded())

    def metadata_checksum(self) -> int:
        metadata = self.item.get(METADATA)
        return crc32(encode_sorted(metadata)) if metadata else 0

    def echo_checksum(self) -> int:
        """Return a checksum of what survives any server's echo, even one that drops the fields it does not know."""
        item = self.item
        if len(text_of(item.get("content") or item.get("encrypted_content"))) > LONG:
            item = as_with_blobs(item)
        if self.type == "message":
            text = f"{item.get('role') == 'user'} {text_of(item.get('content'))}"
            return crc32(text.encode(), self.attachments())
        if self.type == "reasoning":
            return crc32(f"{text_of(item.get('encrypted_content'))} {text_of(item.get('summary'))}".encode())
        return crc32(self.digest)

    def attachments(self) -> int:
        """Return how many parts of a message are not text, such as images."""
        parts = self.item.get("content")
        return len([p for p in parts if type(p) is dict and "text" not in p]) if type(parts) is list else 0

    def instructs(self) -> bool:
        return self.item.get("role") in ("developer", "system")

    def is_repair(self) -> bool:
        """Whether it is an output that the cache made up. None of those has an id of the provider's."""
        return self.kind is OUTPUT and is_aborted_output(self.item) and not is_issued(self.id)

    def is_from_model(self) -> bool:
        if self.type == "message":
            return self.item.get("role") == "assistant"
        return self.kind is CALL or self.type in ("reasoning", "compaction") or self.type.endswith("_call")
