"""Signed tokens that are limited to a session or to labels. A platform can make its own with any JWT library."""

import time
from typing import Annotated

import jwt
import msgspec

from itemfold.cache.scope import Scope
from itemfold.wire.labels import Labels

ALGORITHM = "HS256"
AUDIENCE = "itemfold"


class _Claims(msgspec.Struct):
    exp: float
    session: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    labels: Labels = {}


def sign(key: str, session: str | None, labels: dict[str, str], seconds: int) -> str:
    limits = {name: limit for name, limit in (("session", session), ("labels", labels)) if limit}
    return jwt.encode({"aud": AUDIENCE, "exp": int(time.time()) + seconds, **limits}, key, ALGORITHM)


def verify(key: str, token: bytes) -> Scope | None:
    """One with no limit is refused: a slip in a platform's code must not open every session."""
    try:
        payload = jwt.decode(token, key, [ALGORITHM], {"verify_iat": False}, audience=AUDIENCE)
        claims = msgspec.json.decode(msgspec.json.encode(payload), type=_Claims)
    except (jwt.InvalidTokenError, ValueError, RecursionError):
        return None
    return Scope(claims.session, claims.labels, claims.exp) if claims.session or claims.labels else None
