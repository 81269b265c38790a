"""How epochs and public ids are derived. Test vectors freeze this: the same input never gets other ids."""

from hashlib import sha256

from itemfold.wire.jsontext import encode
from itemfold.wire.records import Record

_VARIANT = dict(zip("0123456789abcdef", "89ab" * 4, strict=True))


def derive_epoch(namespace: str, session: str, first: Record) -> str:
    place = encode([namespace, session, first.offset, first.timestamp_ms])
    return sha256(place + (first.value or b"")).hexdigest()[:32]


def derive_id(epoch: str, counter: int, names: str) -> str:
    """Return a version 8 UUID.

    The counter alone makes it unique in its epoch. What it names is mixed in as well, so that two inputs that begin
    alike and then part do not give one id to different things.
    """
    h = sha256(f"{epoch} {counter} {names}".encode()).hexdigest()
    return f"{h[:8]}-{h[8:12]}-8{h[13:16]}-{_VARIANT[h[16]]}{h[17:20]}-{h[20:32]}"
