"""Backfill: sorting rollouts into families, and reading each into its owner's records."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path

from itemfold.capture.lines import display_name
from itemfold.capture.owners import Owner, OwnerError, OwnerFiles, owners_folder
from itemfold.capture.rollouts.chunking import FamilyChunker
from itemfold.capture.rollouts.copies import distinct_copies
from itemfold.capture.rollouts.files import Rollout
from itemfold.capture.rollouts.messages import RolloutMessage
from itemfold.capture.rollouts.names import name_message
from itemfold.capture.rollouts.reader import Report, RolloutReader
from itemfold.wire.positions import BACKFILL_CONNECTION
from itemfold.wire.records import Record


@dataclass(frozen=True)
class OwnerOptions:
    """The owners that the command line gives. A remembered owner overrides `session`, and must agree with the rest."""

    session: str | None = None
    sessions: Mapping[str, str] = field(default_factory=dict)
    """The session of each thread that `--thread` names."""
    labels: Mapping[str, str] = field(default_factory=dict)
    beside_spool: Path | None = None
    """A further folder of owner files. What these options decide is remembered there."""

    def owner_of(self, threads: Iterable[str], parent: str | None, homes: Iterable[Path]) -> Owner:
        """Return the owner of a family, whose first thread may have a `parent` elsewhere. Raises OwnerError."""
        files = OwnerFiles(filter(None, [self.beside_spool]), [owners_folder(home) for home in homes])
        first, *_ = members = list(threads)
        named = [self.sessions[thread] for thread in members if thread in self.sessions]
        try:
            found = next(filter(None, map(files.find, filter(None, [*members, parent]))), None)
            root, known = found or (first, Owner(next(iter(named), self.session or first)))
            owner = known.confirmed(None, self.labels)
            for session in named if found else ():
                owner.confirmed(session, {})
            if owner != known or (not found and (named or self.session)):
                owner = files.remember(root, root, owner).confirmed(next(iter(named), None), self.labels)
        except OwnerError as error:
            raise OwnerError(f"left out the thread {first} and its family: {error}") from None
        return owner


@dataclass
class Family:
    """The files of a thread and of all that were forked or spawned from it, parents first."""

    rollouts: list[Rollout]

    @property
    def root(self) -> Rollout:
        return self.rollouts[0]

    @property
    def threads(self) -> list[str]:
        return list(dict.fromkeys(rollout.header.id for rollout in self.rollouts))

    def owner(self, options: OwnerOptions) -> Owner:
        """Return the family's owner. Raises OwnerError."""
        homes = dict.fromkeys(rollout.home for rollout in self.rollouts if rollout.home)
        return options.owner_of(self.threads, self.root.header.parent, homes)


def find_families(rollouts: Iterable[Rollout]) -> list[Family]:
    """Group rollouts by their headers alone, oldest family first."""
    files: dict[str, list[Rollout]] = defaultdict(list)
    children: dict[str | None, list[str]] = defaultdict(list)
    for rollout in sorted(rollouts, key=lambda rollout: rollout.key):
        if rollout.header.id not in files:
            children[rollout.header.parent].append(rollout.header.id)
        files[rollout.header.id].append(rollout)
    families = []
    # Threads with no parent among the files, and then any that damaged headers have put in a circle.
    for root in sorted(files, key=lambda thread: files[thread][0].header.parent in files):
        members, family = [root], Family([])
        for thread in members:
            if thread in files:
                family.rollouts += files.pop(thread)
                members += children[thread]
        families += [family] if family.rollouts else []
    return families


def read_families(
    families: Iterable[Family], options: OwnerOptions, report: Report | None, limit: int, *, chunks: bool = False
) -> Iterator[Record]:
    """Yield each family's records. One whose owner the options contradict is left out whole.

    With `chunks`, the lines that a restore needs follow the family's items.
    """
    item_ids: dict[Owner, set[str]] = defaultdict(set)
    for family in families:
        try:
            owner = family.owner(options)
        except OwnerError as error:
            if report is None:
                raise
            report.bad_files.append(str(error))
            continue
        latest, diverged = distinct_copies(family.rollouts)
        # The operator drops what it has had, and puts the turns that only an older copy has on a branch.
        for files in (latest, *diverged):
            chunker = FamilyChunker()
            for message in RolloutReader(files, report=report, item_ids=item_ids[owner]).read(finish=True):
                record = as_record(message, owner, limit)
                if chunks:
                    chunker.content.note(message.method, record.value or b"")
                yield record
            for rollout, chunk in chunker.chunks(files, {}, finish=True) if chunks else ():
                yield aside_record(rollout, chunk.value, owner)
        yield from name_records(family.root, owner)
        if owner.session == family.root.header.id:
            del item_ids[owner]


def name_records(root: Rollout, owner: Owner) -> list[Record]:
    return [aside_record(root, message, owner)] if (message := name_message(root)) else []


def aside_record(rollout: Rollout, value: bytes, owner: Owner) -> Record:
    """Make the record of a message that is about a rollout, and has no position in it."""
    record = owner.record(value)
    record.source, record.line, record.connection = (
        display_name(rollout.path),
        1,
        BACKFILL_CONNECTION + rollout.header.id,
    )
    return record


def as_record(message: RolloutMessage, owner: Owner, limit: int) -> Record:
    """Make a record. It needs no sequence, since the operator knows a message again by its position and content."""
    record = owner.record(message.encoded(limit))
    record.source, record.line, record.direction = message.source, message.line, message.direction
    record.connection, record.defect = BACKFILL_CONNECTION + message.thread, message.defect
    if isinstance(message.body, bytes):  # A line that cannot be read has no position, but is one dead letter too.
        record.connection += f"/{message.line}/{sha256(message.body).hexdigest()[:16]}"
        record.sequence = 0
    return record
