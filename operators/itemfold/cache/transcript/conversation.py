"""Builds a conversation's transcript from its epochs, with each turn once and under the ids that it had first."""

import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from functools import cache, cached_property, partial
from typing import Any, NamedTuple, TypeVar, cast

from msgspec.structs import replace

from itemfold.blobs.store import Blobs
from itemfold.cache.history import CacheReason, Histories
from itemfold.cache.joining import Joiner
from itemfold.cache.scope import EVERYTHING, Scope, all_labels_of, diverted_from, require_conversation, version_of
from itemfold.cache.totals import spending_of
from itemfold.cache.transcript.building import EpochTranscript, Plan
from itemfold.cache.transcript.entries import agents_named, settle
from itemfold.cache.transcript.findings import NO_FINDINGS, Findings, findings_of
from itemfold.cache.transcript.heading import first_request, heading_of
from itemfold.cache.transcript.model import RUNNING, UNFINISHED, Branch, Gap, Spending, Transcript, Turn, TurnSpending
from itemfold.pricing.prices import LIST_PRICES, Prices
from itemfold.wire.events import MAIN

Found = TypeVar("Found")
Memo = dict[Hashable, tuple[object, Any]]
"""Keeps what takes a pass over a whole conversation, for as long as its items stay the same. It holds no text."""
RECHECK_SECONDS = 60
"""A turn can become `unfinished`, and a missing blob can come, with no event."""
_MOST_REMEMBERED = 1000
_ROWS = "SELECT total(item), max(item) FROM timelines JOIN places ON timeline = timelines.id WHERE epoch = ?"


class Block(NamedTuple):
    """A turn, or a run of items outside any turn, that is still to be built. Building it reads only its own rows."""

    id: str
    turn_id: str | None
    timeline: str
    number: int | None
    stamp: object
    """Changes whenever what is built would."""
    build: Callable[[], Turn | None]
    """Returns None if there is nothing to show."""


