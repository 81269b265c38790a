"""Reads and checks a binding: the `"config": {"itemfold": {...}}` by which a client says whose a thread is."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Raw, Struct

from itemfold.capture.owners import OwnerError
from itemfold.wire.labels import LabelValue, as_text, checked_labels
from itemfold.wire.shapes import MAX_ID_LENGTH

_SHAPE = 'config.itemfold must be an object with only "session" and "labels"'


class Binding(Struct):
    session: str | None = None
    labels: dict[str, str] = {}


class _Given(Struct, forbid_unknown_fields=True):
    session: Any = None
    labels: dict[str, Any] | None = None


class _Params(Struct):
    config: dict[str, Raw] | None = None


def checked_binding(session: object, labels: Mapping[str, LabelValue] | None) -> Binding:
    """Make a binding of a session and labels as a user gave them. Raises OwnerError."""
    try:
        return Binding(session if session is None else checked_session(session), checked_labels(labels or {}))
    except ValueError as error:
        raise OwnerError(f"a label's value is text, a number or a boolean, and {error}") from None


def checked_session(session: object) -> str:
    """Return a session id as text. Raises OwnerError."""
    with suppress(UnicodeEncodeError):
        if isinstance(session, str | int | float) and not isinstance(session, bool):
            text = as_text(session)
            if text.encode() and len(text) <= MAX_ID_LENGTH:
                return text
    raise OwnerError(
        f"a session id must be a number or Unicode text of up to {MAX_ID_LENGTH} characters, and not empty"
    )


def binding_in(params: Raw) -> Binding | None:
    """Return the binding in a request's params, if it has one. Raises OwnerError."""
    config: dict[str, Raw] = {}
    with suppress(msgspec.DecodeError):  # The server refuses such a request.
        config = msgspec.json.decode(params, type=_Params).config or {}
    if any(key.startswith("itemfold.") for key in config):
        raise OwnerError(f"{_SHAPE}, and takes no dotted keys")
    try:
        given = msgspec.json.decode(config.get("itemfold", b"null"), type=_Given | None)
    except (ValueError, RecursionError):
        raise OwnerError(_SHAPE) from None
    return checked_binding(given.session, given.labels) if given else None
