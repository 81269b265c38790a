"""Joins what the epochs of one conversation hold of a timeline into one history.

The operator forgets a closed session. When it goes on, a tap, an injection or a backfill sends some or all of its past
again, under new public ids. Each repeat is paired with the item that it repeats, so that a reader gets that item once.
"""

import sqlite3
from collections import Counter, defaultdict
from collections.abc import Hashable
from collections.abc import Set as AbstractSet
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import Struct

from itemfold.cache.forks import Forks
from itemfold.cache.migrations import is_stored_context
from itemfold.cache.scope import Epoch
from itemfold.core.item.digest import Content, digest_of
from itemfold.wire.events import MAIN
from itemfold.wire.jsontext import decode_object, decoder
from itemfold.wire.shapes import UUID_LENGTH

_TURN_IDS = """SELECT public_id, provider_thread_id, provider_id FROM identities WHERE epoch = ? AND kind = 'turn'
ORDER BY rowid"""
_BRANCHES = """SELECT name, provider_id FROM timelines LEFT JOIN identities ON public_id = name
WHERE timelines.epoch = ? AND name != 'main'"""
_THREADS = "SELECT DISTINCT provider_thread_id FROM identities WHERE epoch = ? AND kind IN ('turn', 'item')"
_ITEMS = """SELECT position, items.id, turn_id, provider_thread_id, typed, body FROM places
JOIN items ON items.id = item LEFT JOIN identities ON public_id = item_id
WHERE timeline = ? AND position < ? ORDER BY position"""
_SEQUENCE_GAP = """SELECT reason FROM timelines JOIN flaws ON timeline = timelines.id
WHERE epoch = ? AND reason = 'sequence_gap' LIMIT 1"""
LAST_COMPACTION = """SELECT position, body FROM compactions LEFT JOIN items ON items.id = result
WHERE timeline = ? ORDER BY position DESC, compactions.id DESC LIMIT 1"""
_decode_parts = decoder(list[dict[str, Any]])


class Item(NamedTuple):
    row: int
    turn: str | None
    """The public id that its turn had first."""
    digest: bytes
    is_reasoning: bool


class Gap(NamedTuple):
    """A reason to call a history incomplete, and the turns whose rollouts would end it. None if nothing would."""

    reason: str
    turns: frozenset[str] | None


class Joined(Struct, kw_only=True):
    """A timeline's items, with its last compaction's result and how many items come before that."""

    items: list[Item] = []
    compaction: tuple[int, bytes | None] | None = None
    gaps: list[Gap] = []
    turns: frozenset[str] = frozenset()
    is_replaced: bool = False


