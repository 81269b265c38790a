"""What a thread did before this tap saw it, or after a tap last did."""

from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

from itemfold.capture.following.home import Home, Tail
from itemfold.capture.following.old_families import Families
from itemfold.capture.rollouts.entries import Rollout
from itemfold.capture.rollouts.outbox import Told
from itemfold.capture.rollouts.translation import Translation

ToldMessages = Iterator[tuple[Translation, Told]]


class Past:
    """A thread's files and, unless it is wanted `alone`, those of the threads that it was forked from."""

    def __init__(self, home: Home, thread: str, max_record_bytes: int, *, alone: bool = False) -> None:
        files, rollouts, wanted = home.files_by_thread(), list[Rollout](), list[str | None]([thread])
        self._thread = thread
        self.tail: Tail | None = None
        for member in wanted:
            paths: list[Path] = files.get(member, []) if member else []
            found = [rollout for path in paths if (rollout := home.rollout(path))]
            if found and member == thread and paths[-1].name == found[-1].source and paths[-1].suffix == ".jsonl":
                self.tail = Tail(paths[-1], max_record_bytes)
                found[-1].lines = self.tail.lines
            if found and not alone and found[0].header.parent not in wanted:
                wanted.append(found[0].header.parent)
            rollouts += found
        self._families = Families(rollouts, "catch_up")
        self.translation: Translation | None = None

    def tell(self, *, has_ended: bool) -> ToldMessages:
        """`has_ended` says that a turn which the file leaves open has lost its server."""
        for first in self._families.founders():
            yield from self._families.tell(first, set())
            self.translation = self._families.threads.get(self._thread, self.translation)
        if self.translation and has_ended:
            self.translation.end_turn("interrupted")
            yield from ((self.translation, told) for told in self.translation.out.take())

    def tell_from(self, turn: str) -> ToldMessages:
        return dropwhile(lambda each: not each[1].place or each[1].place.turn != turn, self.tell(has_ended=True))
