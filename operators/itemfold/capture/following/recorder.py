"""Publishing the logs of one server's threads, so that another machine can restore them."""

import time
from collections.abc import Iterator

from itemfold.capture.rollouts.chunking import Chunker, SessionContent
from itemfold.capture.rollouts.files import Home, Rollout
from itemfold.capture.sent import SentMark
from itemfold.capture.traffic import Selected
from itemfold.wire.codex import methods


class Recorder:
    """Gives the chunks of one thread's log. A turn's mark goes with its last chunk, to cover items and lines alike."""

    def __init__(self, thread: str, content: SessionContent) -> None:
        self._thread, self._content = thread, content
        self._chunker: Chunker | None = None
        self._marks: dict[str | None, SentMark] = {}

    def follow(self, home: Home, rollout: Rollout) -> None:
        if not (rollout.header.is_helper or (self._chunker and self._chunker.rollout.path == rollout.path)):
            self._chunker = Chunker(rollout, home.base_of, self._content)

    def note(self, message: Selected, turn: str | None) -> None:
        """Note a message of the thread that its session has or is being sent, and take over its mark."""
        self._content.note(message.method, message.value)
        if message.mark:
            self._marks[turn], message.mark = message.mark, None

    def turn_ends(self) -> dict[str | None, str]:
        """Return the log's digest at the end of each turn."""
        return {line.turn: line.digest for line in self._chunker.turn_ends()} if self._chunker else {}

    def skip_through(self, digest: str | None) -> None:
        if self._chunker and digest:
            self._chunker.skip_through(digest)

    def wait_for_end(self, turn: str, seconds: float) -> Iterator[None]:
        deadline = time.monotonic() + seconds
        while self._chunker and not self._chunker.has_ended(turn) and time.monotonic() < deadline:
            yield

    def chunks(self, *, everything: bool = False, running: str | None = None) -> Iterator[Selected]:
        for value, last in self._chunker.chunks(everything=everything, running=running) if self._chunker else ():
            mark = self._marks.pop(last.turn, None) if last.ends_turn else None
            yield Selected("server", value, methods.CHUNK, self._thread, mark=mark and mark.with_log(last.digest))
        if everything:
            self._marks.clear()
