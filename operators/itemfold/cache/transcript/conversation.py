"""Builds a conversation's transcript from its epochs, with each turn once and under the ids that it had first."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from itemfold.blobs.store import Blobs
from itemfold.cache.joining import Joiner
from itemfold.cache.scope import EVERYTHING, NotFound, Scope, conversation, diverted_from, labels_of
from itemfold.cache.transcript.building import EpochTranscript, Plan
from itemfold.cache.transcript.model import Branch, Transcript, Turn


class TranscriptBuilder:
    def __init__(
        self,
        database: sqlite3.Connection,
        session: str,
        scope: Scope = EVERYTHING,
        blobs: Blobs | None = None,
        *,
        is_live: bool = False,
    ) -> None:
        """Find the session's conversation and its timelines, or raise NotFound."""
        if not (epochs := conversation(database, session, scope)):
            raise NotFound("session")
        self._joiner = joiner = Joiner(database, epochs) if len(epochs) > 1 else None
        repeats = joiner.all_repeats() if joiner else ()
        self._epochs = [EpochTranscript(database, epoch, blobs, repeats) for epoch in epochs]
        labels = {key: value for epoch in epochs for key, value in labels_of(database, epoch.id).items()}
        branches: dict[str, Branch] = {}
        for branch in (each for epoch in self._epochs for each in epoch.timelines):
            if joiner:
                parent, after = (name and joiner.first_id(name) for name in (branch.parent, branch.after_turn))
                branch = replace(branch, timeline=joiner.first_id(branch.timeline), parent=parent, after_turn=after)
            branches.setdefault(branch.timeline, branch)
        cursor = self._epochs[-1].cursor if is_live else None
        self.head = Transcript(session, labels, cursor, list(branches.values()), diverted_from(session))

    def turns(self) -> Iterator[Turn]:
        if (joiner := self._joiner) is None:
            yield from self._epochs[0].turns()
            return
        placed = {turn_id: timeline for turns in joiner.turns for turn_id, timeline in turns.items()}
        order, later = self._plan(joiner)
        last_parts = {plan.turn_id: plan.build for plan in order}
        for turn_id, _, build in order:
            turn = build()
            turn.turn_id, turn.timeline = turn_id, joiner.first_id(turn.timeline)
            if turn_id and last_parts[turn_id] is build:
                if (timeline := placed.get(turn_id, turn.timeline)) is None:
                    continue
                turn.timeline = timeline
                for rest in later[turn_id]:
                    _go_on(turn, rest)
            if turn.entries or turn.status:
                yield turn

    def _plan(self, joiner: Joiner) -> tuple[list[Plan], dict[str, list[Callable[[], Turn]]]]:
        """Return the turns in order, each from the first epoch that has it, and what later epochs have of each."""
        order: list[Plan] = []
        later = defaultdict(list)
        for epoch in self._epochs:
            known, before = {plan.turn_id for plan in order}, defaultdict[str | None, list[Plan]](list)
            new: list[Plan] = []
            for own_id, timeline, build in epoch.planned():
                plan = Plan(own_id and joiner.first_id(own_id), joiner.first_id(timeline), build)
                if not (plan.turn_id and plan.turn_id in known):
                    new.append(plan)
                    continue
                later[plan.turn_id].append(build)
                before[plan.turn_id] += [each for each in new if each.timeline == plan.timeline]
                new = [each for each in new if each.timeline != plan.timeline]
            order = [each for plan in order for each in (*before.pop(plan.turn_id, ()), plan)] + new
        return order, later


def _go_on(turn: Turn, build_later: Callable[[], Turn]) -> None:
    """Add to a turn what a later epoch has of it besides. One that was shown live to its end lacks nothing."""
    has_ended = turn.ended_ms is not None or turn.status not in (None, "inProgress")
    if has_ended and turn.source == "activity" and turn.entries:
        return
    later = build_later()
    turn.entries += later.entries
    if later.status and not has_ended:
        turn.status, turn.ended_ms, turn.error = later.status, later.ended_ms, later.error
    turn.model, turn.usage = turn.model or later.model, turn.usage or later.usage
