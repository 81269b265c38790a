"""Publishing what a thread did before this tap saw it, less what its session has been sent already."""

from collections.abc import Callable, Iterator
from itertools import chain

from msgspec.json import encode

from itemfold.capture.following.digests import Digests
from itemfold.capture.rollouts.files import Rollout
from itemfold.capture.rollouts.messages import RolloutMessage
from itemfold.capture.rollouts.reader import RolloutReader
from itemfold.capture.sent import SentBefore
from itemfold.capture.traffic import Selected
from itemfold.wire.codex import methods

MESSAGES_A_STEP = 1000
"""After so many, other threads get a turn."""

Select = Callable[[Digests, RolloutMessage], Selected | None]


class CatchUp:
    """Reads a thread's files from their start, with those of any ancestors that are given."""

    def __init__(self, rollouts: list[Rollout], thread: str, select: Select, *, has_ended: bool) -> None:
        """`has_ended` says that a turn which the thread's file leaves open has lost its server."""
        self._rollouts, self._thread, self._select, self._has_ended = rollouts, thread, select, has_ended
        self.threads = list(dict.fromkeys(rollout.header.id for rollout in reversed(rollouts)))
        """Ancestors first."""
        self.turns: set[str] = set()
        self.reader, self.digests = RolloutReader(), Digests()

    def news(self, sent: SentBefore) -> Iterator[Selected | None]:
        """Yield what follows each thread's digest, or else everything if a thread's files do not lead to its digest."""
        behind = {thread: sent.digests[thread] for thread in self.threads if thread in sent.digests}
        skips: dict[str, Selected] = {}
        waiting: list[Selected] = []
        for count, (message, selected) in enumerate(self._read(Digests(sent.since)), 1):
            if message.thread not in behind:
                waiting.append(selected)
            elif selected.mark and selected.mark.digest == behind[message.thread]:
                del behind[message.thread]
                skips[message.thread] = _skipped_up_to(message, selected)
            if not behind:
                yield from [skips.pop(thread) for thread in self.threads if thread in skips] + waiting
                waiting = []
            if count % MESSAGES_A_STEP == 0:
                yield None
        if behind:
            yield from self.news(SentBefore(since=sent.since))

    def from_turn(self, turn: str) -> Iterator[Selected]:
        """Yield this turn and what follows it."""
        has_begun = False
        for message, selected in self._read(Digests()):
            if has_begun := has_begun or bool(message.position and message.position.turn == turn):
                selected.mark = None
                yield selected

    def _read(self, digests: Digests) -> Iterator[tuple[RolloutMessage, Selected]]:
        self.reader, self.digests = RolloutReader(self._rollouts, "catch_up"), digests
        ending = self.reader.interrupt(self._thread) if self._has_ended else ()
        for message in chain(self.reader.read(finish=True), ending):
            if message.position:
                self.turns.add(message.position.turn)
            if selected := self._select(digests, message):
                yield message, selected


def _skipped_up_to(end: RolloutMessage, selected: Selected) -> Selected:
    """Make the message that tells the operator how much of a thread the server has loaded without its being sent."""
    assert end.position
    at = {"by": "catch_up", "turn": end.position.turn, "run": end.position.run, "index": end.position.index}
    value = encode({"method": methods.CAUGHT_UP, "params": {"threadId": end.thread}, "rollout": at})
    return Selected("server", value, methods.CAUGHT_UP, end.thread, mark=selected.mark)
