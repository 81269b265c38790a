"""The position in a rollout that each message made from it carries, as its `rollout` field."""

from typing import Literal

from itemfold.wire.shapes import Count, Id, Shape


class RolloutPosition(Shape, kw_only=True, omit_defaults=True):
    """Where in a rollout a message comes from. Whoever reads that rollout finds the same place."""

    by: Literal["backfill", "catch_up", "follower"]
    """A tap catches up with a thread's past as it opens, and is its follower from then on."""
    turn: Id = ""
    """The turn that it is in or follows. For a cut, the earliest turn taken back."""
    run: Count = 0
    """How many earlier turns of the thread had that id."""
    after: Id | None = None
    """At a turn's start or a fork, the turn that the model had last seen, even an inherited one. Empty if none."""
    after_items: Count | None = None
    """How many items of that turn and the pause after it the model had seen, where the rollout shows it."""
    index: Count = 0
    """How many items there have been since that turn began."""
    abridged: bool = False
    """The turn or opening was restored from a history, without its context items, so `index` is too low."""
    inherited: bool = False
    """It may be the parent's: it comes before any turn in a fork's file, and the reader lacks the parent's lines."""
    response: Count = 0
    """How many of the turn's responses have ended."""
    repeat: Count = 0
    """For a response, how many of those had equal usage. For a compaction, how many the turn has had."""
    model: Id | None = None
    service_tier: Id | None = None
    typed: bool = False
    unnumbered: bool = False
    """The item takes no index, because a migration removes its kind from the file."""
    summary: bool = False
    """The item is what the model wrote for a compaction."""
    implied: bool = False
    """The rollout has no turn events, so the turn's id is made up."""
    alias: Id | None = None
    """The id that `codex migrate-rollouts` has given such a turn."""
    review: Id | None = None
    """The thread is a reviewer, whom the wire knows by this turn id alone."""


BACKFILL_CONNECTION = "rollout:"
"""A backfill's connection begins with this, followed by the thread's id."""
