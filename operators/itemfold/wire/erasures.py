"""Recognises an erasure on any topic, and says which epochs it is about."""

from typing import NamedTuple

from msgspec import ValidationError, convert

from itemfold.wire.events import CLOSED_METHOD, Activity, ErasureScope, SessionClosed


class Erasure(NamedTuple):
    """An order to delete a session, or one owner's epochs of it.

    Every topic announces an erasure after its own events of that session, so delete on each announcement. Only `items`
    has labels: remember which epochs it erased, and drop their later events from the other topics.
    """

    session: str
    epoch: str
    only: ErasureScope | None

    def covers(self, epoch: str, labels: dict[str, str]) -> bool:
        """Return whether this epoch of the session, which has these labels, is to be deleted."""
        return self.only is None or epoch == self.epoch or self.only.covers(epoch, labels)


def erasure_of(event: object) -> Erasure | None:
    """Return the erasure that an event announces, or None if it announces none."""
    if isinstance(event, SessionClosed) and event.reason == "erased":
        return Erasure(event.session, event.epoch, event.only or None)
    if isinstance(event, Activity) and event.method == CLOSED_METHOD and event.params.get("reason") == "erased":
        try:
            only = convert(event.params.get("only"), ErasureScope | None)
        except ValidationError:
            only = ErasureScope({}, [])  # The announcement on `items` erases the rest.
        return Erasure(event.session, event.epoch, only)
    return None
