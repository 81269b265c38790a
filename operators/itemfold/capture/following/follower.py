"""Joining one connection's wire with its rollouts, so that each item is published ahead of the view that shows it."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from msgspec import UNSET
from msgspec.json import encode

from itemfold.capture.following.catch_up import CatchUp, Restored
from itemfold.capture.following.digests import Digests
from itemfold.capture.following.open_turns import OpenTurn, OpenTurnMarkers
from itemfold.capture.following.recorder import Recorder
from itemfold.capture.following.reviewers import Reviewers
from itemfold.capture.following.thread import FollowedThread, Mode
from itemfold.capture.markers import loss_marker
from itemfold.capture.owners import Owner
from itemfold.capture.rollouts.chunking import SessionContent
from itemfold.capture.rollouts.files import Home, Rollout
from itemfold.capture.rollouts.messages import RolloutMessage
from itemfold.capture.rollouts.reader import RolloutReader
from itemfold.capture.sent import SentBefore
from itemfold.capture.tiers import Tiers
from itemfold.capture.traffic import Opening, Selected
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods, views

log = logging.getLogger("itemfold")

END_SECONDS = 2.0
"""How long a turn's end, or a compaction's, may wait for its line in the file."""
ITEM_SECONDS = 0.1
"""The same for a prompt or a call. One that comes later is still taken."""
SENT_BEFORE_SECONDS = 5.0
RESTORED_SECONDS = 30.0
"""How long to trust what a restore has shown of a session. Later, the session may have been closed."""

_STEPS = frozenset({methods.ITEM_STARTED, methods.TURN_COMPLETED, methods.THREAD_REVERTED})
"""After these messages, and after a reply, the new lines of a thread's rollout are published for restores."""
_CALL_VIEWS = views.TOOLS | {views.SUB_AGENT}
_CALLS_FROM_CODE = ("exec-", "subagent-")
"""The prefixes of the ids of what a script ran. The rollout has no call to wait for under such an id."""

Found = Iterator[tuple[Owner, Selected] | None]
"""Messages to publish. None means that the thread has to wait."""