class TranscriptBuilder:
    def __init__(
        self,
        database: sqlite3.Connection,
        session: str,
        scope: Scope = EVERYTHING,
        blobs: Blobs | None = None,
        *,
        is_live: bool = False,
        prices: Prices = LIST_PRICES,
        memo: Memo | None = None,
        caller_reasons: Iterable[CacheReason] = (),
        is_bare: bool = False,
    ) -> None:
        """Find the session's conversation and its timelines, or raise NotFound.

        A bare transcript has no verdicts, gaps, repairs or costs, each of which takes a pass over the conversation.
        """
        epochs = require_conversation(database, session, scope)
        self._database, self._session, self._scope, self._prices, self._rows = database, session, scope, prices, epochs
        self._joiner = joiner = Joiner(database, epochs) if len(epochs) > 1 else None
        self._first_id: Callable[[str], str] = joiner.first_id if joiner else str
        self._memo, self._findings = {} if memo is None else memo, cache(self._find)
        self._histories, self._is_bare = Histories(database, blobs, scope), is_bare
        self._caller_reasons, self._version = list(caller_reasons), version_of(database, epochs)
        if joiner:  # Repeats are known by their rows, which are others after each load from the archive.
            self._version += [database.execute(_ROWS, (epoch.id,)).fetchone() for epoch in epochs]
        repeats: Container[int] = self._remembered("repeats", self._version, joiner.all_repeats) if joiner else ()
        self._epochs = [
            EpochTranscript(database, epoch, blobs, repeats, is_live=is_live, is_last=epoch is epochs[-1])
            for epoch in epochs
        ]
        self.first_epoch = epochs[0].name
        self.cursor = self._epochs[-1].cursor if is_live else None

    @cached_property
    def head(self) -> Transcript:
        """The transcript without its turns."""
        labels = all_labels_of(self._database, self._rows)
        head = Transcript(self._session, labels, self.cursor, [], diverted_from(self._session))
        _, head.title, head.folder = heading_of(self._database, self._rows)
        head.closed, numbers = self._rows[-1].closed, {block.turn_id: block.number for block in self.blocks()}
        if spending := self._spending:
            head.spending = replace(spending, turns=[replace(t, number=numbers.get(t.turn_id)) for t in spending.turns])
        counts = Counter(plan.timeline for plan, _ in self._plans if plan.turn_id)
        placed = {(gap.timeline, gap.reason) for plan, later in self._plans for gap in self._gaps(plan, *later)}
        for name, branch in self._branches.items():
            found = self._findings(name)
            head.timelines.append(replace(branch, turns=counts[name], verdict=found.verdict, reasons=[*found.reasons]))
            for reason in sorted(reason for reason in found.incomplete if (name, reason) not in placed):
                loose = (gap for epoch in self._epochs for gap in epoch.gaps if gap.reason == reason)
                own = [replace(gap, timeline=name, after=None) for gap in loose if self._first_id(gap.timeline) == name]
                head.gaps += own or [Gap(reason, name)]
        return head

    def turns(self) -> Iterator[Turn]:
        return filter(None, (block.build() for block in self.blocks()))

    def blocks(self) -> list[Block]:
        """Return the turns in order, without building any."""
        spent = {turn.turn_id: turn for turn in self._spending.turns} if self._spending else {}
        last_parts = {plan.turn_id: plan for plan, _ in self._plans}
        blocks, counts = [], Counter[str]()
        for plan, later in self._plans:
            turn_id, timeline, is_last = plan.turn_id, plan.timeline, last_parts[plan.turn_id] is plan
            counts[timeline] += turn_id is not None
            name = (turn_id if is_last else f"{turn_id}@{timeline}") if turn_id else f"outside-{plan.entry_ids[0]}"
            blank = Turn(turn_id=turn_id, timeline=timeline, id=name, number=counts[timeline] if turn_id else None)
            own = spent.get(turn_id or "") if is_last else None
            stamp = partial(self._stamp, blank, own, plan, *later)
            blocks.append(
                Block(name, turn_id, timeline, blank.number, stamp(), partial(self._build, blank, own, plan, *later))
            )
        return blocks

    def turn_ids(self, name: str) -> set[str]:
        """Return the public ids that a turn may have, given its public id or the provider's."""
        known = (public for public, provider in self._provider_ids.items() if public and provider == name)
        return {self._first_id(public) for public in (name, *known)}

    def _stamp(self, blank: Turn, spent: TurnSpending | None, *plans: Plan) -> object:
        repairs = {} if plans[-1].may_run else self._findings(blank.timeline).repairs
        repaired = [repairs[name] for plan in plans for name in plan.entry_ids if name in repairs] if repairs else []
        agents = len(self._agents)
        stamps, named = [plan.stamp for plan in plans], self._provider_ids.get(blank.turn_id)
        return blank.number, spent and spent.usage, stamps, self._gaps(*plans), repaired, agents, named

    def _build(self, blank: Turn, spent: TurnSpending | None, *plans: Plan) -> Turn | None:
        turn = plans[0].build()
        for later in plans[1:]:
            _go_on(turn, later.build)
        turn.turn_id, turn.timeline, turn.id, turn.number = blank.turn_id, blank.timeline, blank.id, blank.number
        turn.provider_turn_id = self._provider_ids.get(turn.turn_id)
        if turn.turn_id and turn.status in (None, RUNNING) and turn.ended_ms is None:
            turn.status = RUNNING if plans[-1].may_run else UNFINISHED
        if spent:
            turn.usage, turn.dollars = spent.usage, spent.dollars
        is_running = turn.status == RUNNING if turn.turn_id else False
        repairs = {} if is_running else self._findings(turn.timeline).repairs
        for entry in turn.entries:
            settle(entry, is_running=is_running)
            entry.timelines = [*dict.fromkeys(filter(None, map(self._agents.get, agents_named(entry.item))))]
            entry.repairs = repairs.get(entry.id, [])
        turn.title = " ".join(first_request(entry.item for entry in turn.entries).split())
        shown = {entry.id for entry in turn.entries}
        for gap in self._gaps(*plans):
            turn.gaps.append(replace(gap, after=_last_shown(plans, gap.after, shown)))
        return turn if turn.entries or turn.turn_id or turn.gaps else None

    def _gaps(self, *plans: Plan) -> list[Gap]:
        """Return the gaps of a turn that are still open."""
        gaps = (replace(gap, timeline=self._first_id(gap.timeline)) for plan in plans for gap in plan.gaps)
        return [gap for gap in gaps if gap.reason in self._findings(gap.timeline).incomplete]

    @cached_property
    def _provider_ids(self) -> dict[str | None, str | None]:
        query = "SELECT public_id, provider_id FROM identities WHERE epoch = ? AND kind = 'turn'"
        return dict(row for epoch in self._rows for row in self._database.execute(query, (epoch.id,)))

    @cached_property
    def _branches(self) -> dict[str, Branch]:
        branches: dict[str, Branch] = {}
        for branch in (each for epoch in self._epochs for each in epoch.timelines):
            parent, after = (name and self._first_id(name) for name in (branch.parent, branch.after_turn))
            name = self._first_id(branch.timeline)
            branches.setdefault(name, replace(branch, timeline=name, parent=parent, after_turn=after))
        return branches

    @cached_property
    def _agents(self) -> dict[str, str]:
        """The timelines of the sub-agents, by each id that a call can know one by, and by a name that only one has."""
        agents, names = {}, Counter(branch.name for branch in self._branches.values())
        for branch in (each for epoch in self._epochs for each in epoch.timelines if each.reason == "sub_agent"):
            query = "SELECT provider_id FROM identities WHERE public_id = ?"
            provider = self._database.execute(query, (branch.timeline,)).fetchone() or ()
            for name in (branch.timeline, *provider, branch.name if names[branch.name] == 1 else None):
                agents[name] = self._first_id(branch.timeline)
        return {name: timeline for name, timeline in agents.items() if name and timeline != MAIN}

    @cached_property
    def _spending(self) -> Spending | None:
        find = partial(spending_of, self._database, self._rows, self._prices)
        return None if self._is_bare else self._remembered("spending", self._version, find)

    def _find(self, timeline: str) -> Findings:
        if self._is_bare:
            return NO_FINDINGS
        whole_blobs = self._remembered("blobs", None, set[str])
        find = partial(findings_of, self._histories, self._session, timeline, self._caller_reasons, whole_blobs)
        version = self._version, self._caller_reasons, time.time() // RECHECK_SECONDS
        return self._remembered(("findings", timeline), version, find)

    def _remembered(self, what: Hashable, version: object, find: Callable[[], Found]) -> Found:
        key = self._session, self._rows[-1].name, *sorted(self._scope.labels.items()), what
        if (known := self._memo.get(key)) is None or known[0] != version:
            if len(self._memo) > _MOST_REMEMBERED:
                self._memo.clear()
            known = self._memo[key] = version, find()
        return cast(Found, known[1])

    @cached_property
    def _plans(self) -> list[tuple[Plan, list[Plan]]]:
        """The turns in order, each from the first epoch that has it, with what later epochs have of it."""
        if (joiner := self._joiner) is None:
            return [(plan, []) for plan in self._epochs[0].planned()]
        order: list[Plan] = []
        later = defaultdict[str | None, list[Plan]](list)
        for epoch in self._epochs:
            known, before = {plan.turn_id for plan in order}, defaultdict[str | None, list[Plan]](list)
            new: list[Plan] = []
            for own in epoch.planned():
                plan = own._replace(turn_id=own.turn_id and joiner.first_id(own.turn_id))
                plan = plan._replace(timeline=joiner.first_id(own.timeline))
                if not (plan.turn_id and plan.turn_id in known):
                    new.append(plan)
                    continue
                later[plan.turn_id].append(plan)
                before[plan.turn_id] += [each for each in new if each.timeline == plan.timeline]
                new = [each for each in new if each.timeline != plan.timeline]
            order = [each for plan in order for each in (*before.pop(plan.turn_id, ()), plan)] + new
        placed = {turn_id: timeline for turns in joiner.turns for turn_id, timeline in turns.items()}
        last_parts, plans = {plan.turn_id: plan for plan in order}, list[tuple[Plan, list[Plan]]]()
        for plan in order:
            if not (plan.turn_id and last_parts[plan.turn_id] is plan):
                plans.append((plan, []))
            elif timeline := placed.get(plan.turn_id, plan.timeline):
                plans.append((plan._replace(timeline=timeline), later[plan.turn_id]))
        return plans


def _last_shown(plans: tuple[Plan, ...], item: str | None, shown: set[str]) -> str | None:
    """Return the entry of an item or, if that has none, of the nearest one before it."""
    names = [name for plan in plans for name in plan.entry_ids]
    reached = len(names) - names[::-1].index(item) if item in names else 0
    return next((name for name in reversed(names[:reached]) if name in shown), None)


def _go_on(turn: Turn, build_later: Callable[[], Turn]) -> None:
    """Add to a turn what a later epoch has of it besides. One that was shown live to its end lacks nothing."""
    has_ended = turn.ended_ms is not None or turn.status not in (None, RUNNING)
    if has_ended and turn.source == "activity" and turn.entries:
        return
    later = build_later()
    turn.entries += later.entries
    if later.status and not has_ended:
        turn.status, turn.ended_ms, turn.error = later.status, later.ended_ms, later.error
        turn.ending = later.ending
    turn.model, turn.usage = turn.model or later.model, turn.usage or later.usage
