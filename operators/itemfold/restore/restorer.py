"""Bringing a home's copy of a thread up to date, or saying why that cannot be done."""

import logging
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from itemfold.capture.bindings import Binding
from itemfold.capture.owners import Owner, OwnerError
from itemfold.restore.home import CodexHome, Plan
from itemfold.restore.sources import ANSWER_SECONDS, RestoreError, Source
from itemfold.wire.restoring import ThreadRollouts

log = logging.getLogger("itemfold")

_THREAD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_BEHIND = {
    "barrier_not_arrived": "the operator or the cache has not caught up with Kafka",
    "turn_not_arrived": "the turn to wait for has not arrived",
    "cache_behind": "the cache is behind",
}


class Outcome(NamedTuple):
    plans: list[Plan]
    """The sub-agents' plans, and last that of the thread that was asked for."""
    warnings: list[str]

    def missing_parent(self, home: CodexHome) -> str | None:
        """Return the thread to restore next, if this one is a sub-agent whose parent the home lacks."""
        parent = self.plans[-1].header.spawned_by
        return parent if parent and is_thread_id(parent) and not home.has(parent) else None


def is_thread_id(text: object) -> bool:
    return type(text) is str and _THREAD_ID.fullmatch(text) is not None


@dataclass
class Restorer:
    """Fetches a thread from a source, and writes it into a home."""

    source: Source
    allows_incomplete: bool
    seconds: float
    default_session: str | None = None
    send_barrier: Callable[[str], tuple[str, bool] | None] = lambda _: None
    """Publishes a barrier for a session, and returns its id and whether Kafka has taken it."""

    def fetch(
        self, home: CodexHome, thread: str, wanted: Binding, *, after_turn: str | None = None, is_optional: bool = False
    ) -> ThreadRollouts:
        """Ask the source for all that has reached Kafka. Raises RestoreError and OwnerError.

        `is_optional` means that the home's copy will do in an outage. A source that is away or has not heard of the
        thread is then not waited for, and one that stays behind is no failure if the home has all that it has.
        """
        deadline, known = time.monotonic() + self.seconds, home.owners.find(thread)
        session = known[1].session if known else wanted.session or self.default_session
        try:
            whose = self.source.owner(thread, session, 0 if is_optional else deadline)
        except RestoreError as error:
            if not (is_optional and error.cause == "behind"):
                raise
            whose = self.source.owner(thread, session, deadline)
        owner = Owner.of(whose.session, whose.labels).confirmed(wanted.session, wanted.labels)
        if whose.labels and wanted.labels and whose.labels.keys().isdisjoint(wanted.labels):
            raise OwnerError("the thread's owner has none of these labels")
        if known:
            known[1].confirmed(owner.session, owner.labels)
        barrier, is_in_kafka = (self.source.is_live and self.send_barrier(owner.session)) or (None, True)
        have = home.copy_of(thread).digest
        ask = partial(self.source.rollouts, thread, owner.session, have=have, barrier=barrier, after_turn=after_turn)
        if not is_optional:
            return ask(deadline)
        if not is_in_kafka:  # Nothing can be confirmed while Kafka is away.
            return _taken_as_current(ask(0, barrier=None))
        return self._wait_unless_in_vain(home, ask, deadline)

    def _wait_unless_in_vain(
        self, home: CodexHome, ask: Callable[[float], ThreadRollouts], deadline: float
    ) -> ThreadRollouts:
        """Wait for an operator that is only slow, but go past one that is down if the home has all that is known."""
        while True:
            answer = ask(min(deadline, time.monotonic() + ANSWER_SECONDS))
            if _BEHIND.keys().isdisjoint(answer.reasons):
                return answer
            if any(home.plan(each).change != "kept" for each in answer.threads):
                return ask(deadline)
            if time.monotonic() >= deadline or self.source.is_stalled():
                thread = answer.threads[0].thread_id
                log.warning("going on with this home's copy of the thread %s, as the cache stays behind", thread)
                return _taken_as_current(answer)

    def write(self, home: CodexHome, answer: ThreadRollouts, prepare: Callable[[list[Plan]], None]) -> Outcome:
        """Write what was fetched. `prepare` may first publish and unload what is about to change."""
        if not all(is_thread_id(log.thread_id) for log in answer.threads):
            raise RestoreError("incomplete", "the source names a thread by an id that Codex does not take")
        try:
            with home.lock(answer.owner.session):
                plans = [home.plan(log) for log in reversed(answer.threads)]
                changes = [plan for plan in plans if plan.change != "kept"]
                warnings = self._check(answer.reasons, is_changing=bool(changes))
                owner = Owner.of(answer.owner.session, answer.owner.labels)
                for plan in plans:  # This comes first, because `prepare` publishes under the home's owners.
                    known = home.owners.remember(plan.log.thread_id, plans[-1].log.thread_id, owner)
                    known.confirmed(owner.session, owner.labels)
                if any(plan.local.files for plan in changes):
                    prepare(changes)
                    plans = [home.plan(log) for log in reversed(answer.threads)]
                for plan in plans:
                    home.carry_out(plan)
        except OSError as error:
            raise RestoreError("unwritable", f"cannot write to the Codex home: {error}") from None
        return Outcome(plans, warnings + answer.not_restored if changes else warnings)

    def _check(self, reasons: list[str], *, is_changing: bool) -> list[str]:
        """Refuse a history with a gap, unless the home has all that is known of it already."""
        if behind := next((_BEHIND[reason] for reason in _BEHIND if reason in reasons), None):
            error = RestoreError("behind", f"after {self.seconds:g} s {behind}, so later turns may be missing")
        elif reasons and is_changing:
            error = RestoreError("incomplete", f"its history is incomplete ({', '.join(reasons)})")
        else:
            return []
        if not self.allows_incomplete:
            raise RestoreError(error.cause, f"{error}. To go on all the same, pass --allow-incomplete")
        return [f"Going on, although {error}."]


def _taken_as_current(answer: ThreadRollouts) -> ThreadRollouts:
    answer.reasons = [reason for reason in answer.reasons if reason not in _BEHIND]
    return answer
