"""From an id in an `item/*` message to the public id of the item or call that it shows."""

from typing import Any, Literal

from itemfold.core.history.live import Live
from itemfold.core.item.digest import digest_of
from itemfold.core.item.incoming import IncomingItem
from itemfold.core.model.active import Thread
from itemfold.core.model.open_work import OpenCall, Turn, push
from itemfold.core.model.rows import Link
from itemfold.core.model.session import Session
from itemfold.core.model.timeline import by_call_id, by_id
from itemfold.core.turn import gaps
from itemfold.core.turn.lifecycle_match import take_awaiting_view, text_checksum
from itemfold.wire.codex import views
from itemfold.wire.codex.context import text_of

Stage = Literal["mentioned", "started", "completed"]
Asking = Literal["unasked", "waiting", "answered"]
"""Whether the server has sent a request about a call. It is all that tells two equal calls with one id apart."""

_MAX_RUNNING_UNDER_ONE_ID = 16


class Linker:
    """One turn's ids. A provider may use an id again, so what counts is which of its uses is still running."""

    __slots__ = ("session", "thread", "turn")

    def __init__(self, session: Session, thread: Thread, turn: Turn) -> None:
        self.session, self.thread, self.turn = session, thread, turn

    def started(self, view_type: str, view_id: str, view: dict[str, Any]) -> Link:
        if call := self._call_without_view(view_type, view_id, view):
            return self._link_call(call, view_type, view, "started")
        link = self._running(view_type, view_id, view)
        if link and link.type == view_type and (link.stage == "mentioned" or view_type not in views.TOOLS):
            return self._advance(link, "started")
        if link and link.type == view_type and link.signature == _signature(view):
            return link
        return self._new_link(view_type, view_id, view, "started")

    def completed(self, view_type: str, view_id: str, view: dict[str, Any]) -> Link:
        link = self._running(view_type, view_id, view, prefer="answered")
        if link is None and (call := self._call_without_view(view_type, view_id, view)):
            return self._link_call(call, view_type, view, "completed")
        link = link or self._latest(view_type, view_id)
        return self._advance(link, "completed") if link else self._new_link(view_type, view_id, view, "completed")

    def mentioned(self, view_type: str, view_id: str, view: dict[str, Any]) -> Link:
        """Return the link for a fragment, or for any other reference to a view."""
        if link := self._running(view_type, view_id, view):
            return link
        if call := self._call_without_view(view_type, view_id, view):
            return self._link_call(call, view_type, view, "mentioned")
        return self._latest(view_type, view_id) or self._new_link(view_type, view_id, view, "mentioned")

    def requested(self, view_type: str, view_id: str, params: dict[str, Any]) -> str | None:
        """Return the public id of the call that a server request is about, if that call is known."""
        link = self._running(view_type, view_id, params, prefer="unasked")
        # A command can need several approvals, but a tool is called once.
        if link and view_type == views.DYNAMIC_CALL == link.type and self._asking(link) != "unasked":
            link = None
        if link and link.type == view_type:
            return None if self._fits_only_earlier(view_id, params, link.signature) else link.public_id
        if call := self._call_without_view(view_type, view_id, params):
            if view_type not in views.TOOLS:
                return self._public_call_id(call)
            if self._fits_only_earlier(view_id, params, self.session.entry_at[call.entry].digest):
                return None
            return self._link_call(call, view_type, params, "mentioned").public_id
        return link.public_id if link and link.stage == "started" else None

    def new_call(self, view_type: str, view_id: str, params: dict[str, Any]) -> str:
        return self._new_link(view_type, view_id, params, "mentioned", is_call=True).public_id

    def eliciting_call(self, params: dict[str, Any]) -> Link:
        """Find the call that an elicitation is about.

        An elicitation names no call. It is from an MCP tool that is running, or else from its server alone.
        """
        session, meta = self.session, params.get("_meta")
        meta = meta if type(meta) is dict else {}
        wanted = _signature({"tool": meta.get("tool_name"), "arguments": meta.get("tool_params", {})})
        calls = [link for link in session.by_turn().links[self.turn.row] if link.type == views.MCP_CALL]
        running = [link for link in calls if link.stage != "completed"]
        running.sort(key=lambda link: (link.signature != wanted, self._asking(link) != "unasked"))
        return running[0] if running else self.apart("call", "elicitation", "")

    def apart(self, kind: Literal["call", "item"], view_type: str, view_id: str) -> Link:
        """Return the link for something that has an id of its own, but is no item."""
        links = self.session.links.get((self.turn.row, view_id), ()) if view_id else ()
        if known := next((link for link in links if link.type == view_type), None):
            return known
        public_id = self.session.assign_in_turn(kind, view_id or None, self.session.turn_at[self.turn.row])
        return self._add(view_type, view_id, public_id, {}, "completed")

    def _asking(self, link: Link) -> Asking:
        requests = self.session.requests_by_call.get(link.public_id)
        return "unasked" if not requests else "waiting" if requests[-1].state == "waiting" else "answered"

    def _fits_only_earlier(self, view_id: str, params: dict[str, Any], signature: bytes | None) -> bool:
        """Whether a tool request has the arguments of a call that is answered, and not this signature."""
        links = self.session.links.get((self.turn.row, view_id), [])[-_MAX_RUNNING_UNDER_ONE_ID:]
        answered = [link.signature for link in links if self._asking(link) == "answered"]
        wanted = _signature(params) if answered and "arguments" in params else None
        return wanted is not None and signature not in (None, wanted) and wanted in answered

    def _running(self, view_type: str, view_id: str, view: dict[str, Any], prefer: Asking | None = None) -> Link | None:
        links = self.session.links.get((self.turn.row, view_id))
        if not links:
            return None
        if len(links) == 1:
            return links[0] if links[0].stage != "completed" else None
        running = [link for link in links[-_MAX_RUNNING_UNDER_ONE_ID:] if link.stage != "completed"]
        if len(running) > 1:
            signature = _signature(view)
            running.sort(
                key=lambda link: (
                    link.type == view_type,
                    signature is not None and link.signature == signature,
                    self._asking(link) == prefer,
                )
            )
        return running[-1] if running else None

    def _latest(self, view_type: str, view_id: str) -> Link | None:
        links = self.session.links.get((self.turn.row, view_id), [])[-_MAX_RUNNING_UNDER_ONE_ID:]
        return next((link for link in reversed(links) if link.type == view_type), links[-1] if links else None)

    def _call_without_view(self, view_type: str, view_id: str, view: dict[str, Any]) -> OpenCall | None:
        if view_type in views.NEVER_CALLS:
            return None
        calls = [call for call in self.turn.calls if call.call_id == view_id and not call.has_view]
        if len(calls) > 1:
            # Calls that share an id may start in any order, so their arguments tell them apart.
            signature = _signature(view)
            calls.sort(
                key=lambda call: (self.session.entry_at[call.entry].digest != signature, call.parked is not None)
            )
        return calls[0] if calls else None

    def _public_call_id(self, call: OpenCall) -> str:
        if call.parked is not None:
            Live(self.session, self.thread, self.turn).add_held(call)
        public_call_id = self.session.entry_at[call.entry].public_call_id
        assert public_call_id is not None
        return public_call_id

    def _link_call(self, call: OpenCall, view_type: str, view: dict[str, Any], stage: Stage) -> Link:
        call.has_view = True
        return self._add(view_type, call.call_id, self._public_call_id(call), view, stage)

    def _new_link(
        self, view_type: str, view_id: str, view: dict[str, Any], stage: Stage, *, is_call: bool = False
    ) -> Link:
        if public_id := self._raw_item_that_came_first(view_type, view_id, view):
            return self._add(view_type, view_id, public_id, view, stage)
        session = self.session
        kind: Literal["call", "item"] = "call" if is_call or view_type in views.TOOLS else "item"
        public_id = session.assign(
            kind, view_id, self.thread.row.provider_id, session.turn_at[self.turn.row].provider_id
        )
        link = self._add(view_type, view_id, public_id, view, stage)
        if view_type in views.OF_RAW_ITEMS and (oldest := push(self.turn.awaiting_items, link.row)) is not None:
            gaps.note_forgotten_view(session, self.thread, self.turn, session.link_at[oldest])
        return link

    def _raw_item_that_came_first(self, view_type: str, view_id: str, view: dict[str, Any]) -> str | None:
        turn, timeline = self.turn, self.thread.timeline
        if view_type == views.PROMPT:
            return self._prompt_that_came_first(view)
        if (turn.row, view_id) in self.session.links:
            return take_awaiting_view(self.session, turn, views.RAW_TYPES.get(view_type))
        if view_type in views.RAW_TYPES:
            entry = timeline.latest(by_id, (views.RAW_TYPES[view_type], view_id))
            if entry is None or entry.turn != turn.row:
                return take_awaiting_view(self.session, turn, views.RAW_TYPES.get(view_type))
            if entry.row in turn.awaiting_views:
                turn.awaiting_views.remove(entry.row)
            return entry.public_id
        call = None if view_type in views.NEVER_CALLS else timeline.latest(by_call_id, view_id)
        return call.public_call_id if call and call.turn == turn.row else None

    def _prompt_that_came_first(self, view: dict[str, Any]) -> str | None:
        turn, parts = self.turn, view.get("content")
        checksum = text_checksum(parts)
        if not any(prompt[1] == checksum for prompt in turn.prompts) and type(parts) is list:
            self._keep_if_taken_for_context(parts)
        if not turn.prompts:
            return take_awaiting_view(self.session, turn, "message", is_prompt=True)
        prompt = next((prompt for prompt in turn.prompts if prompt[1] == checksum), turn.prompts[-1])
        turn.prompts.remove(prompt)
        return self.session.entry_at[prompt[0]].public_id

    def _keep_if_taken_for_context(self, parts: list[Any]) -> None:
        """Add a prompt that was taken for context.

        Before 0.169, only its view shows that a person typed what reads like context.
        """
        content = [{"type": "input_text", "text": text_of([part])} for part in parts]
        copy = IncomingItem({"type": "message", "role": "user", "content": content})
        known = (
            self.session.unplaced.get(copy.digest) if self.turn.has_raw_items and not self.turn.awaiting_views else None
        )
        if known and known.item_class == "context":
            Live(self.session, self.thread, self.turn).fold_message(copy)

    def _add(self, view_type: str, view_id: str, public_id: str, view: dict[str, Any], stage: Stage) -> Link:
        session = self.session
        signature = _signature(view) if view_type in views.TOOLS else None
        return session.add(Link(len(session.rows), self.turn.row, view_id, public_id, view_type, signature, stage))

    def _advance(self, link: Link, stage: Stage) -> Link:
        self.session.change(link, stage=stage)
        return link


def _signature(view: dict[str, Any]) -> bytes | None:
    """Return a digest of what a tool was asked to do. For a function, it is the digest that its raw call has."""
    if type(command := view.get("command")) is str:
        return digest_of(command.encode())
    if "arguments" not in view or type(view.get("tool")) is not str:
        return None
    return IncomingItem.of_function_call(view["tool"], view.get("namespace"), view["arguments"]).digest
