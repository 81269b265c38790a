"""Finds a session's heading for a report: its project's folder, its first request and its thread's name."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from itemfold.analytics.masking import Mask
from itemfold.analytics.table_buffer import Row
from itemfold.wire.codex import methods
from itemfold.wire.codex.context import is_prompt, text_of
from itemfold.wire.codex.user_messages import folder_in, objective_in, request_in
from itemfold.wire.erasures import erasure_of
from itemfold.wire.events import MAIN, Activity, ItemEvent, ResponseCompleted, SessionEvent, SessionLabelled
from itemfold.wire.references import digest_in

TITLE_CHARACTERS = 160


def note_item(epoch: Row, item: dict[str, Any], typed: bool, mask: Mask) -> None:
    """Take an epoch's folder or first request from an item of `main`. With no `mask`, no request is kept."""
    if item.get("role") != "user" or (epoch.get("folder") and (epoch.get("first_prompt") or not mask)):
        return
    text = text_of(item.get("content"))
    is_request = typed or is_prompt(item)
    if not (is_request or epoch.get("folder")) and (folder := folder_in(text)):
        epoch["folder"] = mask(folder) if mask else folder
    request = request_in(text) if is_request else objective_in(text)
    if mask and request and not (epoch.get("first_prompt") or digest_in(request)):
        epoch["first_prompt"] = mask(request)[:TITLE_CHARACTERS]


def name_in(event: SessionEvent) -> str | None:
    """Return the name that an event gives to the thread of `main`. It is empty if the name was taken away."""
    if isinstance(event, Activity) and event.method == methods.THREAD_NAMED and event.timeline in (MAIN, None):
        return str(event.params.get("threadName") or "")
    return None


class Headings:
    """Collects epochs, oldest first, and then gives the folder and title of each owner's session."""

    def __init__(self) -> None:
        self._sessions: dict[str, dict[str, Row]] = {}

    def epoch(self, session: str, epoch: str) -> Row:
        """Return an epoch's row, which has the columns of the table `sessions`."""
        return self._sessions.setdefault(session, {}).setdefault(epoch, {"labels": {}})

    def note(self, event: SessionEvent) -> None:
        if erasure := erasure_of(event):
            own = self._sessions.get(event.session, {}).items()
            self._sessions[event.session] = {name: row for name, row in own if not erasure.covers(name, row["labels"])}
        elif isinstance(event, SessionLabelled | ResponseCompleted):
            self.epoch(event.session, event.epoch)["labels"] |= event.labels
        elif isinstance(event, ItemEvent) and event.timeline == MAIN:
            note_item(self.epoch(event.session, event.epoch), event.item, event.typed, str)
        elif (name := name_in(event)) is not None:
            self.epoch(event.session, event.epoch)["name"] = name

    @cached_property
    def _joined(self) -> dict[object, Row]:
        found: dict[object, Row] = {}
        for session, epochs in self._sessions.items():
            for epoch in epochs.values():
                row = found.setdefault((session, frozenset(epoch["labels"].items())), {})
                row |= {column: row.get(column) or epoch.get(column) for column in ("folder", "first_prompt")}
                row["name"] = row.get("name") if epoch.get("name") is None else epoch["name"]
        return found

    def of(self, session: str | None, labels: Mapping[str, str]) -> tuple[str | None, str | None]:
        """Return the folder and the title. Two tenants who have used one session id each get their own."""
        row = self._joined.get((session, frozenset(labels.items())), {})
        return row.get("folder"), " ".join((row.get("name") or row.get("first_prompt") or "").split()) or None
