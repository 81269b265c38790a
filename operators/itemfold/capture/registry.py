"""The owners of one server's threads. A family of threads has one owner, which outlives the process."""

import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from itemfold.capture.bindings import Binding
from itemfold.capture.holding import in_background
from itemfold.capture.owners import Owner, OwnerError, OwnerFiles, owners_folder
from itemfold.capture.rollouts.files import FOLDERS, Home, default_home, find_rollouts, thread_named_by
from itemfold.wire.labels import are_one_owner, conflicting_key, names_the_owner

PRUNE_SECONDS = 7 * 86_400


class Registry:
    """Finds, checks and remembers the owner of each thread."""

    def __init__(self, session: str | None, labels: dict[str, str], beside_spool: Path | None, limit: int) -> None:
        """Prepare to give `labels` to every thread, and `session` to those that are bound to no other."""
        self._session, self._labels, self._limit = session, labels, limit
        self._folders = [beside_spool] if beside_spool else []
        # A client may send its first requests before the server has named its home.
        self._files = OwnerFiles(self._folders, [owners_folder(default_home())])
        self._home: Home | None = None
        self._roots: dict[str, str] = {}
        self._owners: dict[str, Owner] = {}
        """The owner of each family, by the family's first thread."""
        self._closed: set[str] = set()
        """The roots whose sessions were closed, and have had nothing since."""
        self._stated: dict[str, dict[str, str]] = {}
        """Labels that the harness gave a session before it had a thread."""

    def note_home(self, folder: Path) -> None:
        self._home = Home(folder, self._limit)
        self._files = OwnerFiles([owners_folder(folder)] * self._home.is_visible() + self._folders)
        with suppress(OSError):
            if not (stamp := owners_folder(folder) / "pruned").exists():
                stamp.touch(0o600)
            elif time.time() - stamp.stat().st_mtime > PRUNE_SECONDS and self._home.is_visible():
                stamp.touch()
                in_background(lambda: self._prune(folder))

    def _prune(self, home: Path) -> None:
        rollouts = find_rollouts(*(home / name for name in FOLDERS))
        # With no rollout at all, their folder may only be unmounted.
        if living := {thread_named_by(path.name) or "" for path in rollouts}:
            self._files.prune(living)

    def owner_of(self, thread: str | None) -> Owner | None:
        root = self._roots.get(thread or "")
        return self._owners[root] if root else None

    def all_owners(self) -> set[Owner]:
        return set(self._owners.values())

    def new_owner(self, root: str, binding: Binding | None = None) -> Owner:
        """Return the owner for a family that has none. Raises OwnerError if the binding cannot be honoured."""
        binding = binding or Binding()
        owner = Owner.of(binding.session or self._session or root, self._wanted_labels(binding))
        stated = self._stated.get(owner.session, {})
        return owner.confirmed(None, stated) if names_the_owner(owner.labels, {}, stated) else owner

    def _wanted_labels(self, binding: Binding) -> dict[str, str]:
        if key := conflicting_key(binding.labels, self._labels):
            raise OwnerError(f"the binding and the tap give different values for the label `{key}`")
        return Owner.of("", self._labels).confirmed(None, binding.labels).labels

    def bind(self, source: str | None, binding: Binding | None) -> None:
        """Check a request that starts a thread, or resumes or forks `source`. Raises OwnerError."""
        binding = binding or Binding()
        labels = self._wanted_labels(binding)
        if source is None:
            return
        found = self._files.find(source)
        if found is None and source in self._roots:
            root = self._roots[source]
            self._owners[root] = self._owners[root].confirmed(binding.session, labels)
            return
        lineage = [] if found else self._lineage(source)
        found = found or next(filter(None, map(self._find, lineage)), None)
        root = found[0] if found else lineage[-1] if lineage else source
        owner = found[1].confirmed(binding.session, labels) if found else self.new_owner(root, binding)
        if found or lineage:  # Otherwise there may be no such thread, and only the reply will show.
            owner = self._files.remember(root, root, owner).confirmed(binding.session, labels)
        if found or lineage or binding != Binding():
            self._roots[source], self._owners[root] = root, owner

    def _find(self, thread: str) -> tuple[str, Owner] | None:
        root = self._roots.get(thread)
        return (root, self._owners[root]) if root else self._files.find(thread)

    def _lineage(self, thread: str, *, recent: bool = False) -> list[str]:
        with suppress(OSError):
            return self._home.lineage(thread, recent=recent) if self._home else []
        return []

    def look_up(self, thread: str, *, recent: bool = False) -> Owner | None:
        """Find the owner of a thread that no reply has opened. With `recent`, only today's rollouts are searched."""
        with suppress(OwnerError):
            if thread not in self._roots and (
                found := self._files.find(thread)
                or next(filter(None, map(self._find, self._lineage(thread, recent=recent))), None)
            ):
                self._owners.setdefault(*found)
                self._roots[thread] = found[0]
                self.remember(thread)
        return self.owner_of(thread)

    def is_in_the_home(self, thread: str) -> bool:
        return bool(self._lineage(thread))

    def add(self, thread: str, parent: str | None, binding: Binding | None = None) -> None:
        """Take in a new thread, which belongs with its parent if it has one."""
        root = self._roots.setdefault(thread, self._roots.get(parent or "") or parent or thread)
        self._roots.setdefault(root, root)
        if root not in self._owners:
            self._owners[root] = self.new_owner(root, binding)

    def remember(self, thread: str) -> None:
        root = self._roots[thread]
        self._owners[root] = self._files.remember(root, root, self._owners[root])
        if thread != root:
            self._files.remember(thread, root, self._owners[root])

    def note_activity(self, thread: str) -> None:
        self._closed.discard(self._roots.get(thread, ""))

    def for_harness(self, session: str, thread: str | None, *, may_be_closed: bool = True) -> Owner:
        """Return the owner that a harness means by a session's id. Raises OwnerError if that is not clear."""
        if thread and (owner := self.look_up(thread)):
            return owner.confirmed(session, {})
        roots = [root for root, owner in self._owners.items() if owner.session == session]
        closed = roots if may_be_closed and session not in self._stated else []
        roots = [root for root in roots if root not in self._closed] or closed
        owner = self.new_owner(session, Binding(session))
        owner = max((self._owners[root] for root in roots), key=lambda each: len(each.pairs), default=owner)
        if not all(are_one_owner(owner.labels, self._owners[root].labels) for root in roots):
            raise OwnerError("several owners use this session id: pass the thread_id of one of its threads")
        return owner

    def add_labels(self, owner: Owner, labels: Mapping[str, str], thread: str | None) -> Owner:
        """Label this thread's family, and every other in the owner's open session. Raises OwnerError."""
        roots, owner = self._roots_of(owner), owner.confirmed(None, labels)
        for root in roots - (self._closed - {self._roots.get(thread or "")}):
            self._owners[root] = self._files.remember(root, root, self._owners[root].confirmed(None, owner.labels))
        self._stated[owner.session] = owner.labels
        return owner

    def close(self, owner: Owner) -> set[str]:
        """Note that the owner's session is closed, and return its threads."""
        roots = self._roots_of(owner)
        self._closed |= roots
        self._stated.pop(owner.session, None)
        return {thread for thread, root in self._roots.items() if root in roots}

    def _roots_of(self, owner: Owner) -> set[str]:
        return {
            root
            for root, other in self._owners.items()
            if owner.session == other.session and are_one_owner(owner.labels, other.labels)
        }
