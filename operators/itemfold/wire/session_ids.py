"""The id that a conversation gets when another owner has the one that it asked for.

It hashes like the id that was asked for, so both are on one partition, however many there are and whoever publishes.
"""

import re
from collections.abc import Mapping
from hashlib import sha256
from itertools import count

import msgspec

_MARK = "~label-conflict-"
_SUFFIX = re.compile(rf"(?:{_MARK}[0-9a-f]{{16,19}}[0-9A-Za-z]{{4}})\Z")
MAX_SUFFIX_LENGTH = len(_MARK) + 23

# Kafka's murmur2.
_SEED, _M, _WORD = 0x9747B28C, 0x5BD1E995, 2**32
_M_INVERSE = pow(_M, -1, _WORD)


def diverted_id(session: str, labels: Mapping[str, str]) -> str:
    """The session in which the owner of these labels has the conversation that it calls `session`."""
    start, wanted = (session + _MARK).encode(), _murmur2_state(session.encode())
    seed = sha256(msgspec.json.encode([session, labels], order="sorted")).digest()
    for attempt in count():  # One ending in 300 is letters and digits.
        body = start + sha256(b"%b%d" % (seed, attempt)).hexdigest()[: 16 + -len(start) % 4].encode()
        ending = _word_that_leads_to(wanted, _murmur2_state(body, len(body) + 4))
        if ending.isalnum():
            return (body + ending).decode()
    raise AssertionError


def requested_id(session: str) -> str:
    """The id that the session's publishers use, and keep its blobs under. For nearly every session, its own."""
    return _SUFFIX.sub("", session) if _MARK in session else session


def _murmur2_state(data: bytes, length: int | None = None) -> int:
    """The hash before its last mixing, which keeps equal states equal. `length` counts bytes that are to follow."""
    state, whole = _SEED ^ (length or len(data)), len(data) // 4 * 4
    for at in range(0, whole, 4):
        word = int.from_bytes(data[at : at + 4], "little") * _M % _WORD
        state = (state * _M ^ (word ^ word >> 24) * _M) % _WORD
    return (state ^ int.from_bytes(data[whole:], "little")) * _M % _WORD if data[whole:] else state


def _word_that_leads_to(wanted: int, state: int) -> bytes:
    word = (wanted ^ state * _M) * _M_INVERSE % _WORD
    return ((word ^ word >> 24) * _M_INVERSE % _WORD).to_bytes(4, "little")