class Joiner:
    """Reads one conversation. Turns and branches go by the public ids that they had first."""

    def __init__(self, database: sqlite3.Connection, epochs: list[Epoch]) -> None:
        self._execute, self._forks, self.epochs = database.execute, Forks(database), epochs
        self.first_ids: dict[str, str] = {}
        """For the public id of each turn and branch, the one that it had first."""
        self.turns: list[dict[str, str | None]] = []
        """For each epoch, the timeline of each of its turns. It is None for one that was taken back."""
        self.repeats: set[int] = set()
        """The rows of `items` that are repeats, in the timelines that have been read."""
        self._strays: list[dict[str | None, str]] = []
        """For each epoch, the threads that the operator put on `main`, with the branch that each had before."""
        self._strayed_to: list[dict[str, str]] = []
        """For each epoch, the timeline that has the items of each such branch."""
        self._is_mapped = True
        self._firsts: dict[Hashable, str] = {}
        self._branch_of: dict[str | None, str] = {}
        self._thread_of: dict[str, str | None] = {}
        for epoch in epochs:
            self._note_ids(epoch)

    def _note_ids(self, epoch: Epoch) -> None:
        threads, runs = {}, Counter[Hashable]()
        named = self._execute(_THREADS, (epoch.id,)) if self._branch_of else ()
        self._strays.append(strays := {name: self._branch_of[name] for (name,) in named if name in self._branch_of})
        starts = self._execute("SELECT started FROM branches WHERE epoch = ?", (epoch.id,))
        reasons = {start["timeline"]: start["reason"] for start in (decode_object(body) for (body,) in starts)}
        for name, thread in self._execute(_BRANCHES, (epoch.id,)):
            self._is_mapped &= thread is not None
            if thread and reasons.get(name) != "superseded":
                self.first_ids[name] = self._branch_of.setdefault(thread, name)
                strays.pop(thread, None)
        for public_id, thread, provider_id in self._execute(_TURN_IDS, (epoch.id,)):
            # A fork's rollout repeats its parent's turns, so a turn id that is unique by itself stands alone.
            key = (thread if len(provider_id or "") < UUID_LENGTH else None, provider_id)
            runs[thread, provider_id] += 1
            self.first_ids[public_id] = self._firsts.setdefault((key, runs[thread, provider_id]), public_id)
            threads[public_id] = thread
        self.turns.append(turns := {})
        query = "SELECT turn_id, timeline, reverted FROM turns WHERE epoch = ? ORDER BY id"
        rows = self._execute(query, (epoch.id,)).fetchall()
        # A stray loses `main`, and moves to a branch, when the thread that belongs there goes on.
        latest = {strays[thread]: name for turn_id, name, _ in rows if (thread := threads.get(turn_id)) in strays}
        self._strayed_to.append(dict.fromkeys(strays.values(), MAIN) | latest)
        for turn_id, name, is_reverted in rows:
            self._is_mapped &= turn_id in threads
            thread, first = threads.get(turn_id), self.first_id(turn_id)
            if self._thread_of.setdefault(first, thread) != thread and thread in self._branch_of:
                continue  # A fork's copy of its parent's turn.
            is_astray = thread in strays and name in (MAIN, latest[strays[thread]])
            turns[first] = None if is_reverted else strays[thread] if is_astray else self.first_id(name)

    def first_id(self, public_id: str) -> str:
        return self.first_ids.get(public_id, public_id)

    def all_repeats(self) -> set[int]:
        """Return the rows of `items` that repeat those of an earlier epoch, on any timeline."""
        query = "SELECT name FROM timelines WHERE epoch = ?"
        for name in {self.first_id(name) for epoch in self.epochs for (name,) in self._execute(query, (epoch.id,))}:
            self.timeline(name)
        return self.repeats

    def timeline(self, name: str) -> Joined | None:
        """Return a timeline's history over all the epochs, by any name that it has had, or None if none has it."""
        name, past = self.first_id(name), None
        for number, epoch in enumerate(self.epochs):
            later = self._in_epoch(number, name, has_past=past is not None)
            if past is None or (later and later.is_replaced):
                past = later
            elif later and not self.epochs[number - 1].closed:
                self._pair(past, later.items)
                past = later
                past.gaps.append(Gap("overlapping_epochs", None))
            elif later:
                past = self._join(past, later, self.turns[number], name)
            else:  # The events that this epoch lacks may have been of this timeline.
                past.gaps += [Gap("events_lost", None)] * epoch.in_doubt
                past.gaps += [Gap(reason, None) for (reason,) in self._execute(_SEQUENCE_GAP, (epoch.id,))]
        if past and not self._is_mapped:
            past.gaps.append(Gap("missing_mapping", None))
        return past

    def _in_epoch(self, number: int, name: str, *, has_past: bool) -> Joined | None:
        """Return what one epoch holds of a timeline."""
        epoch, placed = self.epochs[number], self.turns[number]
        rows = self._execute("SELECT name, id, replaced FROM timelines WHERE epoch = ?", (epoch.id,)).fetchall()
        own = next((row for row in rows if self.first_id(row[0]) == name), None)
        turns = frozenset(turn for turn, timeline in placed.items() if timeline == name)
        if (source := own or next((row for row in rows if row[0] == self._strayed_to[number].get(name)), None)) is None:
            return None
        part = Joined(turns=turns, is_replaced=bool(own and own[2]))
        compaction = self._execute(LAST_COMPACTION, (source[1],)).fetchone()
        strays, before = self._strays[number] if own is None or name == MAIN else {}, 0
        owners = set()
        for segment in self._forks.segments(source[1]):
            for position, row, turn_id, thread, typed, body in self._execute(_ITEMS, segment[:2]):
                item, turn = decode_object(body), turn_id and self.first_id(turn_id)
                owners.add(owner := strays.get(thread, MAIN) if strays else name)
                if owner == name and not is_stored_context(item, typed):
                    part.items.append(Item(row, turn, _digest(item), item.get("type") == "reasoning"))
                    before += bool(compaction and position + segment.shift < compaction[0])
        if compaction and (name in owners or not strays):  # Among the items of two threads, nothing tells whose it is.
            part.compaction = before, None if len(owners) > 1 else compaction[1]
        part.gaps = [Gap(reason, turns) for reason in self._reasons(number, source[1], has_past=has_past)]
        part.gaps += [Gap("events_lost", turns)] * epoch.in_doubt
        part.gaps += [Gap("sequence_gap", turns)] * (epoch.identities_gap and not part.is_replaced)
        return part

    def _reasons(self, number: int, timeline: int, *, has_past: bool) -> list[str]:
        """Return why a timeline is incomplete, but for the lack of what an earlier epoch is known to hold."""
        explained = set()
        if self._follows_on(number):
            explained = {"records_missing", "unknown_beginning"} if has_past else {"records_missing"}
        rows = self._execute("SELECT reason, inherited FROM flaws WHERE timeline = ?", (timeline,))
        return [reason for reason, is_inherited in rows if is_inherited or reason not in explained]

    def _follows_on(self, number: int) -> bool:
        """Return whether the one record that an epoch is known to lack is among those that an earlier one took."""
        sequence, _, connection = (self.epochs[number].follows or "").partition("@")
        taken = (decode_object(epoch.last_sequences or b"{}") for epoch in self.epochs[:number])
        return sequence.isdecimal() and any(int(sequence) <= highest.get(connection, -1) for highest in taken)

    def _pair(self, past: Joined, items: list[Item]) -> dict[int, int]:
        """Return, for the index of each item that is a repeat, the index in the past of what it repeats.

        An item of a turn repeats only that turn's. An injected one has no turn, and is known by its content.
        """
        pairs: dict[int, int] = {}
        for index, (old, new) in enumerate(zip(past.items, items, strict=False)):
            if old.digest != new.digest or (old.turn != new.turn and old.turn and new.turn):
                break
            pairs[index] = index
        if len(pairs) < len(past.items):  # A new thread may only begin with the words that were once injected.
            pairs = {index: index for index in pairs if items[index].turn in (None, past.items[index].turn)}
        unpaired: dict[bytes, dict[int, str | None]] = defaultdict(dict)
        of_turn: dict[tuple[bytes, str | None], list[int]] = defaultdict(list)
        for index, old in enumerate(past.items):
            if index not in pairs:
                unpaired[old.digest][index] = old.turn
                of_turn[old.digest, old.turn].append(index)
        for index, new in enumerate(items):
            if new.turn and index not in pairs and (found := of_turn.get((new.digest, new.turn))):
                pairs[index] = found.pop(0)
                del unpaired[new.digest][pairs[index]]
        for index, new in reversed(list(enumerate(items))):  # A harness that trims a history keeps its end.
            if not new.turn and index not in pairs and (equal := unpaired.get(new.digest)):
                pairs[index] = equal.popitem()[0]
        self.repeats.update(items[index].row for index in pairs)
        return pairs

    def _join(self, past: Joined, later: Joined, placed: dict[str, str | None], name: str) -> Joined:
        """Return the later epoch's history if it has the whole past, and otherwise the past with what is new."""
        # A fork holds turns of its parent, which stay whatever becomes of them there.
        past = _without(past, {turn for turn, timeline in placed.items() if timeline != name} & past.turns)
        pairs = self._pair(past, later.items)
        new = [index for index in range(len(later.items)) if index not in pairs]
        reached = max(pairs.values(), default=-1) + 1
        if past.compaction and (echoes := _echoes_of_result(past.compaction[1], later.items).difference(pairs)):
            self.repeats |= {later.items[index].row for index in echoes}
            new, reached = [index for index in new if index not in echoes], max(reached, past.compaction[0])
        lacking = _lacking(past.items, set(pairs.values()), later.turns if new else frozenset())
        is_repeated = not lacking and not later.turns.isdisjoint(past.turns)
        gaps = [gap for gap in past.gaps if not (is_repeated and gap.turns is not None and gap.turns <= later.turns)]
        joined = Joined(gaps=gaps + later.gaps, turns=past.turns | later.turns, compaction=later.compaction)
        if has_diverged := bool(new and reached and lacking and lacking[-1] >= reached):
            joined.gaps.append(Gap("diverged_after_close", None))
        if has_diverged or (new and not lacking):
            if not _is_in_order(later.items, past.items):
                joined.gaps.append(Gap("out_of_order", later.turns))
            turns = {index: past.items[old].turn for index, old in pairs.items()}
            joined.items = [item._replace(turn=item.turn or turns.get(index)) for index, item in enumerate(later.items)]
            return joined
        joined.items, joined.compaction = past.items + [later.items[index] for index in new], past.compaction
        if later.compaction and max(pairs, default=-1) < later.compaction[0] and not later.turns <= past.turns:
            joined.compaction = len(past.items) + sum(index < later.compaction[0] for index in new), later.compaction[1]
        return joined


