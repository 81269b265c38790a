"""Makes one list of what `activity` and the history each have of a turn, and says how each entry stands."""

import re
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from itemfold.cache.activity import text_at
from itemfold.cache.transcript.model import Entry, EntryStatus
from itemfold.wire.codex import views
from itemfold.wire.codex.context import text_of
from itemfold.wire.codex.patches import as_diff
from itemfold.wire.jsontext import encode

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_STATUSES: dict[str | None, EntryStatus] = {"failed": "failed", "declined": "declined", "interrupted": "abandoned"}


def merged(first: list[Entry], second: list[Entry], rank: Callable[[str], float]) -> list[Entry]:
    """Return the first entries and, among them by the rank of their ids, those that only the second list has."""
    shown, named = {entry.id for entry in first}, {entry.id for entry in second}
    # A view that the operator could not pair with its item has another id.
    unpaired = Counter(_likeness(entry.item) for entry in first if entry.id not in named)
    extra: deque[Entry] = deque()
    for entry in (entry for entry in second if entry.id not in shown):
        if (likeness := _likeness(entry.item)) and unpaired[likeness]:
            unpaired[likeness] -= 1
        else:
            extra.append(entry)
    entries = []
    for entry in first:
        while extra and rank(extra[0].id) < rank(entry.id):
            entries.append(extra.popleft())
        entries.append(entry)
    return [*entries, *extra]


def _likeness(view: dict[str, Any]) -> str | None:
    if view.get("source") == views.TYPED:
        return views.TYPED
    if (kind := str(view.get("type"))) in (views.PROMPT, views.ANSWER):
        return f"{kind} {text_of(view.get('text', view.get('content')))}"
    return kind if kind in ("reasoning", *views.HOSTED_TOOLS) else None


def settle(entry: Entry, *, is_running: bool) -> None:
    """Set an entry's status and its diffs. Nothing runs or waits in a turn that does not run."""
    view, waiting = entry.item, [request for request in entry.requests if request.outcome == "waiting"]
    for request in () if is_running else waiting:
        request.outcome = None
    if waiting and is_running:
        entry.status = "waiting"
    elif not entry.done:
        entry.status = "running" if is_running else "abandoned"
    elif any(request.outcome == "declined" for request in entry.requests[-1:]):
        entry.status = "declined"
    else:
        has_failed = view.get("exitCode") or view.get("success") is False
        entry.status = _STATUSES.get(text_at(view, "status"), "failed" if has_failed else "completed")
    if view.get("type") == views.EDIT and type(view.get("changes")) is list:
        entry.diffs = [as_diff(text_at(c, "kind", "type"), text_at(c, "diff") or "") for c in view["changes"]]


def agents_named(view: dict[str, Any]) -> list[str]:
    """Return what a call has that may name a sub-agent: public ids in a live view, and the provider's in any other."""
    if view.get("type") not in (views.AGENT_CALL, views.SUB_AGENT):
        return []
    listed = view["receiverThreadIds"] if type(view.get("receiverThreadIds")) is list else [view.get("agentThreadId")]
    if public := [name for name in listed if type(name) is str]:
        return public
    arguments = view["arguments"] if type(view.get("arguments")) is dict else {}
    about = [value for name, value in arguments.items() if name != "message"]
    text = encode([about, view.get("contentItems") if view.get("tool") == "spawn_agent" else None]).decode()
    return _UUID.findall(text) + re.findall(r"[\w/-]{1,200}", text.replace("\\", " "))[:100]
