"""Finding the owner of a family of rollouts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from itemfold.capture.owners import Owner, OwnerError, OwnerFiles, owners_folder


@dataclass(frozen=True)
class OwnerOptions:
    """What the command line says. A remembered owner comes before `session`, and must agree with the rest."""

    session: str | None = None
    sessions: Mapping[str, str] = field(default_factory=dict)
    """By thread."""
    labels: Mapping[str, str] = field(default_factory=dict)
    beside_spool: Path | None = None
    """Where to look besides the home, and to remember what these options decide."""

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
