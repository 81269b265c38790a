"""Signed tokens that are limited to a session or to labels. A platform can make its own with any JWT library."""

import time
from typing import Annotated

import jwt
import msgspec
from jwt.types import Options

from itemfold.cache.scope import Scope
from itemfold.wire.labels import LabelValue, as_text, checked_labels

ALGORITHM = "HS256"
AUDIENCE = "itemfold"
EARLY_SECONDS, LATE_SECONDS = 60, 5
"""How long before its `nbf`, and after its `exp`, a token counts, since the platform's clock is not the cache's."""
_UNCHECKED: Options = {"verify_exp": False, "verify_iat": False, "verify_sub": False, "verify_jti": False}


class _Claims(msgspec.Struct):
    exp: float
    session: Annotated[str, msgspec.Meta(min_length=1)] | int | None = None
    labels: dict[str, LabelValue] = {}


def sign(key: str, session: str | None, labels: dict[str, str], seconds: int) -> str:
    limits = {name: limit for name, limit in (("session", session), ("labels", labels)) if limit}
    return jwt.encode({"aud": AUDIENCE, "exp": int(time.time()) + seconds, **limits}, key, ALGORITHM)


def verify(key: str, token: bytes) -> Scope | None:
    """Return what a token opens until it expires, which the caller must check.

    A token with no limit is refused: a slip in a platform's code must not open everything.
    """
    try:
        payload = jwt.decode(token, key, [ALGORITHM], _UNCHECKED, audience=AUDIENCE, leeway=EARLY_SECONDS)
        claims = msgspec.json.decode(msgspec.json.encode(payload), type=_Claims)
        session = None if claims.session is None else as_text(claims.session)
        scope = Scope(session, checked_labels(claims.labels), claims.exp + LATE_SECONDS)
    except (jwt.InvalidTokenError, ValueError, TypeError, RecursionError):
        return None
    return scope if (scope.session or scope.labels) else None
