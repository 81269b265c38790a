"""Checks that aiokafka still has each method that itemfold overrides."""

from typing import TypeVar

from itemfold.errors import ItemfoldError

Subclass = TypeVar("Subclass", bound=type)


def checked_overrides(subclass: Subclass) -> Subclass:
    """Check that each method overrides one of the base class.

    A method that aiokafka no longer has, or no longer calls by that name, would silently do nothing.
    """
    (base,) = subclass.__bases__
    replaced = [name for name, value in vars(subclass).items() if callable(value) or isinstance(value, property)]
    if gone := [name for name in replaced if not hasattr(base, name)]:
        raise ItemfoldError(
            f"this aiokafka has no {base.__name__}.{gone[0]}. Install the version that itemfold asks for"
        )
    return subclass
