"""Holding a client's request about a thread until the server's home has that thread."""

import logging
import threading
import time
import uuid
from collections import deque
from concurrent.futures import Future
from typing import Any

from msgspec.json import decode, encode

from itemfold.capture.bindings import Binding, binding_in
from itemfold.capture.following.catch_up import Restored
from itemfold.capture.owners import Owner, OwnerError
from itemfold.capture.pipeline import Pipeline
from itemfold.capture.rollouts.files import default_home
from itemfold.capture.transports.interceptor import INVALID_PARAMS, Wires
from itemfold.errors import ItemfoldError
from itemfold.restore.home import CodexHome, Plan
from itemfold.restore.restorer import Restorer, is_thread_id
from itemfold.restore.sources import RestoreError
from itemfold.wire.codex import methods
from itemfold.wire.codex.envelopes import Envelope, envelope_of, subject_of

log = logging.getLogger("itemfold")

NOT_RESTORED = -32050
SERVER_SECONDS = 30.0
AWAY_SECONDS = 10.0
"""After a cache has failed to answer, how long the home's copies are used without asking it."""
_NEEDS_THE_THREAD = methods.READING_REQUESTS | {methods.RESUME, methods.FORK}


class RestoreGate:
    """Restores the threads that one client asks for, in the background. Lines about other threads go past."""

    def __init__(self, restorer: Restorer, pipeline: Pipeline, labels: dict[str, str], wires: Wires) -> None:
        self._restorer, self._pipeline, self._labels, self._wires = restorer, pipeline, labels, wires
        self._changed = threading.Condition()
        self._held: dict[str, deque[bytes]] = {}
        self._asked: dict[object, Future[Envelope]] = {}
        self._unloading: dict[str, tuple[CodexHome, list[str]]] = {}
        """For each thread that is being unloaded, it and its sub-agents as the server archives them."""
        self._unarchiving: set[str] = set()
        """The threads whose `thread/unarchived` is still to come, and is not for the client."""
        self._away_until = 0.0

    def holds(self, line: bytes) -> bool:
        request = envelope_of(line)
        thread = subject_of(request).thread_id if request.method else None
        with self._changed:
            if thread in self._held:
                self._held[thread].append(line)
            elif thread and _needs_its_thread(request):
                self._held[thread] = deque([line])
                threading.Thread(target=self._work_through, args=[thread], daemon=True).start()
            return thread in self._held

    def hides(self, line: bytes) -> bool:
        if not (self._asked or self._unloading or self._unarchiving):
            return False
        message = envelope_of(line)
        if message.method in (methods.THREAD_ARCHIVED, methods.THREAD_UNARCHIVED):
            thread = subject_of(message).thread_id or ""
            if message.method == methods.THREAD_UNARCHIVED and thread in self._unarchiving:
                self._unarchiving.discard(thread)
                return True
            for root, (home, archived) in self._unloading.copy().items():
                if thread in archived or root in home.lineage(thread):
                    archived += [thread] * (thread not in archived)
                    return True
        if not message.method and (asked := self._asked.get(message.id)):
            asked.set_result(message)
            return True
        return False

    def drain(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._held)

    def _work_through(self, thread: str) -> None:
        lines = self._held[thread]
        while True:
            with self._changed:
                if not lines:
                    del self._held[thread]
                    self._changed.notify_all()
                    return
            request = envelope_of(line := lines.popleft())
            try:
                if _needs_its_thread(request):
                    self._prepare(thread, request)
                self._wires.forward(line)
            except Exception as error:
                self._refuse(thread, request, error)

    def _refuse(self, thread: str, request: Envelope, error: Exception) -> None:
        why = str(error) if isinstance(error, ItemfoldError | OSError) else type(error).__name__
        log.error("cannot restore the thread %s: %s", thread, why)
        code, cause = (INVALID_PARAMS, "refused") if isinstance(error, OwnerError) else (NOT_RESTORED, "unwritable")
        data = {"cause": error.cause if isinstance(error, RestoreError) else cause}
        refusal = {"code": code, "message": f"itemfold cannot restore the thread {thread}: {why}", "data": data}
        self._wires.to_client(encode({"id": request.id, "error": refusal}))

    def _prepare(self, thread: str, request: Envelope) -> None:
        # The answer also shows that the server has named its home.
        loaded = decode(self._ask(methods.LIST_LOADED).result or b"{}").get("data", ())
        home = CodexHome(self._pipeline.home or default_home(), self._server_config)
        is_reading = request.method in methods.READING_REQUESTS
        if thread in loaded and (is_reading or not home.has(thread)):
            return
        binding = binding_in(request.params) or Binding()
        wanted = Binding(binding.session, Owner.of("", self._labels).confirmed(None, binding.labels).labels)
        self._restore(home, thread, wanted, loaded)
        if is_reading:  # Make Codex index the file's turns, by beginning a fork that every version then refuses.
            self._ask(methods.FORK, threadId=thread, lastTurnId=(none := str(uuid.uuid4())), modelProvider=none)

    def _restore(self, home: CodexHome, thread: str, wanted: Binding, loaded: list[str]) -> None:
        is_here = home.has(thread)
        if is_here and time.monotonic() < self._away_until:
            return
        try:
            answer = self._restorer.fetch(home, thread, wanted, is_optional=is_here)
        except RestoreError as error:
            if not is_here or error.cause == "refused":
                raise
            if error.cause != "unknown":
                self._away_until = time.monotonic() + AWAY_SECONDS
                log.warning("going on with this home's copy of the thread %s, as %s", thread, error)
            return
        outcome = self._restorer.write(home, answer, lambda changes: self._make_way(home, changes, loaded))
        for plan in outcome.plans:
            self._pipeline.note_restored(
                plan.log.thread_id, Restored(plan.log.folded_turn_id, plan.log.digest, time.monotonic())
            )
            if plan.change != "kept":
                log.info("restored the thread %s: %s", plan.log.thread_id, plan.change)
        for warning in outcome.warnings:
            log.warning("%s", warning)
        if parent := outcome.missing_parent(home):
            self._restore(home, parent, wanted, loaded)

    def _make_way(self, home: CodexHome, changes: list[Plan], loaded: list[str]) -> None:
        """Unload the copies that are about to change, and publish those that have lines of their own."""
        for plan in changes:
            if plan.log.thread_id in loaded:
                self._unload(home, plan.log.thread_id)
            if plan.change == "replaced":
                self._pipeline.publish_past(plan.log.thread_id)

    def _unload(self, home: CodexHome, thread: str) -> None:
        """Archive a thread and bring it back, which is the one way to make a server let go of it at once."""
        self._unloading[thread] = home, (archived := [thread])
        try:
            if self._ask(methods.ARCHIVE, threadId=thread).error:
                return
            # The notifications follow the reply, so the list of sub-agents grows while we go through it.
            for each in archived:
                self._pipeline.mark_unobserved(each)
                self._unarchiving.add(each)
                if self._ask(methods.UNARCHIVE, threadId=each).error:
                    self._unarchiving.discard(each)
                self._ask(methods.LIST_LOADED)
        finally:
            del self._unloading[thread]

    def _server_config(self) -> dict[str, Any]:
        return decode(self._ask(methods.READ_CONFIG).result or b"{}").get("config") or {}

    def _ask(self, method: str, **params: Any) -> Envelope:
        own_id = f"itemfold-{uuid.uuid4()}"
        answer = self._asked[own_id] = Future[Envelope]()
        try:
            self._wires.to_server(encode({"id": own_id, "method": method, "params": params}))
            return answer.result(SERVER_SECONDS)
        finally:
            del self._asked[own_id]


def _needs_its_thread(request: Envelope) -> bool:
    if request.method not in _NEEDS_THE_THREAD or request.id is None:
        return False
    subject = subject_of(request)
    return is_thread_id(subject.thread_id) and not subject.path and bytes(subject.history) in (b"", b"null")
