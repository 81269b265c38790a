"""Publishing what a thread did before this tap saw it, less what its session has been sent already."""

from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from msgspec.json import encode

from itemfold.capture.following.digests import Digests
from itemfold.capture.following.recorder import Recorder
from itemfold.capture.rollouts.files import Rollout
from itemfold.capture.rollouts.messages import RolloutMessage
from itemfold.capture.rollouts.reader import RolloutReader
from itemfold.capture.sent import SentBefore, SentMark
from itemfold.capture.traffic import Selected
from itemfold.wire.codex import methods

MESSAGES_A_STEP = 1000
"""How many messages of the past go out before other threads get a turn."""

Select = Callable[[Digests, RolloutMessage], Selected | None]


class Restored(NamedTuple):
    """What a restore has shown that a thread's session has: the items through a turn, and the log up to a digest."""

    turn: str | None
    digest: str
    shown_at: float


class CatchUp:
    """Reads a thread's files from their start, with those of any ancestors that are given."""

    def __init__(
        self,
        rollouts: list[Rollout],
        thread: str,
        select: Select,
        recorders: Mapping[str, Recorder],
        *,
        has_ended: bool,
    ) -> None:
        """With `has_ended`, a turn that the thread's file leaves open has lost its server, and is interrupted."""
        self._rollouts, self._thread, self._select, self._has_ended = rollouts, thread, select, has_ended
        self._recorders = recorders
        self.threads = list(dict.fromkeys(rollout.header.id for rollout in reversed(rollouts)))
        """Ancestors first."""
        self.turns: set[str] = set()
        self.reader, self.digests = RolloutReader(), Digests()

    def news(self, sent: SentBefore, restored: Mapping[str, Restored]) -> Iterator[Selected | None]:
        """Yield what follows the part that each thread was sent, or all if a thread's files do not lead there."""
        turns = {thread: restored[thread].turn for thread in self.threads if thread in restored}
        behind = {thread for thread in self.threads if turns.get(thread) or thread in sent.digests}
        log_ends = {thread: self._recorders[thread].turn_ends() for thread in behind}
        skips: dict[str, tuple[Selected, str | None]] = {}
        waiting: list[Selected] = []
        for count, (message, selected, mark) in enumerate(self._read(Digests(sent.since)), 1):
            thread, turn = message.thread, message.turn
            if thread not in behind:
                waiting.append(selected)
            elif message.method == methods.TURN_COMPLETED:
                log_end = log_ends[thread].get(turn)
                mark = mark.with_log(log_end) if mark and log_end else None
                is_sent = mark is not None and mark.digest == sent.digests.get(thread)
                if turn == turns[thread] if turns.get(thread) else is_sent:
                    behind.remove(thread)
                    skips[thread] = _skipped_up_to(message, mark if is_sent else None), log_end if is_sent else None
            if not behind:
                for skipped in filter(skips.__contains__, self.threads):
                    notice, log_end = skips.pop(skipped)
                    self._recorders[skipped].skip_through(log_end)
                    yield notice
                yield from waiting
                waiting = []
            if count % MESSAGES_A_STEP == 0:
                yield None
        if behind:
            yield from self.news(SentBefore(since=sent.since), {t: r._replace(turn=None) for t, r in restored.items()})
            return
        for thread in self.threads:
            self._recorders[thread].skip_through(restored[thread].digest if thread in restored else None)
            yield from self._recorders[thread].chunks(everything=True)

    def from_turn(self, turn: str) -> Iterator[Selected]:
        """Yield this turn and what follows it."""
        has_begun, recorder = False, self._recorders[self._thread]
        for message, selected, _ in self._read(Digests(), keeps_marks=False):
            if has_begun := has_begun or message.turn == turn:
                yield selected
        earlier = [digest for ended, digest in recorder.turn_ends().items() if ended != turn]
        recorder.skip_through(earlier[-1] if earlier else None)
        yield from recorder.chunks(everything=True)

    def _read(
        self, digests: Digests, *, keeps_marks: bool = True
    ) -> Iterator[tuple[RolloutMessage, Selected, SentMark | None]]:
        self.reader, self.digests = RolloutReader(self._rollouts, "catch_up"), digests
        ending = self.reader.interrupt(self._thread) if self._has_ended else ()
        for message in chain(self.reader.read(finish=True), ending):
            if message.position:
                self.turns.add(message.position.turn)
            if selected := self._select(digests, message):
                mark = selected.mark = selected.mark if keeps_marks else None
                self._recorders[message.thread].note(selected, message.turn)
                yield message, selected, mark


def _skipped_up_to(end: RolloutMessage, mark: SentMark | None) -> Selected:
    """Make the message that tells the operator how much of a thread the server has loaded without its being sent."""
    assert end.position
    at = {"by": "catch_up", "turn": end.position.turn, "run": end.position.run, "index": end.position.index}
    at |= {"abridged": True} if end.position.abridged else {}
    value = encode({"method": methods.CAUGHT_UP, "params": {"threadId": end.thread}, "rollout": at})
    return Selected("server", value, methods.CAUGHT_UP, end.thread, mark=mark)
