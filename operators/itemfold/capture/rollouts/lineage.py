"""What a thread has of its parent's, so that a fork's repeated turns count once."""

from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct

from itemfold.capture.rollouts.entries import Header

_PART_OF_A_TURN = 2**31
"""More turns than any thread has, so that the operator retracts nothing and marks the cut as unknown."""


class Turn(Struct):
    id: str
    owner: str
    """The thread that ran it."""
    ordinal: int
    prompted: bool = False
    typed: int = 0
    """How many prompts a person typed in it. More than one means that it was steered."""


class Lineage:
    def __init__(self, header: Header, parent: "Lineage | None") -> None:
        self._header = header
        self._parent = parent
        self._turns: dict[str, Turn] = {}
        self._finished: set[str] = set()
        self._item_hashes: set[int] = set()
        self.standing: list[Turn] = []
        """The turns of its history, inherited ones too, less those that were taken back."""
        if parent and header.history_base:
            self.standing = list(parent.standing)
            self.take_back_while(lambda turn: turn.ordinal >= history_end(header))

    def start_turn(self, turn_id: str, ordinal: int) -> bool:
        """Note a turn, and return whether it is the parent's."""
        inherited = self._parent._turns.get(turn_id) if self._parent else None
        self._turns[turn_id] = inherited or Turn(turn_id, self._header.id, ordinal)
        self.standing.append(self._turns[turn_id])
        return inherited is not None

    def note_typed_prompt(self, turn_id: str) -> None:
        self._turns[turn_id].typed += 1

    def finish_turn(self, turn_id: str) -> None:
        self._finished.add(turn_id)

    def note_item(self, item: Raw, turn_id: str | None, *, is_prompt: bool) -> bool:
        """Note an item, and return whether the parent has it.

        A turn that the parent finished is the parent's whole, however another version has respelled its items.
        """
        digest = hash(bytes(item))
        self._item_hashes.add(digest)
        if is_prompt and turn_id:
            self._turns[turn_id].prompted = True
        return bool(self._parent and (turn_id in self._parent._finished or digest in self._parent._item_hashes))

    def take_back_while(self, is_gone: Callable[[Turn], bool]) -> list[Turn]:
        """Remove turns from the end, and return them, latest first."""
        gone = []
        while self.standing and is_gone(self.standing[-1]):
            gone.append(self.standing.pop())
        return gone

    def roll_back(self, prompts: int) -> int:
        """Codex counts only turns with a prompt, which a compaction has not. Return how many turns went."""
        gone = 0
        while prompts > 0 and self.standing:
            if self.standing[-1].typed > prompts:
                return _PART_OF_A_TURN
            turn = self.standing.pop()
            prompts -= max(turn.prompted, turn.typed)
            gone += 1
        return gone + max(prompts, 0)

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
