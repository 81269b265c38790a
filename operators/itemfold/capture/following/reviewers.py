"""Finding the rollouts of Codex's reviewers, which have no thread on the wire."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from itemfold.capture.following.thread import FollowedThread, Mode
from itemfold.capture.owners import Owner
from itemfold.capture.rollouts.files import Home


class Reviewers:
    """Finds reviewers' rollouts among the home's new files, by the parent that each one names."""

    def __init__(self, new_thread: Callable[[str, Owner, Mode], FollowedThread]) -> None:
        self._new_thread, self._started = new_thread, time.time()
        self._seen: set[Path] = set()
        self._files: dict[str, dict[Path, tuple[str, bool, int]]] = defaultdict(dict)
        """By parent: each file's thread, whether that is an inline review, and the size at which it was last read."""
        self._open: dict[Path, FollowedThread] = {}

    def with_news(self, home: Home, parent: FollowedThread) -> Iterator[FollowedThread]:
        """Yield the parent's reviewers whose files have grown, for the caller to read.

        Codex goes on using its latest automatic reviewer. Others are released, and read afresh if they do go on.
        """
        self._find(home)
        files = self._files.get(parent.id, {})
        latest = next((path for path, (_, is_inline, _) in reversed(files.items()) if not is_inline), None)
        for path, (thread, is_inline, size) in list(files.items()):
            with suppress(FileNotFoundError):
                if (now := path.stat().st_size) != size:
                    files[path] = thread, is_inline, now
                    if path not in self._open:
                        self._open[path] = self._new_thread(thread, parent.owner, "followed")
                        self._open[path].move_to(home, path)
                    yield self._open[path]
            reviewer = self._open.get(path)
            if path != latest and reviewer and (reviewer.reader is None or reviewer.reader.is_between_turns):
                del self._open[path]

    def release(self, parent: str) -> None:
        for path in self._files.pop(parent, ()):
            self._open.pop(path, None)
            self._seen.discard(path)

    def _find(self, home: Home) -> None:
        for path in home.recent_files():
            with suppress(FileNotFoundError):
                if path not in self._seen and path.stat().st_mtime >= self._started - 1 and (found := home.open(path)):
                    if (header := found.header).spawned_by or not header.is_review:  # Its parent may show later.
                        self._seen.add(path)
                    if header.is_helper and header.spawned_by:
                        self._files[header.spawned_by][path] = header.id, header.is_review, 0