class Follower:
    """Gives what to publish `before` and `after` each message of the wire. It never raises for a file's sake."""

    def __init__(
        self,
        owner_of: Callable[[str], Owner | None],
        sent_before: Callable[[Owner, list[str]], Future[SentBefore]],
        tiers: Tiers,
        open_turns: OpenTurnMarkers,
        max_record_bytes: int,
        *,
        reads_files: bool,
    ) -> None:
        self._owner_of, self._sent_before, self._tiers, self._open_turns = owner_of, sent_before, tiers, open_turns
        self._limit, self._reads_files = max_record_bytes, reads_files
        self._home: Home | None = None
        self._threads: dict[str, FollowedThread] = {}
        self._reviewers = Reviewers(self._new_thread)
        self._contents: WeakValueDictionary[Owner, SessionContent] = WeakValueDictionary()
        """What each owner's session is known to have, for as long as one of its threads is followed."""
        self._restored: dict[str, Restored] = {}
        self._replaying: set[Owner] = set()
        """The owners whose past is being published. Their live messages wait, so as not to come in the middle."""

    def note_home(self, folder: Path) -> None:
        if self._home is None and self._reads_files:
            self._home = Home(folder, self._limit)

    def note_restored(self, thread_id: str, restored: Restored) -> None:
        self._forget_old_restores()
        self._restored[thread_id] = restored

    def _forget_old_restores(self) -> None:
        oldest = time.monotonic() - RESTORED_SECONDS
        self._restored = {thread: each for thread, each in self._restored.items() if each.shown_at > oldest}

    def before(self, owner: Owner, message: Selected) -> Found:
        if message.thread is None or not methods.is_link(message.method):
            return
        while owner in self._replaying:
            yield None
        if thread := self._threads.get(message.thread):
            thread.owner = owner  # It may have gained labels.
        if message.opening and message.announced:
            yield from self._open(owner, message.thread, message.opening)
        elif message.method == methods.FORK and thread is None:
            yield from self.past_of(owner, message.thread)
        else:
            if thread is None and message.direction == "server" and self._home:
                yield from self._add_sub_agent(message.thread, owner, None)
                thread = self._threads[message.thread]
            if thread and not thread.is_closed:
                with self._guarded(thread):
                    yield from self._before(thread, message)

    def after(self, message: Selected) -> Found:
        thread, turn = self._threads.get(message.thread or ""), message.turn
        if thread is None:
            return
        thread.recorder.note(message, None)
        is_compacted = message.view == views.COMPACTION and message.method == methods.ITEM_COMPLETED
        if message.method == methods.TURN_COMPLETED and turn:
            thread.end_turn(turn)
            self._open_turns.remove(thread.id)
        elif message.method == methods.THREAD_CLOSED:
            yield from self._finish(thread)
            self._threads.pop(thread.id, None)
        elif is_compacted and turn and thread.mode != "followed":
            with self._guarded(thread):
                if self._locate(thread):
                    yield from thread.wait_for(turn, methods.COMPACTED, END_SECONDS)
                    yield from self._due(thread)
        is_step = is_compacted or message.method in _STEPS or (message.method is None and message.direction == "server")
        if is_step and not thread.is_closed:
            with self._guarded(thread):
                yield from self._lines(thread, turn if message.method == methods.TURN_COMPLETED else None)

    def _lines(self, thread: FollowedThread, ended: str | None) -> Found:
        if self._locate(thread):
            thread.open_next_file()
            if ended and thread.mode != "followed":
                yield from thread.recorder.wait_for_end(ended, END_SECONDS)
            for chunk in thread.recorder.chunks(everything=thread.turn is None, running=thread.turn):
                yield thread.owner, chunk

    # A thread's start

    def _new_thread(self, thread_id: str, owner: Owner, mode: Mode) -> FollowedThread:
        return FollowedThread(thread_id, owner, mode, self._reader_of, self._recorder(owner, thread_id))

    def _recorder(self, owner: Owner, thread_id: str) -> Recorder:
        return Recorder(thread_id, self._contents.setdefault(owner, SessionContent()))

    def _add(self, thread_id: str, owner: Owner, mode: Mode) -> FollowedThread:
        thread = self._threads[thread_id] = self._new_thread(thread_id, owner, mode)
        return thread

    def past_of(self, owner: Owner, thread_id: str) -> Found:
        """Give what the session lacks of a thread that the server has not loaded."""
        thread = self._add(thread_id, owner, "followed")
        thread.is_loaded = False
        yield from self._catch_up(thread, has_ended=False)

    def _past(self, thread: FollowedThread, home: Home, rollouts: list[Rollout], *, has_ended: bool) -> CatchUp:
        recorders = {thread.id: thread.recorder}
        for member, last in {rollout.header.id: rollout for rollout in rollouts}.items():
            recorders.setdefault(member, self._recorder(thread.owner, member)).follow(home, last)
        return CatchUp(rollouts, thread.id, partial(self._select, thread.owner), recorders, has_ended=has_ended)

    def _open(self, owner: Owner, thread_id: str, opening: Opening) -> Found:
        known, is_resume = self._threads.get(thread_id), opening.method == methods.RESUME
        if opening.path is UNSET or (known and known.is_loaded and is_resume):
            return
        thread = self._add(thread_id, owner, "undecided" if opening.wants_raw_events else "followed")
        thread.is_announced, thread.has_rollout = True, False
        if not (opening.path and self._home):
            return
        if not self._home.is_visible():
            log.warning("cannot read %s, so threads without raw events will be incomplete", self._home.folder)
            return
        if is_resume:
            yield from self._catch_up(thread, has_ended=opening.is_idle)
        with self._guarded(thread):
            if not is_resume or thread.reader or not Path(opening.path).exists():
                thread.move_to(self._home, Path(opening.path))

    def _catch_up(self, thread: FollowedThread, *, has_ended: bool) -> Found:
        with self._guarded(thread):
            owner, rollouts = thread.owner, self._home.with_ancestors(thread.id) if self._home else []
            if not (rollouts and self._home):
                return
            past = self._past(thread, self._home, rollouts, has_ended=has_ended)
            self._forget_old_restores()
            restored = {member: shown for member in past.threads if (shown := self._restored.get(member))}
            asked, deadline = self._sent_before(owner, past.threads), time.monotonic() + SENT_BEFORE_SECONDS
            while owner in self._replaying or not (asked.done() or time.monotonic() > deadline):
                yield None
            self._replaying.add(owner)
            try:
                sent = asked.result() if asked.done() and not asked.exception() else SentBefore()
                for news in past.news(sent, restored):
                    yield (owner, news) if news else None
            finally:
                self._replaying.remove(owner)
            past.reader.keep_only(thread.id)
            past.reader.by = "follower"
            thread.has_rollout, thread.reader, thread.digests = True, past.reader, past.digests
            thread.seen_live |= past.turns

    def _add_sub_agent(self, thread_id: str, owner: Owner, parent: FollowedThread | None) -> Found:
        """Follow a sub-agent, and announce it with the role and name that only its rollout has."""
        thread = self._add(thread_id, owner, "followed" if parent and parent.mode == "followed" else "undecided")
        thread.may_inherit = True
        if parent and parent.has_rollout is False:
            thread.has_rollout = False
            return
        with self._guarded(thread):
            rollouts = self._home.rollouts_of(thread_id, recent=True) if self._home else []
            if rollouts and (header := rollouts[-1].header).spawned_by:
                thread.is_announced = True
                info = {"id": thread_id, "parentThreadId": header.spawned_by, **header.agent()}
                started = {"method": methods.THREAD_STARTED, "params": {"thread": info}, "rollout": {"by": "follower"}}
                yield owner, Selected("server", encode(started), methods.THREAD_STARTED, thread_id)

    def _locate(self, thread: FollowedThread, *, anywhere: bool = False) -> bool:
        """Find the rollout of a thread that no reply has named, and return whether the thread has one."""
        if thread.has_rollout is None and (home := self._home):
            found = home.rollouts_of(thread.id, recent=True) or (home.rollouts_of(thread.id) if anywhere else [])
            if found:
                thread.move_to(home, found[-1].path)
        return bool(thread.has_rollout)

    def _reader_of(self, thread_id: str | None) -> RolloutReader | None:
        """Return the reader of a parent, once it has read all that there is."""
        thread = self._threads.get(thread_id or "")
        if thread and self._locate(thread):
            thread.read()
        return thread.reader if thread else None

    # A running thread

    def _before(self, thread: FollowedThread, message: Selected) -> Found:
        method, turn = message.method or "", message.turn
        for child in message.children:
            if child not in self._threads and self._home and (owner := self._owner_of(child)):
                yield from self._add_sub_agent(child, owner, thread)
        if method == methods.RAW_ITEM and thread.mode != "raw":
            thread.note_raw_item()
        elif message.opening and message.opening.path and thread.has_rollout and self._home:
            thread.move_to(self._home, Path(message.opening.path))
        thread.has_reviewers |= methods.is_approval_review(method) or message.view == views.REVIEW_ENTERED
        new_turn = turn if turn not in thread.seen_live and methods.is_part_of_a_turn(method) else None
        if new_turn and thread.mode != "raw" and thread.may_inherit:
            yield from self._inherited_items(thread, new_turn)
        if thread.mode == "undecided" and (message.view in views.MESSAGES or method == methods.TURN_COMPLETED):
            thread.mode = "followed"
            yield self._following_notice(thread)
        if thread.mode == "followed" and self._locate(thread, anywhere=bool(new_turn)):
            yield from self._read_up_to(thread, message)
            yield from self._due(thread, everything=bool(new_turn) and method == methods.TURN_COMPLETED)
        elif method == methods.FORK and self._locate(thread):
            thread.release()  # The fork's copies are known by these lines.
        elif message.is_interrupted and turn and self._locate(thread):
            yield from thread.wait_for(turn, methods.TURN_COMPLETED, END_SECONDS)
            if note := thread.abort_note(turn):
                yield thread.owner, Selected("server", note, methods.RAW_ITEM, thread.id)
        if new_turn:
            yield from self._begin_turn(thread, new_turn, message)
        if method == methods.TURN_COMPLETED or message.view == views.REVIEW_EXITED:
            yield from self._read_reviewers(thread)

    def _inherited_items(self, thread: FollowedThread, turn: str) -> Found:
        """Give what a sub-agent has had before this turn: its parent's items, and its turns on earlier servers."""
        thread.may_inherit = False
        rollouts = self._home.rollouts_of(thread.id, recent=True) if self._home else []
        if self._locate(thread, anywhere=True):
            if not rollouts or rollouts[0].header.forked_from_id:
                yield from thread.wait_for(turn, methods.TURN_STARTED, END_SECONDS)
            thread.let_past_go(turn)
            yield from self._due(thread)

    def _begin_turn(self, thread: FollowedThread, turn: str, message: Selected) -> Found:
        thread.seen_live.add(turn)
        if thread.is_reviewing:  # The reviewer's own turn.
            return
        thread.turn, thread.is_reviewing = turn, message.view == views.REVIEW_ENTERED
        if thread.mode == "followed":
            yield self._following_notice(thread)
        if (home := self._home) and thread.has_rollout is not False:
            owner = thread.owner
            self._open_turns.put(OpenTurn(owner.session, os.fsencode(home.folder), thread.id, turn, owner.labels))

    def _following_notice(self, thread: FollowedThread) -> tuple[Owner, Selected]:
        found = thread.has_rollout is not False and self._home is not None and self._home.is_visible()
        value = encode({"method": methods.FOLLOWING, "params": {"threadId": thread.id, "found": found}})
        return thread.owner, Selected("server", value, methods.FOLLOWING, thread.id)

    def _read_up_to(self, thread: FollowedThread, message: Selected) -> Iterator[None]:
        turn, is_start = message.turn or "", message.method == methods.ITEM_STARTED
        is_call = message.call and not message.call.startswith(_CALLS_FROM_CODE) and not thread.is_reviewing
        if message.method == methods.TURN_COMPLETED:
            yield from thread.wait_for(turn, methods.TURN_COMPLETED, END_SECONDS)
        elif message.view == views.COMPACTION and not is_start:
            yield from thread.wait_for(turn, methods.COMPACTED, END_SECONDS)
        elif is_start and message.view == views.PROMPT and not thread.is_reviewing:
            yield from thread.wait_for(turn, "user", ITEM_SECONDS)
        elif message.call and is_call and (message.view is None or (is_start and message.view in _CALL_VIEWS)):
            yield from thread.wait_for(turn, message.call, ITEM_SECONDS, is_another=is_start)
        elif message.method == methods.FORK:  # The fork's model sees all that the file has.
            thread.release()
        else:
            thread.read()

    def _read_reviewers(self, parent: FollowedThread) -> Found:
        for reviewer in self._reviewers.with_news(self._home, parent) if self._home and parent.has_reviewers else ():
            with self._guarded(reviewer):
                reviewer.read()
                yield from self._due(reviewer, everything=True)

    def _due(self, thread: FollowedThread, *, everything: bool = False) -> Found:
        for message in thread.take(everything=everything):
            if selected := self._select(thread.owner, thread.digests, message):
                thread.recorder.note(selected, message.turn)
                yield thread.owner, selected

    def _select(self, owner: Owner, digests: Digests, message: RolloutMessage) -> Selected | None:
        if message.position:
            self._tiers.correct(owner, message.thread, message.position)
        return digests.select(message, self._limit)

    # A thread's end

    def mark_unobserved(self, thread_id: str) -> Found:
        """Note that the server goes on unobserved. Resuming the thread catches up with its rollout, if it has one."""
        if thread := self._threads.get(thread_id):
            thread.is_loaded = False
            if thread.turn and thread.has_rollout is False:
                yield _loss(thread, "no client was listening")

    def release(self, thread_id: str) -> None:
        """Stop following a thread that is not loaded, as its files are about to be replaced."""
        self._threads.pop(thread_id, None)

    def forget(self, thread_ids: Iterable[str]) -> None:
        """Stop following the threads of a closed session, since any further record would open it again."""
        for thread in filter(None, map(self._threads.get, thread_ids)):
            thread.turn, thread.is_closed = None, True
            thread.stop_reading()
            self._contents.pop(thread.owner, None)
            self._restored.pop(thread.id, None)
            self._reviewers.release(thread.id)
            self._open_turns.remove(thread.id)

    def reopen(self, owner: Owner, thread_id: str) -> Found:
        """Give the past of a thread that goes on after its session was closed, or else mark it as lost."""
        known = self._threads.get(thread_id)
        thread = self._add(thread_id, owner, known.mode if known else "undecided")
        thread.is_announced, thread.has_rollout, thread.is_loaded = True, False, bool(known and known.is_loaded)
        yield from self._catch_up(thread, has_ended=False)
        if not thread.has_rollout:
            yield _loss(thread, "its session was closed")

    def close(self) -> Found:
        """Give what a server that has gone wrote to its files and never sent."""
        for thread in list(self._threads.values()):
            yield from self._finish(thread)

    def _finish(self, thread: FollowedThread) -> Found:
        if thread.is_closed:
            return
        with self._guarded(thread):
            if thread.mode == "followed" and thread.is_loaded and self._locate(thread):
                thread.release()
                yield from self._due(thread, everything=True)
            yield from self._read_reviewers(thread)
            if thread.turn and self._home and thread.has_rollout is not False:
                yield from self._cut_off_turn(thread, self._home, thread.turn)
            elif thread.is_loaded:
                yield from self._lines(thread, None)
        self._reviewers.release(thread.id)
        self._open_turns.remove(thread.id)

    def recover_open_turns(self) -> Found:
        """Give the turns of taps that were killed."""
        for left in self._open_turns.abandoned() if self._reads_files else ():
            thread = self._new_thread(left.thread, Owner.of(left.session or "", left.labels), "followed")
            with self._guarded(thread):
                yield from self._cut_off_turn(thread, Home(Path(os.fsdecode(left.home)), self._limit), left.turn)

    def _cut_off_turn(self, thread: FollowedThread, home: Home, turn: str) -> Found:
        past = self._past(thread, home, home.rollouts_of(thread.id), has_ended=True)
        return ((thread.owner, selected) for selected in past.from_turn(turn))

    @contextmanager
    def _guarded(self, thread: FollowedThread) -> Iterator[None]:
        """Give up a rollout that cannot be read. The operator then finds that the turns have no end, and marks them."""
        try:
            yield
        except (OSError, ItemfoldError) as error:
            log.warning("cannot read the rollout of the thread %r: %s", thread.id, error)
            thread.stop_reading()


def _loss(thread: FollowedThread, why: str) -> tuple[Owner, Selected]:
    return thread.owner, Selected("server", loss_marker(thread.id, why), methods.RAW_ITEM, thread.id)
