"""What the topics still show of the epochs under some session ids: their owners, their threads and their blobs."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

from msgspec import Struct

from itemfold.blobs.store import digests_in
from itemfold.erasure.targets import Epochs
from itemfold.kafka.connection import Connection
from itemfold.kafka.scanning import scan
from itemfold.wire.conversations import EpochOwner, conversations
from itemfold.wire.decoding import CACHED_TOPICS, WITH_ACTIVITY, Unreadable, decode_event
from itemfold.wire.events import ErasureScope, IdentityAssigned, ResponseMetered, SessionClosed, SessionEvent
from itemfold.wire.session_ids import requested_id

Scopes = Mapping[str, ErasureScope | None]
"""The sessions to erase, each with the owner whose epochs are meant. None means every owner's."""


class Epoch(Struct):
    session: str
    name: str
    is_whole: bool
    """Its first event is still on `items`."""
    first_labels: dict[str, str] = {}
    labels: dict[str, str] = {}
    is_closed: bool = False
    was_erased: bool = False
    threads: set[str] = set()
    blobs: set[str] = set()


async def read_epochs(connection: Connection, sessions: Collection[str], *, with_activity: bool) -> list[Epoch]:
    """Return, oldest first, the epochs of all the sessions that asked for the same ids as these."""
    folders = set(map(requested_id, sessions))
    found: dict[str, dict[str, Epoch]] = defaultdict(dict)
    order = []
    for topic in WITH_ACTIVITY if with_activity else CACHED_TOPICS:
        async for _, record in scan(connection, topic, folders):
            if requested_id((record.key or b"").decode(errors="replace")) not in folders:
                continue
            with suppress(Unreadable):
                event = decode_event(topic, record.value or b"")
                own = found[event.session]
                if event.epoch not in own and not isinstance(event, ResponseMetered):
                    own[event.epoch] = Epoch(event.session, event.epoch, topic == "items" and event.seq == 0)
                    order.append(own[event.epoch])
                if epoch := own.get(event.epoch):
                    epoch.blobs |= digests_in(record.value or b"")
                    _note(epoch, event, own.values() if topic == "items" else ())
    return order


def _note(epoch: Epoch, event: SessionEvent, earlier: Collection[Epoch]) -> None:
    if isinstance(event, IdentityAssigned) and event.kind == "thread" and event.provider_id:
        epoch.threads.add(event.provider_id)
    elif labels := getattr(event, "labels", None):
        epoch.first_labels, epoch.labels = epoch.first_labels or labels, labels
    elif isinstance(event, SessionClosed):
        epoch.is_closed, only = True, event.only
        for other in earlier if event.reason == "erased" else ():
            other.was_erased |= other is epoch or not only or only.covers(other.name, other.labels)


def whole_conversations(epochs: list[Epoch], wanted: Epochs) -> Epochs:
    """Return every epoch of each conversation that has a wanted epoch, also those that lack the labels."""
    by_id: dict[str, list[EpochOwner]] = defaultdict(list)
    # An epoch whose labels may have left the topic could be anyone's, so it is left out.
    for each in (each for each in epochs if (each.is_whole or each.labels) and not each.was_erased):
        owner = EpochOwner(each.name, each.session, each.first_labels, each.labels, each.is_closed)
        by_id[requested_id(each.session)].append(owner)
    threads, found = {each.name: each.threads for each in epochs}, Epochs()
    for group in (group for owners in by_id.values() for group in conversations(owners, threads.__getitem__)):
        for owner in group if any(each.epoch in wanted.get(each.session, ()) for each in group) else ():
            found.setdefault(owner.session, set()).add(owner.epoch)
    return found


def thread_ids(epochs: list[Epoch], scopes: Scopes) -> list[str]:
    """Return Codex's own ids of the threads that are to be erased, which name the rollouts."""
    return sorted({thread for each in epochs if _is_in(scopes, each.session, each.name) for thread in each.threads})


def own_blobs(epochs: list[Epoch], scopes: Scopes, held: Epochs) -> dict[str, set[str] | None]:
    """Find, for each session whose folder another owner uses too, the blobs that only the erased epochs name.

    `held` has the epochs that other places hold. None stands for blobs that the topics can no longer tell apart.
    """
    known = {(each.session, each.name): each for each in epochs}
    own: dict[str, set[str]] = defaultdict(set)
    used: dict[str, set[str]] = defaultdict(set)
    unknown = set()
    for session, name in {*known, *((session, name) for session, names in held.items() for name in names)}:
        epoch, folder = known.get((session, name)), requested_id(session)
        if not (epoch and epoch.was_erased):
            (own if _is_in(scopes, session, name) else used)[folder].update(epoch.blobs if epoch else ())
            if name in held.get(session, ()) and not (epoch and epoch.is_whole):
                unknown.add(folder)
    shared = {session: folder for session in scopes if (folder := requested_id(session)) in used}
    return {session: None if folder in unknown else own[folder] - used[folder] for session, folder in shared.items()}


def _is_in(scopes: Scopes, session: str, epoch: str) -> bool:
    return session in scopes and ((only := scopes[session]) is None or epoch in only.epochs)
