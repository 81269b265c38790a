"""Which turns a thread's history has, and which of them are its parent's, so that a fork's copies count once."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec import Raw, Struct, field

from itemfold.wire.codex.rollouts import Header, predates
from itemfold.wire.positions import RolloutPosition

_PART_OF_A_TURN = 2**31
"""More turns than any thread has, so that the operator retracts nothing and marks the cut as unknown."""


class RolloutTurn(Struct):
    """A turn, with the pause after it. A thread's opening is one with no id."""

    id: str
    thread: str
    """The thread that ran it."""
    ordinal: int = 0
    run: int = 0
    implied: bool = False
    alias: str | None = None
    model: str | None = None
    is_finished: bool = False
    """Its file has its end, or a later turn."""
    is_abridged: bool = False
    item_ordinals: list[int] = field(default_factory=list)
    compactions: int = 0
    responses: Counter[tuple[int, ...]] = field(default_factory=Counter)
    prompts: int = 0
    """More than one means that it was steered, or that one was injected."""
    injected: int = 0
    """The prompts in the pause after it."""


class Lineage:
    def __init__(self, header: Header, parent: "Lineage | None") -> None:
        self._header, self.parent = header, parent
        self._turns: dict[str, RolloutTurn] = {}
        self._item_hashes: Counter[int] = Counter()
        self._copied_items = 0
        self._sources = parent._with_bases() if parent and not header.history_base else []
        """The files whose lines this one may repeat."""
        self.lacks_parent = bool(header.forked_from_id) and parent is None and not header.history_base
        """Its file repeats lines of its parent that the reader does not have."""
        self.review_id: str | None = None
        """For an inline reviewer, the id of its first turn."""
        self.opening = RolloutTurn("", header.id)
        self.standing: list[RolloutTurn] = []
        """The turns of its history, inherited ones too, less those that were taken back."""
        if parent and header.history_base:
            self.standing = list(parent.standing)
            self.take_back_while(lambda turn: turn.ordinal >= header.history_end)

    def _with_bases(self) -> list["Lineage"]:
        """List this lineage, and the ancestors whose lines its file only points at."""
        found = [self]
        while found[-1]._header.history_base and (parent := found[-1].parent):
            found.append(parent)
        return found

    def start_turn(self, new: RolloutTurn, *, may_be_inherited: bool) -> RolloutTurn:
        """Add a turn, and return it or the parent's turn that it is a copy of."""
        inherited = self._original_of(new.id) if may_be_inherited else None
        if self.standing and (last := self.standing[-1]).thread == self._header.id:
            last.is_finished = not last.implied
        if (earlier := self._turns.get(new.id)) and earlier.thread == new.thread:
            new.run = earlier.run + 1
        self._turns[new.id], self._copied_items = inherited or new, 0 if inherited else self._copied_items
        self.standing.append(inherited or new)
        return inherited or new

    def _original_of(self, turn_id: str) -> RolloutTurn | None:
        known = next((source._turns[turn_id] for source in self._sources if turn_id in source._turns), None)
        if known is None and self._sources and (parent := self._header.spawned_by) and self.predates_thread(turn_id):
            # A sub-agent's copy of a review lacks the line that names the parent's turn, and has the reviewer's id.
            return RolloutTurn(turn_id, parent, is_finished=True)
        return known

    def last_turn_id(self) -> str | None:
        """Return the last standing turn's id: empty if there is none, and None if it is in a file that was not read."""
        if self.standing:
            return self.standing[-1].id
        return None if self._header.history_base and not self.parent else ""

    def latest_own(self) -> RolloutTurn:
        return self.standing[-1] if self.standing and self.standing[-1].thread == self._header.id else self.opening

    def position(self, turn: RolloutTurn | None = None, **more: Any) -> RolloutPosition:
        """Return the position after all that a turn has had, by default the thread's latest."""
        turn = turn or self.latest_own()
        return RolloutPosition(
            by="backfill",
            turn=turn.id,
            run=turn.run,
            index=len(turn.item_ordinals),
            response=turn.responses.total(),
            abridged=turn.is_abridged,
            inherited=turn is self.opening and self.lacks_parent,
            implied=turn.implied,
            alias=turn.alias,
            review=self.review_id,
            **more,
        )

    def note_item(self, item: Raw, turn: RolloutTurn | None, *, is_prompt: bool) -> bool:
        """Note an item, and return whether the parent has it.

        A turn that the parent finished is the parent's whole, however another version has respelled its items.
        """
        self._item_hashes[digest := hash(bytes(item))] += 1
        is_own = turn is None or turn.thread == self._header.id
        if is_prompt and turn is None:
            self.latest_own().injected += 1
        elif is_prompt and turn and is_own:
            turn.prompts += 1
        is_copy = bool(self._sources) and (
            bool(turn and not is_own and turn.is_finished)
            or self._item_hashes[digest] <= sum(source._item_hashes[digest] for source in self._sources)
        )
        self._copied_items += is_copy
        return is_copy

    def take_back_while(self, is_gone: Callable[[RolloutTurn], bool]) -> list[RolloutTurn]:
        """Remove turns from the end, and return them, latest first."""
        gone = []
        while self.standing and is_gone(self.standing[-1]):
            gone.append(self.standing.pop())
        return gone

    def roll_back(self, prompts: int) -> tuple[int, RolloutTurn | None]:
        """Take back so many prompts. Return how many turns went, and the earliest if the cut is at its start."""
        gone, earliest = 0, None
        while prompts > 0 and self.standing:
            turn = self.standing[-1]
            if turn.injected >= prompts or turn.injected + turn.prompts > prompts:
                return _PART_OF_A_TURN, None
            earliest = self.standing.pop()
            prompts -= turn.injected + turn.prompts
            gone += 1
        is_exact = earliest is not None and prompts <= 0 and earliest.thread == self._header.id
        return gone + max(prompts, 0), earliest if is_exact else None

    def fork_request(self, inherited: list[RolloutTurn]) -> tuple[dict[str, Any], int | None] | None:
        """Return the `thread/fork` that gives these turns, and how many items of the last, if the file shows that."""
        if self.parent is None or self._header.spawned_by:
            return None
        theirs, source, kept = self.parent.standing, self.parent._header.id, {turn.id for turn in inherited}
        items, last = None, inherited[-1] if inherited else self.opening
        if self._header.history_base and last.ordinal and not last.is_abridged:
            items = bisect_left(last.item_ordinals, self._header.history_end)
        elif last.id and not (self._header.history_base or last.is_finished or last.implied):
            items = self._copied_items
        if left_out := next((turn for turn in theirs if turn.id not in kept), None):
            return {"threadId": left_out.thread, "beforeTurnId": left_out.id}, items
        if theirs and theirs[-1].thread == source:  # The operator may know later turns, from an earlier backfill.
            return {"threadId": source, "lastTurnId": theirs[-1].id}, items
        return {"threadId": source}, None

    def predates_thread(self, turn_id: str) -> bool:
        """Whether a fork's turn ran before the fork, even with no parent to ask."""
        return bool(self._header.forked_from_id) and predates(turn_id, self._header.id)
