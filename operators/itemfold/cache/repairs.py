"""The changes that make a history acceptable to the Responses API, one function a rule.

Each rule changes only the items at fault, so the rest of a growing history keeps its bytes.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct

from itemfold.wire.repairs import aborted_output

RepairReason = Literal[
    "orphan_output",
    "unanswerable_call",
    "refused_reasoning_id",
    "refused_item_id",
    "stranded_reasoning",
    "repeated_reasoning_id",
    "repeated_item_id",
    "unanswered_call",
    "long_call_id",
    "empty_call_id",
    "ambiguous_call_id",
]
"""How a history is changed so that the Responses API accepts it.

Repairs change what is served, never the topics, and injecting a repaired history adds no items. The rules come from
public reports of what the API refuses. They are tested against real App Servers, but not against the API itself.

- `orphan_output`: An output with no call before it is left out.
- `unanswerable_call`: An unanswered call is left out, because no output can be made up for its type.
- `refused_reasoning_id`: Reasoning is left out, because the API would refuse its id.
- `refused_item_id`: An `id` is removed, because it is empty, is over 64 characters, or has another type's prefix.
- `stranded_reasoning`: Reasoning is left out, because no item of the same response follows it.
- `repeated_reasoning_id`: Reasoning that repeats an earlier id is left out.
- `repeated_item_id`: An item that repeats an earlier id is served with no `id`.
- `unanswered_call`: A call with no output, such as one that is still running, gets the output `aborted: the call was
  never answered [repaired by itemfold]`. If the real output comes later, it is served instead.
- `long_call_id`: A call id of over 64 characters is replaced by the public call id.
- `empty_call_id`: An empty call id is replaced by the public call id.
- `ambiguous_call_id`: A reused call id, which would pair an output with the wrong call, is replaced by the public call
  id.
"""

MAX_ID_LENGTH = 64
ID_PREFIXES = {
    "message": "msg",
    "agent_message": "amsg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
    "local_shell_call": "lsh",
    "tool_search_call": "tsc",
    "tool_search_output": "tso",
    "web_search_call": "ws",
    "image_generation_call": "ig",
    "compaction": "cmp",
}
STRICT_TYPES = frozenset({"message", "reasoning", "function_call", "custom_tool_call"})
"""These have only ever had one prefix. Of other types, an id is refused if its prefix is known to be another's."""
HOSTED_TYPES = frozenset(
    {"web_search_call", "image_generation_call", "file_search_call", "code_interpreter_call", "mcp_call"}
)
"""The calls that the provider runs, which have no output."""
ANSWERABLE_TYPES = frozenset({"function_call", "custom_tool_call", "local_shell_call", "tool_search_call"})
"""The calls for which an output can be made up."""


class HistoryItem(Struct, gc=False):
    """An item under the provider's ids, with the public ids that say what it belongs to."""

    type: str
    item: dict[str, Any]
    call: str | None = None
    """Set on a call and its outputs, except where the provider ran the tool and gave no call id."""
    response: str | None = None
    number: int | None = None
    """For a skeleton, which item it is of."""
    has_blobs: bool = False
    thread: str | None = None
    turn: str | None = None
    """These two are the provider's ids, where the item first came."""
    is_compacted: bool = False
    """It is part of a compaction's result."""
    public_id: str | None = None

    def skeleton(self, number: int) -> "HistoryItem":
        """Return a copy with only the fields that the rules read or change."""
        item: dict[str, Any] = {key: self.item[key] for key in ("id", "call_id", "role") if key in self.item}
        return HistoryItem(self.type, item, self.call, self.response, number, public_id=self.public_id)

    def fill(self, whole: "HistoryItem") -> dict[str, Any]:
        """Return the whole item, with the changes that were made to this skeleton of it."""
        if "id" not in self.item:
            whole.item.pop("id", None)
        return whole.item | self.item

    @property
    def is_output(self) -> bool:
        return self.type.endswith("_output")


Rule = Callable[[list[HistoryItem]], bool]
"""Changes the list in place, and says whether it had to."""


def _keep(entries: list[HistoryItem], kept: list[HistoryItem]) -> bool:
    changed = len(kept) != len(entries)
    entries[:] = kept
    return changed


def _drop_orphan_outputs(entries: list[HistoryItem]) -> bool:
    calls, kept = set(), []
    for entry in entries:
        if entry.call and not entry.is_output:
            calls.add(entry.call)
        elif entry.call and entry.call not in calls:
            continue
        kept.append(entry)
    return _keep(entries, kept)


def _drop_unanswerable_calls(entries: list[HistoryItem]) -> bool:
    """Drop unanswered calls for which no output can be made up, such as a `computer_call`."""
    answered = {entry.call for entry in entries if entry.is_output}

    def needs_an_output(entry: HistoryItem) -> bool:
        is_unknown_call = entry.type.endswith("_call") and entry.type not in ANSWERABLE_TYPES | HOSTED_TYPES
        return entry.call is not None and entry.call not in answered and is_unknown_call

    return _keep(entries, [entry for entry in entries if not needs_an_output(entry)])


def _has_refused_id(entry: HistoryItem) -> bool:
    """Return whether the API would refuse the item's id. Codex itself leaves out an id that has no prefix."""
    item_id = entry.item.get("id")
    if item_id is None:
        return False
    prefix, has_prefix, _ = item_id.partition("_")
    is_foreign = entry.type in STRICT_TYPES or prefix == "item" or prefix in ID_PREFIXES.values()
    is_misfit = bool(has_prefix) and is_foreign and prefix != ID_PREFIXES.get(entry.type, prefix)
    return is_misfit or not 0 < len(item_id) <= MAX_ID_LENGTH


