"""Which epochs under one requested session id are one owner's conversation."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from itemfold.wire.labels import conflicting_key, names_the_owner


class EpochOwner(NamedTuple):
    """What shows whose an epoch is."""

    epoch: str
    session: str
    first_labels: Mapping[str, str]
    labels: Mapping[str, str]
    is_closed: bool


def conversations(epochs: Iterable[EpochOwner], threads_of: Callable[[str], Collection[str]]) -> list[list[EpochOwner]]:
    """Group epochs, oldest first, by the rule with which an open session takes a thread in."""
    found: list[list[EpochOwner]] = []
    for epoch in epochs:
        if own := next((past for past in reversed(found) if _goes_on_with(past, epoch, threads_of)), None):
            own.append(epoch)
        else:
            found.append([epoch])
    return found


def _goes_on_with(past: list[EpochOwner], epoch: EpochOwner, threads_of: Callable[[str], Collection[str]]) -> bool:
    if past[-1].session != epoch.session and not past[-1].is_closed:
        return False  # The operator is keeping them apart.
    if any(conflicting_key(epoch.labels, each.labels) for each in past):
        return False
    first = next((each.first_labels for each in past if each.first_labels), {})
    known = {key: value for each in past for key, value in each.labels.items()}
    if names_the_owner(epoch.labels, first, known) or (first and names_the_owner(epoch.first_labels, first, known)):
        return True
    threads = set(threads_of(epoch.epoch))
    return any(not threads.isdisjoint(threads_of(each.epoch)) for each in past)
