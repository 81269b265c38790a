"""The id that a conversation gets when another owner has the one that it asked for.

It hashes like the id that was asked for, so both are on one partition, however many there are and whoever publishes.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from hashlib import sha256

import msgspec

_MARK = "~label-conflict-"
_SUFFIX = re.compile(rf"{_MARK}([0-9a-f]{{16}})[0-9a-f]{{4,7}}[0-9A-Za-z]{{4}}\Z")

# Kafka's murmur2.
_SEED, _M, _WORD = 0x9747B28C, 0x5BD1E995, 2**32
_M_INVERSE = pow(_M, -1, _WORD)


def diverted_id(session: str, labels: Mapping[str, str]) -> str:
    """Name the session in which the owner of these labels has the conversation that it calls `session`."""
    return _with_equal_hash(session, _MARK + owner_digest(session, labels))


def requested_id(session: str) -> str:
    """Return the id that the session's publishers use, and keep its blobs under. Nearly always that is its own."""
    return _SUFFIX.sub("", session) if _MARK in session else session


def owner_digest(session: str, labels: Mapping[str, str]) -> str:
    return sha256(msgspec.json.encode([session, labels], order="sorted")).hexdigest()[:16]


def owner_digest_in(session: str) -> str | None:
    found = _SUFFIX.search(session)
    return found[1] if found else None


@lru_cache(maxsize=4096)
def partition_hash(session: str) -> int:
    """Return the hash by which Java's producer would choose the session's partition."""
    state = _mix(_SEED ^ len(session.encode()), session.encode())
    state = (state ^ state >> 13) * _M % _WORD
    return (state ^ state >> 15) & 0x7FFFFFFF


@lru_cache(maxsize=4096)
def _with_equal_hash(session: str, suffix: str) -> str:
    """Extend a suffix so that it leaves the hash unchanged.

    The last four bytes undo what the rest do to the hash. About one filler in 300 makes them letters and digits.
    """
    start, wanted = (session + suffix).encode(), _mix(_SEED ^ len(session.encode()), session.encode())
    start += b"0" * (-len(start) % 4)
    state = _mix(_SEED ^ len(start) + 8, start)
    fillers = (b"%04x" % number for number in range(0x10000))
    endings = (filler + _word_that_leads_to(wanted, _mix(state, filler)) for filler in fillers)
    return (start + next(filter(bytes.isalnum, endings))).decode()


def _mix(state: int, data: bytes) -> int:
    """Return the hash before its last step, which keeps equal states equal."""
    whole = len(data) // 4 * 4
    for at in range(0, whole, 4):
        word = int.from_bytes(data[at : at + 4], "little") * _M % _WORD
        state = (state * _M ^ (word ^ word >> 24) * _M) % _WORD
    return (state ^ int.from_bytes(data[whole:], "little")) * _M % _WORD if data[whole:] else state


def _word_that_leads_to(wanted: int, state: int) -> bytes:
    word = (wanted ^ state * _M) * _M_INVERSE % _WORD
    return ((word ^ word >> 24) * _M_INVERSE % _WORD).to_bytes(4, "little")
