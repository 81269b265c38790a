"""What a thread has of its parent's, so that a fork's repeated turns count once."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct, field

from itemfold.capture.rollouts.entries import Header

_PART_OF_A_TURN = 2**31
"""More turns than any thread has, so that the operator retracts nothing and marks the cut as unknown."""


class Turn(Struct):
    """A turn, with the pause after it. A thread's opening is one with no id."""

    id: str
    owner: str
    """The thread that ran it."""
    ordinal: int
    run: int = 0
    implied: bool = False
    items: int = 0
    compactions: int = 0
    responses: Counter[tuple[int, ...]] = field(default_factory=Counter)
    prompts: int = 0
    """More than one means that it was steered, or that one was injected."""
    injected: int = 0
    """The prompts in the pause after it."""


class Lineage:
    def __init__(self, header: Header, parent: "Lineage | None") -> None:
        self._header = header
        self._parent = parent
        self._turns: dict[str, Turn] = {}
        self._finished: set[str] = set()
        self._item_hashes: set[int] = set()
        self.opening = Turn("", header.id, 0)
        self.standing: list[Turn] = []
        """The turns of its history, inherited ones too, less those that were taken back."""
        if parent and header.history_base:
            self.standing = list(parent.standing)
            self.take_back_while(lambda turn: turn.ordinal >= history_end(header))

    def start_turn(self, turn_id: str, ordinal: int, *, may_be_inherited: bool, implied: bool) -> Turn:
        """Note a turn. Its owner says whether it is the parent's."""
        turn = self._parent._turns.get(turn_id) if self._parent and may_be_inherited else None
        earlier = self._turns.get(turn_id)
        run = earlier.run + 1 if earlier and earlier.owner == self._header.id else 0
        self._turns[turn_id] = turn = turn or Turn(turn_id, self._header.id, ordinal, run, implied)
        self.standing.append(turn)
        return turn

    def last_turn_id(self) -> str | None:
        """The last standing turn's id: empty if there is none, and None if it is in a file that was not read."""
        if self.standing:
            return self.standing[-1].id
        return None if self._header.history_base and not self._parent else ""

    def latest_own(self) -> Turn:
        return self.standing[-1] if self.standing and self.standing[-1].owner == self._header.id else self.opening

    def finish_turn(self, turn_id: str) -> None:
        self._finished.add(turn_id)

    def note_item(self, item: Raw, turn_id: str | None, *, is_prompt: bool) -> bool:
        """Note an item, and return whether the parent has it.

        A turn that the parent finished is the parent's whole, however another version has respelled its items.
        """
        digest = hash(bytes(item))
        self._item_hashes.add(digest)
        if is_prompt and turn_id is None:
            self.latest_own().injected += 1
        elif is_prompt and turn_id and self._turns[turn_id].owner == self._header.id:
            self._turns[turn_id].prompts += 1
        return bool(self._parent and (turn_id in self._parent._finished or digest in self._parent._item_hashes))

    def take_back_while(self, is_gone: Callable[[Turn], bool]) -> list[Turn]:
        """Remove turns from the end, and return them, latest first."""
        gone = []
        while self.standing and is_gone(self.standing[-1]):
            gone.append(self.standing.pop())
        return gone

    def roll_back(self, prompts: int) -> tuple[int, Turn | None]:
        """Codex counts prompts, and a compaction or a typed command has none.

        Return how many turns went, and the earliest of them if the cut is exactly at its start.
        """
        gone, earliest = 0, None
        while prompts > 0 and self.standing:
            turn = self.standing[-1]
            if turn.injected >= prompts or turn.injected + turn.prompts > prompts:
                return _PART_OF_A_TURN, None
            earliest = self.standing.pop()
            prompts -= turn.injected + turn.prompts
            gone += 1
        is_exact = earliest is not None and prompts <= 0 and earliest.owner == self._header.id
        return gone + max(prompts, 0), earliest if is_exact else None

    def fork_request(self) -> dict[str, Any] | None:
        """The `thread/fork` that gives the standing turns, or None if the thread is no fork of a known one."""
        if self._parent is None or self._header.spawned_by:
            return None
        theirs, source = self._parent.standing, self._parent._header.id
        kept = {turn.id for turn in self.standing}
        if left_out := next((turn for turn in theirs if turn.id not in kept), None):
            return {"threadId": left_out.owner, "beforeTurnId": left_out.id}
        if theirs and theirs[-1].owner == source:
            # The operator may know later turns, from an earlier backfill.
            return {"threadId": source, "lastTurnId": theirs[-1].id}
        return {"threadId": source}

    def predates_thread(self, turn_id: str) -> bool:
        """Whether a fork's turn ran before the fork, even with no parent to ask. UUIDv7s sort by time."""
        thread_id = self._header.id
        return bool(self._header.forked_from_id) and turn_id[14:15] == thread_id[14:15] == "7" and turn_id < thread_id


def history_end(header: Header) -> int:
    return header.history_base.end_ordinal_exclusive if header.history_base else 0
