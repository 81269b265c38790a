"""One thread's rollout, read as it grows."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from pathlib import Path
from typing import Literal

from itemfold.capture.following.digests import Digests
from itemfold.capture.following.recorder import Recorder
from itemfold.capture.owners import Owner
from itemfold.capture.rollouts.files import Home
from itemfold.capture.rollouts.messages import RolloutMessage
from itemfold.capture.rollouts.reader import RolloutReader
from itemfold.capture.sent import CONTENT
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods
from itemfold.wire.codex.context import opening_tag
from itemfold.wire.jsontext import decode_object, encode

Mode = Literal["raw", "undecided", "followed"]
"""Where a thread's items come from: raw events, or its rollout. A server can accept raw events and then send none."""
ReaderOf = Callable[[str | None], RolloutReader | None]

_WANTED = CONTENT | {methods.TURN_COMPLETED, methods.THREAD_STARTED}
"""The messages that are taken from a live thread's rollout. Cuts, models and views come from the wire."""
_LONGEST_HEADER = 64 * 1024 * 1024


class FollowedThread:
    """What the wire and the rollout have each shown of a thread, and the rollout's messages that are not sent yet."""

    def __init__(self, thread_id: str, owner: Owner, mode: Mode, reader_of: ReaderOf, recorder: Recorder) -> None:
        self.id, self.owner, self.mode, self.recorder = thread_id, owner, mode, recorder
        self._reader_of = reader_of
        self.has_rollout: bool | None = None
        """None until a reply names its file, or the file is found."""
        self.is_loaded = True
        self.is_closed = False
        """Its session was closed, and it has not gone on since."""
        self.is_announced = False
        self.may_inherit = False
        """It is a sub-agent whose first turn is still to come."""
        self.has_reviewers = False
        self.turn: str | None = None
        """The turn that is running, as the wire has it."""
        self.is_reviewing = False
        self.seen_live: set[str] = {""}
        """The turns that the wire has begun, or that a catch-up has covered."""
        self.reader: RolloutReader | None = None
        self.digests = Digests()
        self._in_rollout: Counter[str] = Counter()
        self._on_wire: Counter[str] = Counter()
        """What each side has had of the running turn: calls by id, prompts, compactions and its end."""
        self._next_file: tuple[Home, Path] | None = None
        self._pending: deque[RolloutMessage] = deque()
        self._last_item: RolloutMessage | None = None

    def move_to(self, home: Home, path: Path) -> None:
        """Go on in this file, which is the thread's first or the one that a revert starts. It need not exist yet."""
        self.release()
        self.has_rollout, self._next_file = True, (home, path)

    def stop_reading(self) -> None:
        self.has_rollout, self.reader, self._next_file = False, None, None

    def read(self) -> None:
        self.open_next_file()
        if self.reader:
            self._keep(self.reader.read())

    def release(self) -> None:
        """Read on, and keep nothing back to see what follows it."""
        self.read()
        if self.reader:
            self._keep(self.reader.release())

    def open_next_file(self) -> None:
        if self._next_file is None:
            return
        home, path = self._next_file
        try:
            with path.open("rb") as file:
                if not file.readline(_LONGEST_HEADER).endswith(b"\n"):
                    return
        except FileNotFoundError:
            return
        if (rollout := home.open(path)) is None or rollout.header.id != self.id:
            raise ItemfoldError("the file does not begin with this thread's header")
        self._next_file = None
        self.reader = self.reader or RolloutReader(by="follower", parent=self._reader_of(rollout.header.parent))
        self.reader.add(rollout)
        self.recorder.follow(home, rollout)

    def _keep(self, messages: Iterable[RolloutMessage]) -> None:
        for message in messages:
            method = message.method
            if message.position:
                self._in_rollout[f"{message.position.turn} {message.awaited_as or method}"] += 1
            is_wanted = message.loses_item or (
                method in _WANTED and not (method == methods.THREAD_STARTED and self.is_announced)
            )
            if method == methods.COMPACTED or (is_wanted and self.mode != "raw"):
                self._pending.append(message)
            elif method == methods.RAW_ITEM:
                self._last_item = message

    def abort_note(self, turn: str) -> bytes | None:
        """Return the note that ends an interrupted turn, if it has no id. Codex 0.133 writes it, and never sends it."""
        last, self._last_item = self._last_item, None
        if not (last and last.turn == turn and isinstance(last.body, dict)):
            return None
        item = decode_object(bytes(last.body["params"]["item"]))
        return encode(last.body) if opening_tag(item) == "turn_aborted" and not item.get("id") else None

    def let_past_go(self, turn: str) -> None:
        """Make all that the rollout has before this turn due, since the wire will never show it."""
        self.read()
        earlier = takewhile(lambda message: message.turn != turn, self._pending)
        self.seen_live.update(message.turn for message in earlier if message.turn)

    def note_raw_item(self) -> None:
        self.mode = "raw"
        self._pending = deque(message for message in self._pending if message.method == methods.COMPACTED)

    def wait_for(self, turn: str, name: str, seconds: float, *, is_another: bool = True) -> Iterator[None]:
        """Yield until the rollout has what the wire has just shown. Codex writes its file in the background."""
        key, deadline = f"{turn} {name}", time.monotonic() + seconds
        self._on_wire[key] += is_another or not self._on_wire[key]
        self.read()
        while self._in_rollout[key] < self._on_wire[key] and time.monotonic() < deadline:
            yield
            self.read()

    def end_turn(self, turn: str) -> None:
        self.turn, self.is_reviewing = None, False
        self._on_wire.clear()
        self._in_rollout = Counter({key: n for key, n in self._in_rollout.items() if not key.startswith(f"{turn} ")})

    def take(self, *, everything: bool = False) -> list[RolloutMessage]:
        """Return the messages that are due. The file can be ahead, so a turn waits until the wire has begun it."""
        pending, count = self._pending, len(self._pending)
        while count and not everything and not self._is_due(pending[count - 1], count):
            count -= 1
        return [pending.popleft() for _ in range(count)]

    def _is_due(self, message: RolloutMessage, count: int) -> bool:
        return message.position.turn in self.seen_live if message.position else count == 1