def _drop_reasoning_with_refused_ids(entries: list[HistoryItem]) -> bool:
    """Drop reasoning that has another provider's id, since the API takes reasoning under no id but its own."""
    return _keep(entries, [entry for entry in entries if entry.type != "reasoning" or not _has_refused_id(entry)])


def _remove_refused_ids(entries: list[HistoryItem]) -> bool:
    refused = [entry for entry in entries if _has_refused_id(entry)]
    for entry in refused:
        del entry.item["id"]
    return bool(refused)


def _drop_stranded_reasoning(entries: list[HistoryItem]) -> bool:
    kept: list[HistoryItem] = []
    for entry in reversed(entries):
        if entry.type != "reasoning" or (kept and _continues(entry, kept[-1])):
            kept.append(entry)
    return _keep(entries, kept[::-1])


def _continues(reasoning: HistoryItem, following: HistoryItem) -> bool:
    """Return whether the model wrote this item next, in the same response."""
    if following.is_output or following.item.get("role", "assistant") != "assistant":
        return False
    return not (reasoning.response and following.response) or reasoning.response == following.response


def _drop_repeated_reasoning(entries: list[HistoryItem]) -> bool:
    """Drop reasoning whose id has come before.

    Without its id it would get one minted by Codex, and the API refuses reasoning under another id.
    """
    seen, kept = set(), []
    for entry in entries:
        if entry.type == "reasoning" and (item_id := entry.item.get("id")):
            if item_id in seen:
                continue
            seen.add(item_id)
        kept.append(entry)
    return _keep(entries, kept)


def _remove_repeated_ids(entries: list[HistoryItem]) -> bool:
    """Remove an id from every item but the first that has it. Codex itself leaves out an id that has no prefix."""
    of_reasoning = {entry.item.get("id") for entry in entries if entry.type == "reasoning"}
    seen, changed = set(of_reasoning), False
    for entry in entries:
        if entry.type != "reasoning" and (item_id := entry.item.get("id")):
            if item_id in seen and ("_" in item_id or item_id in of_reasoning):
                del entry.item["id"]
                changed = True
            seen.add(item_id)
    return changed


def _abort_unanswered_calls(entries: list[HistoryItem]) -> bool:
    """Give each unanswered call an aborted output, as soon as the earlier calls with its id are answered."""
    answered = {entry.call for entry in entries if entry.call and entry.is_output}
    queues: dict[str, OrderedDict[str, HistoryItem]] = defaultdict(OrderedDict)
    kept = []
    for entry in entries:
        kept.append(entry)
        if not entry.call:
            continue
        queue = queues[entry.item["call_id"]]
        if entry.is_output:
            queue.pop(entry.call, None)
        elif entry.type in ANSWERABLE_TYPES:
            queue[entry.call] = entry
        while queue and next(iter(queue)) not in answered:
            _, call = queue.popitem(last=False)
            output = aborted_output(call.type, call.item["call_id"])
            kept.append(HistoryItem(output["type"], output, call.call))
    return _keep(entries, kept)


def _shorten_call_ids(entries: list[HistoryItem]) -> bool:
    long = {entry.call for entry in entries if entry.call and len(entry.item["call_id"]) > MAX_ID_LENGTH}
    return _use_public_ids(entries, long)


def _fill_empty_call_ids(entries: list[HistoryItem]) -> bool:
    return _use_public_ids(entries, {entry.call for entry in entries if entry.call and not entry.item["call_id"]})


def _separate_ambiguous_calls(entries: list[HistoryItem]) -> bool:
    """Make it true that an output answers the turn's oldest unanswered call with its id, or else the latest call."""
    unanswered: dict[str, OrderedDict[str, None]] = defaultdict(OrderedDict)
    latest: dict[str, str] = {}
    ambiguous: set[str] = set()
    for entry in entries:
        if entry.item.get("role") == "user":
            unanswered.clear()
        if not entry.call or entry.call in ambiguous:
            continue
        call_id = entry.item["call_id"]
        waiting = unanswered[call_id]
        if not entry.is_output:
            waiting[entry.call] = None
            latest[call_id] = entry.call
        elif entry.call in waiting:
            while (overtaken := waiting.popitem(last=False)[0]) != entry.call:
                ambiguous.add(overtaken)
        elif waiting or latest.get(call_id) != entry.call:
            ambiguous.add(entry.call)
    return _use_public_ids(entries, ambiguous)


def _use_public_ids(entries: list[HistoryItem], calls: set[str]) -> bool:
    for entry in entries:
        if entry.call in calls:
            entry.item["call_id"] = entry.call
    return bool(calls)


RULES: dict[RepairReason, Rule] = {
    "orphan_output": _drop_orphan_outputs,
    "unanswerable_call": _drop_unanswerable_calls,
    "refused_reasoning_id": _drop_reasoning_with_refused_ids,
    "refused_item_id": _remove_refused_ids,
    "stranded_reasoning": _drop_stranded_reasoning,
    "repeated_reasoning_id": _drop_repeated_reasoning,
    "repeated_item_id": _remove_repeated_ids,
    "unanswered_call": _abort_unanswered_calls,
    "long_call_id": _shorten_call_ids,
    "empty_call_id": _fill_empty_call_ids,
    "ambiguous_call_id": _separate_ambiguous_calls,
}


def repair(entries: list[HistoryItem]) -> list[RepairReason]:
    """Apply every rule, in order, and name those that changed something."""
    return [reason for reason, rule in RULES.items() if rule(entries)]
