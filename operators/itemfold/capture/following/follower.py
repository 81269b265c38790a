"""Joining one connection's wire with its rollouts, so that each item is published ahead of the view that shows it."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import UNSET
from msgspec.json import encode

from itemfold.capture.following.home import Home
from itemfold.capture.following.open_turns import OpenTurn, OpenTurnMarkers
from itemfold.capture.following.past import Past, ToldMessages
from itemfold.capture.following.thread import FollowedThread, Mode
from itemfold.capture.homes import thread_named_by
from itemfold.capture.markers import loss_marker, too_large_marker
from itemfold.capture.owners import Owner
from itemfold.capture.rollouts.entries import Header
from itemfold.capture.rollouts.outbox import Told
from itemfold.capture.rollouts.translation import Translation
from itemfold.capture.tiers import Tiers
from itemfold.capture.traffic import Opening, Selected
from itemfold.errors import ItemfoldError
from itemfold.wire.codex import methods, views

log = logging.getLogger("itemfold")

END_SECONDS = 2.0
"""How long a turn's end, or a compaction's, may wait for its line in the file."""
ITEM_SECONDS = 0.1
"""The same for a prompt or a call. One that comes later is still taken."""

_CALL_VIEWS = views.TOOLS | {views.SUB_AGENT}
_CALLS_FROM_CODE = ("exec-", "subagent-")
"""These ids are of no call that the model made."""

Publish = Callable[[Owner, Selected], None]


class Follower:
    """Call `before` and `after` around each message that is published. Neither raises for a file's sake."""

    def __init__(
        self,
        publish: Publish,
        owner_of: Callable[[str], Owner | None],
        tiers: Tiers,
        notes: OpenTurnMarkers,
        max_record_bytes: int,
        *,
        reads_files: bool,
    ) -> None:
        self._publish, self._open_turns, self._max_record_bytes = publish, notes, max_record_bytes
        self._owner_of, self._tiers, self._reads_files = owner_of, tiers, reads_files
        self._home: Home | None = None
        self._threads: dict[str, FollowedThread] = {}
        self._helpers: dict[str, FollowedThread] = {}
        self._seen_files: set[Path] = set()
        self._started = time.time()

    def note_home(self, folder: Path) -> None:
        if self._home is None and self._reads_files:
            self._home = Home(folder, self._max_record_bytes)

    def before(self, owner: Owner, message: Selected) -> None:
        if message.thread is None or not methods.is_link(message.method):
            return
        if thread := self._threads.get(message.thread):
            thread.owner = owner  # It may have gained labels.
        if message.opening and message.announced:
            self._open(owner, message.thread, message.opening)
        elif message.method == methods.FORK and thread is None:
            self._catch_up(self._add(message.thread, owner, "followed"), has_ended=False).is_loaded = False
        elif thread and thread.is_closed:
            return
        elif thread or (message.direction == "server" and self._home):
            thread = thread or self._add_sub_agent(message.thread, owner, None)
            with self._guarded(thread):
                self._before(thread, message)

    def after(self, message: Selected) -> None:
        thread = self._threads.get(message.thread or "")
        if thread is None:
            return
        if message.method == methods.TURN_COMPLETED and message.turn:
            thread.end_turn(message.turn)
            self._open_turns.remove(thread.id)
        elif message.method == methods.THREAD_CLOSED:
            self._finish(self._threads.pop(thread.id))
        elif (
            message.view == views.COMPACTION and message.method == methods.ITEM_COMPLETED and thread.mode != "followed"
        ):
            with self._guarded(thread):
                if self._locate(thread) and message.turn:
                    thread.wait_for(message.turn, methods.COMPACTED, END_SECONDS)
                    self._send(thread, thread.take())

    def _add(self, thread_id: str, owner: Owner, mode: Mode) -> FollowedThread:
        thread = self._threads[thread_id] = FollowedThread(thread_id, owner, mode, self._parent_of)
        return thread

    def _open(self, owner: Owner, thread_id: str, opening: Opening) -> None:
        known = self._threads.get(thread_id)
        if opening.path is UNSET or (known and known.is_loaded and opening.method == methods.RESUME):
            return
        thread = self._add(thread_id, owner, "undecided" if opening.wants_raw_events else "followed")
        thread.is_announced, thread.has_rollout = True, False
        if not (opening.path and self._home):
            return
        self._home.recent_files()
        if not self._home.is_visible():
            log.warning("cannot read %s, so threads without raw events will be incomplete", self._home.folder)
        elif opening.method == methods.RESUME:
            self._catch_up(thread, has_ended=opening.is_idle)
        if self._home.is_visible() and (opening.method != methods.RESUME or not Path(opening.path).exists()):
            thread.has_rollout = True
            thread.move_to(Path(opening.path), self._max_record_bytes)

    def _catch_up(self, thread: FollowedThread, *, has_ended: bool) -> FollowedThread:
        with self._guarded(thread):
            if self._home:
                past = Past(self._home, thread.id, self._max_record_bytes)
                self._tell(thread.owner, past.tell(has_ended=has_ended), thread.heard)
                if past.translation and past.tail:
                    thread.go_on_from(past.translation, past.tail)
                    thread.has_rollout = True
        return thread

    def _add_sub_agent(self, thread_id: str, owner: Owner, parent: FollowedThread | None) -> FollowedThread:
        """Only its rollout has its role and name."""
        thread = self._add(thread_id, owner, "followed" if parent and parent.mode == "followed" else "undecided")
        thread.may_inherit = True
        if parent and parent.has_rollout is False:
            thread.has_rollout = False
        with self._guarded(thread):
            header = (
                self._home.header(thread.tail.path) if self._locate(thread) and self._home and thread.tail else None
            )
            if header and header.spawned_by:
                info = {"id": thread_id, "parentThreadId": header.spawned_by, **header.agent()}
                started = {"method": methods.THREAD_STARTED, "params": {"thread": info}, "rollout": {"by": "follower"}}
                self._publish(owner, Selected("server", encode(started), methods.THREAD_STARTED, thread_id))
                thread.is_announced = True
        return thread

    def _locate(self, thread: FollowedThread, *, anywhere: bool = False) -> bool:
        if thread.has_rollout is None and self._home:
            files = [file for file in self._home.recent_files() if thread_named_by(file.name) == thread.id]
            if files := files or (self._home.files_by_thread().get(thread.id, []) if anywhere else []):
                thread.has_rollout = True
                thread.move_to(files[-1], self._max_record_bytes)
        return bool(thread.has_rollout)

    def _parent_of(self, header: Header) -> Translation | None:
        parent = self._threads.get(header.parent or "")
        if parent and self._locate(parent):
            parent.read()
        return parent.translation if parent else None

    def _before(self, thread: FollowedThread, message: Selected) -> None:
        method, turn = message.method or "", message.turn
        for child in message.children:
            if child not in self._threads and self._home and (owner := self._owner_of(child)):
                self._add_sub_agent(child, owner, thread)
        if method == methods.RAW_ITEM and thread.mode != "raw":
            thread.note_raw_item()
        elif message.opening and message.opening.path and thread.has_rollout:
            thread.move_to(Path(message.opening.path), self._max_record_bytes)
        thread.has_helpers |= methods.is_approval_review(method) or message.view == views.REVIEW_ENTERED
        is_new_turn = bool(turn and turn not in thread.heard and methods.is_part_of_a_turn(method))
        if is_new_turn and turn and thread.mode != "raw" and thread.may_inherit:
            self._send_opening(thread, turn)
        if thread.mode == "undecided" and (message.view in views.MESSAGES or method == methods.TURN_COMPLETED):
            thread.mode = "followed"
            self._say_where_items_are(thread)
        if thread.mode == "followed" and self._locate(thread, anywhere=is_new_turn):
            self._read_up_to(thread, message, is_new_turn)
        if turn and is_new_turn:
            self._begin_turn(thread, turn, message)
        if thread.has_helpers and (method == methods.TURN_COMPLETED or message.view == views.REVIEW_EXITED):
            self._read_helpers()

    def _send_opening(self, thread: FollowedThread, turn: str) -> None:
        """Publish the parent's items that a sub-agent began with, ahead of its first turn."""
        thread.may_inherit = False
        if self._locate(thread):
            thread.read()
            if thread.translation is None or thread.translation.header.forked_from_id:
                thread.wait_for(turn, methods.TURN_STARTED, END_SECONDS)
                self._send(thread, thread.take())

    def _begin_turn(self, thread: FollowedThread, turn: str, message: Selected) -> None:
        thread.heard.add(turn)
        if thread.is_reviewing:  # The reviewer's own turn.
            return
        thread.turn, thread.is_reviewing = turn, message.view == views.REVIEW_ENTERED
        if thread.mode == "followed":
            self._say_where_items_are(thread)
        if self._home and thread.has_rollout is not False:
            self._open_turns.put(
                OpenTurn(thread.owner.session, os.fsencode(self._home.folder), thread.id, turn, thread.owner.labels)
            )

    def _say_where_items_are(self, thread: FollowedThread) -> None:
        found = thread.has_rollout is not False and self._home is not None and self._home.is_visible()
        value = encode({"method": methods.FOLLOWING, "params": {"threadId": thread.id, "found": found}})
        self._publish(thread.owner, Selected("server", value, methods.FOLLOWING, thread.id))

    def _read_up_to(self, thread: FollowedThread, message: Selected, is_new_turn: bool) -> None:
        turn, is_start = message.turn or "", message.method == methods.ITEM_STARTED
        is_call = message.call and not message.call.startswith(_CALLS_FROM_CODE) and not thread.is_reviewing
        if message.method == methods.TURN_COMPLETED:
            thread.wait_for(turn, "end", END_SECONDS)
        elif message.view == views.COMPACTION and not is_start:
            thread.wait_for(turn, methods.COMPACTED, END_SECONDS)
        elif is_start and message.view == views.PROMPT and not thread.is_reviewing:
            thread.wait_for(turn, "user", ITEM_SECONDS)
        elif message.call and is_call and (message.view is None or (is_start and message.view in _CALL_VIEWS)):
            thread.wait_for(turn, message.call, ITEM_SECONDS, is_another=is_start)
        else:
            thread.read()
        self._send(thread, thread.take(everything=is_new_turn and message.method == methods.TURN_COMPLETED))

    def _read_helpers(self) -> None:
        """A reviewer has no thread on the wire. Its file is a new one that names a known thread as its parent."""
        for path in self._home.recent_files() if self._home else ():
            if self._home and path not in self._seen_files and path.stat().st_mtime >= self._started - 1:
                self._consider(path, self._home.header(path))
        for helper in self._helpers.values():
            with self._guarded(helper):
                helper.read()
                self._send(helper, helper.take(everything=True))

    def _consider(self, path: Path, header: Header | None) -> None:
        if header is None:
            return
        self._seen_files.add(path)
        parent = self._threads.get(header.spawned_by or "")
        if parent and header.is_helper and not (header.is_review and parent.mode == "raw"):
            helper = self._helpers[header.id] = FollowedThread(header.id, parent.owner, "followed", self._parent_of)
            helper.move_to(path, self._max_record_bytes)

    def mark_unobserved(self, thread_id: str) -> None:
        """The server goes on unheard. Resuming the thread catches up with its rollout, if it has one."""
        if thread := self._threads.get(thread_id):
            thread.is_loaded = False
            if thread.turn and thread.has_rollout is False:
                marker = loss_marker(thread_id, "no client was listening")
                self._publish(thread.owner, Selected("server", marker, methods.RAW_ITEM, thread_id))

    def forget(self, thread_ids: Iterable[str]) -> None:
        """Their session is closed, and nothing that is left of it may bring it back."""
        for thread in filter(None, map(self._threads.get, thread_ids)):
            thread.turn, thread.is_closed = None, True
            self._open_turns.remove(thread.id)

    def reopen(self, owner: Owner, thread_id: str) -> None:
        """Publish the past of a thread that goes on after its session was closed, or else mark it as lost."""
        known = self._threads.get(thread_id)
        thread = self._add(thread_id, owner, known.mode if known else "undecided")
        thread.is_announced, thread.has_rollout, thread.is_loaded = True, False, bool(known and known.is_loaded)
        if not self._catch_up(thread, has_ended=False).has_rollout:
            marker = loss_marker(thread_id, "its session was closed")
            self._publish(owner, Selected("server", marker, methods.RAW_ITEM, thread_id))

    def close(self) -> None:
        """The server has gone. What it wrote and never sent is in its files."""
        for thread in list(self._threads.values()):
            self._finish(thread)

    def _finish(self, thread: FollowedThread) -> None:
        if thread.is_closed:
            return
        with self._guarded(thread):
            if thread.mode == "followed" and thread.is_loaded and self._locate(thread):
                thread.finish()
                self._send(thread, thread.take(everything=True))
            if thread.has_helpers:
                self._read_helpers()
            if thread.turn and self._home and thread.has_rollout is not False:
                past = Past(self._home, thread.id, self._max_record_bytes, alone=True)
                self._tell(thread.owner, past.tell_from(thread.turn))
        self._open_turns.remove(thread.id)

    def recover_open_turns(self) -> None:
        """Finish the turns of taps that were killed."""
        for note in self._open_turns.abandoned() if self._reads_files else ():
            owner = Owner.of(note.session or "", note.labels)
            with self._guarded(FollowedThread(note.thread, owner, "followed", self._parent_of)):
                home = Home(Path(os.fsdecode(note.home)), self._max_record_bytes)
                self._tell(owner, Past(home, note.thread, self._max_record_bytes, alone=True).tell_from(note.turn))

    @contextmanager
    def _guarded(self, thread: FollowedThread) -> Iterator[None]:
        """Without its rollout, the operator finds that a thread's turns have no end, and marks them."""
        try:
            yield
        except (OSError, ItemfoldError) as error:
            log.warning("cannot read the rollout of the thread %r: %s", thread.id, error)
            thread.has_rollout, thread.tail = False, None

    def _tell(self, owner: Owner, telling: ToldMessages, turns: set[str] | None = None) -> None:
        for translation, told in telling:
            if turns is not None and told.place:
                turns.add(told.place.turn)
            self._publish_told(owner, translation.id, told)

    def _send(self, thread: FollowedThread, messages: Iterable[Told]) -> None:
        for told in messages:
            self._publish_told(thread.owner, thread.id, told)

    def _publish_told(self, owner: Owner, thread_id: str, told: Told) -> None:
        # A line that cannot be read may hold configuration, so none of it leaves the machine.
        if told.loses_item:
            marker = loss_marker(thread_id, "unreadable in its rollout")
            if told.defect and told.defect.reason == "too_large":
                marker = too_large_marker(marker, told.defect.size)
            self._publish(owner, Selected("server", marker, methods.RAW_ITEM, thread_id))
        elif isinstance(told.message, dict):
            if told.place:
                self._tiers.correct(owner, thread_id, told.place)
            self._publish(owner, Selected(told.direction, told.encoded(self._max_record_bytes), told.method, thread_id))
