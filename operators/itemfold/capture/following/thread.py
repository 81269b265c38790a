"""One thread's rollout, read as it grows."""

import time
from collections import Counter, deque
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from itemfold.capture.following.home import Tail
from itemfold.capture.owners import Owner
from itemfold.capture.rollouts.entries import Header, Rollout, read_header
from itemfold.capture.rollouts.lines import Lines
from itemfold.capture.rollouts.outbox import Told
from itemfold.capture.rollouts.translation import Translation
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods

POLL_SECONDS = 0.002

Mode = Literal["raw", "undecided", "followed"]
"""Whether the wire has its items. A server can accept a request for raw events, and then send none."""

_WANTED = frozenset(
    {
        methods.RAW_ITEM,
        methods.RAW_RESPONSE,
        methods.TURN_STARTED,
        methods.TURN_COMPLETED,
        methods.THREAD_STARTED,
        methods.COMPACTED,
    }
)
"""The wire has the rest: cuts, models and views."""


class FollowedThread:
    def __init__(self, thread_id: str, owner: Owner, mode: Mode, parent_of: "ParentOf") -> None:
        self.id, self.owner, self.mode = thread_id, owner, mode
        self._parent_of = parent_of
        self.has_rollout: bool | None = None
        """None until a reply names its file, or the file is found."""
        self.is_loaded = True
        self.is_closed = False
        """Its session was closed, and it has not gone on since."""
        self.is_announced = False
        self.may_inherit = False
        """It is a sub-agent whose first turn is still to come."""
        self.has_helpers = False
        self.turn: str | None = None
        """The turn that is running, as the wire has it."""
        self.is_reviewing = False
        self.heard: set[str] = {""}
        self.read_so_far: Counter[str] = Counter()
        self.shown_so_far: Counter[str] = Counter()
        """What the running turn's file and wire have had: calls by id, prompts, compactions and its end."""
        self.tail: Tail | None = None
        self.translation: Translation | None = None
        self._lines: Lines | None = None
        self._pending: deque[Told] = deque()

    def go_on_from(self, translation: Translation, tail: Tail) -> None:
        """After a catch-up, which has read the file so far."""
        translation.by = "follower"
        self.translation, self.tail, self._lines = translation, tail, Lines(translation.header)

    def move_to(self, path: Path, max_record_bytes: int) -> None:
        """Its first file, or the one that a revert starts."""
        if self.tail is None or self.tail.path != path:
            self.finish()
            self.tail, self._lines = Tail(path, max_record_bytes), None

    def read(self) -> None:
        for numbered in self.tail.lines() if self.tail else ():
            if self._lines is None:
                self._begin_file(read_header(numbered[1]))
            assert self.translation and self._lines
            for line in self._lines.take(numbered):
                self.translation.translate(line)
            self._keep(self.translation.out.take())

    def _begin_file(self, header: Header | None) -> None:
        if header is None or header.id != self.id:
            raise ItemfoldError("the file does not begin with this thread's header")
        if self.translation is None:
            self.translation = Translation(header, self._parent_of(header), set(), "follower")
        self.translation.begin_file(Rollout(header, self.id, tuple))
        self._lines = Lines(header)

    def _keep(self, messages: list[Told]) -> None:
        for told in messages:
            if told.place and (
                name := "end" if told.method == methods.TURN_COMPLETED else told.awaited_as or told.method
            ):
                self.read_so_far[f"{told.place.turn} {name}"] += 1
            is_wanted = told.loses_item or (
                told.method in _WANTED and (told.method, self.is_announced) != (methods.THREAD_STARTED, True)
            )
            if told.method == methods.COMPACTED or (is_wanted and self.mode != "raw"):
                self._pending.append(told)

    def note_raw_item(self) -> None:
        self.mode = "raw"
        self._pending = deque(told for told in self._pending if told.method == methods.COMPACTED)

    def wait_for(self, turn: str, name: str, seconds: float, *, is_another: bool = True) -> None:
        """Codex writes its file in the background, so the wire can be a moment ahead."""
        key, deadline = f"{turn} {name}", time.monotonic() + seconds
        self.shown_so_far[key] += is_another or not self.shown_so_far[key]
        self.read()
        while self.read_so_far[key] < self.shown_so_far[key] and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
            self.read()

    def end_turn(self, turn: str) -> None:
        self.turn, self.is_reviewing = None, False
        self.shown_so_far.clear()
        self.read_so_far = Counter({key: n for key, n in self.read_so_far.items() if not key.startswith(f"{turn} ")})

    def take(self, *, everything: bool = False) -> list[Told]:
        """The file can be ahead too. A turn waits until the wire has begun it, or a later one."""
        pending, count = self._pending, len(self._pending)
        while count and not everything and not self._is_heard(pending[count - 1], count):
            count -= 1
        return [pending.popleft() for _ in range(count)]

    def _is_heard(self, told: Told, count: int) -> bool:
        return told.place.turn in self.heard if told.place else count == 1

    def finish(self) -> None:
        """Nothing more will be written for now, so nothing is kept back to see what follows it."""
        self.read()
        if self.translation and self._lines:
            for line in self._lines.flush():
                self.translation.translate(line)
            self.translation.release()
            self._keep(self.translation.out.take())


ParentOf = Callable[[Header], Translation | None]
