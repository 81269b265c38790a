"""Strings that describe a session, such as its tenant and user."""

from collections.abc import Iterable, Mapping
from typing import Annotated

import msgspec
from msgspec import Meta

from itemfold.wire.codex import methods

MAX_LABELS = 32
RULE = (
    f"there can be {MAX_LABELS} labels, with keys of up to 64 letters, digits and `_./-`,"
    " and values of up to 256 characters"
)

Key = Annotated[str, Meta(min_length=1, max_length=64, pattern=r"^[A-Za-z0-9_./-]+$(?!\n)")]
Labels = Annotated[dict[Key, Annotated[str, Meta(max_length=256)]], Meta(max_length=MAX_LABELS)]
LabelValue = str | int | float | bool
"""As a user may give it. A number or a boolean stands for its JSON text."""


def as_text(value: LabelValue) -> str:
    return msgspec.json.encode(value).decode() if isinstance(value, int | float) else value


def checked_labels(labels: Mapping[str, LabelValue]) -> dict[str, str]:
    """Return the labels with text for values. Raises ValueError."""
    try:
        texts = {key: as_text(value) for key, value in dict(labels).items()}
        checked: dict[str, str] = msgspec.json.decode(msgspec.json.encode(texts), type=Labels)
    except (ValueError, TypeError):
        raise ValueError(RULE) from None
    return checked


def conflicting_key(labels: Mapping[str, str], others: Mapping[str, str]) -> str | None:
    """Return the first key to which the two give different values, which makes them two owners."""
    return next((key for key, value in labels.items() if others.get(key, value) != value), None)


def names_the_owner(labels: Mapping[str, str], first: Mapping[str, str], known: Mapping[str, str]) -> bool:
    """Return whether a newcomer's labels show it to be the owner of a session that began with `first` and has `known`.

    They include the first. They bring a new one only together with all that are known, and those are not none.
    """
    is_within, extends = labels.items() <= known.items(), bool(known) and known.items() <= labels.items()
    return first.items() <= labels.items() and (is_within or extends)


def are_one_owner(labels: Mapping[str, str], others: Mapping[str, str]) -> bool:
    """Return whether the one are the other with labels added. No labels at all are an owner of their own."""
    fewer, more = sorted((labels, others), key=len)
    return names_the_owner(more, fewer, fewer)


def labels_from_pairs(pairs: Iterable[str]) -> dict[str, str]:
    """Parse `KEY=VALUE` pairs. Raises ValueError."""
    labels: dict[str, str] = {}
    for key, is_pair, value in (pair.partition("=") for pair in pairs):
        if not is_pair or labels.setdefault(key, value) != value:
            raise ValueError("give KEY=VALUE, with one value for each key")
    return checked_labels(labels)


def labels_message(labels: dict[str, str]) -> bytes:
    return msgspec.json.encode({"method": methods.LABELS, "params": {"labels": labels}})