def _echoes_of_result(result: bytes | None, items: list[Item]) -> set[int]:
    """Return the indexes of the injected items that are in a compaction's result."""
    digests = {_digest(part["item"]) for part in _decode_parts(result or b"[]")}
    return {index for index, item in enumerate(items) if not item.turn and item.digest in digests}


def _lacking(past: list[Item], paired: set[int], loaded_turns: frozenset[str]) -> list[int]:
    """Return the indexes of the items that a later epoch should have had, and lacks.

    A repair drops reasoning, and the last turn that a server loads may lack what never reached its rollout.
    """
    last = max(paired, default=-1)
    cut_turn = past[last].turn if paired and past[last].turn in loaded_turns else ""
    unpaired = ((index, item) for index, item in enumerate(past) if index not in paired and not item.is_reasoning)
    return [index for index, item in unpaired if index < last or item.turn != cut_turn]


def _is_in_order(items: list[Item], past: list[Item]) -> bool:
    """Return whether the turns that both have begin in the same order."""
    own, known = (dict.fromkeys(item.turn for item in each if item.turn) for each in (items, past))
    return [turn for turn in own if turn in known] == [turn for turn in known if turn in own]


def _without(past: Joined, turns: AbstractSet[str]) -> Joined:
    """Return a history less the turns that a later epoch took back, or has on a branch.

    Only its last turns can go, with what was injected after them. One that a turn which stays has built on is merely an
    earlier thread's, told again.
    """
    staying = max((n for n, item in enumerate(past.items) if item.turn and item.turn not in turns), default=0)
    turns = turns - {item.turn for item in past.items[:staying]}
    items = list(takewhile(lambda item: item.turn not in turns, past.items))
    compaction = past.compaction if past.compaction and past.compaction[0] <= len(items) else None
    return Joined(items=items, compaction=compaction, gaps=past.gaps, turns=past.turns - turns)


def _digest(item: dict[str, Any]) -> bytes:
    return digest_of(Content(item).encoded())
