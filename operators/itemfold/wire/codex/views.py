"""Views: the types under which `item/*` messages show an item or a call."""

from typing import Any

from itemfold.wire.codex import methods

PROMPT = "userMessage"
ANSWER = "agentMessage"
COMMAND = "commandExecution"
MCP_CALL = "mcpToolCall"
DYNAMIC_CALL = "dynamicToolCall"
EDIT = "fileChange"
AGENT_CALL = "collabAgentToolCall"
SUB_AGENT = "subAgentActivity"
COMPACTION = "contextCompaction"
REVIEW_ENTERED = "enteredReviewMode"
REVIEW_EXITED = "exitedReviewMode"
HOOK = "hook"
"""Not one of Codex's: it stands for a hook's run."""
ASYNC_ANSWER = "asyncMessage"
"""Nor this: an `agentMessage` that a tool shows under its call id. No raw message follows it."""
GOAL, TODO_LIST = "goal", "todoList"
"""Nor these, which only a transcript has: the objective of a `/goal`, and a call of `update_plan`."""
TYPED = "userShell"
"""The `source` of a command that a person typed after `!`."""

MESSAGES = frozenset({PROMPT, ANSWER, "reasoning"})
TOOLS = frozenset({COMMAND, MCP_CALL, DYNAMIC_CALL, EDIT, AGENT_CALL, "imageView", "sleep"})
HOSTED_TOOLS = frozenset({"webSearch", "imageGeneration"})
OF_RAW_ITEMS = MESSAGES | TOOLS | HOSTED_TOOLS
NEVER_CALLS = MESSAGES | HOSTED_TOOLS | {HOOK, ASYNC_ANSWER, "plan"}

RAW_TYPES = {
    ANSWER: "message",
    "reasoning": "reasoning",
    "webSearch": "web_search_call",
    "imageGeneration": "image_generation_call",
    "functionCallOutput": "function_call_output",
}
"""The type of the raw item that has the same id as its view."""
_TOOL_NAMES = {
    COMMAND: "exec_command",
    EDIT: "apply_patch",
    "imageView": "view_image",
    "webSearch": "web_search",
    "imageGeneration": "image_generation",
}
"""What the model calls the tool behind a view that does not name it."""
STREAMED_FIELDS: dict[str, tuple[str, str | None]] = {
    methods.ANSWER_DELTA: ("text", None),
    "item/plan/delta": ("text", None),
    methods.OUTPUT_DELTA: ("aggregatedOutput", None),
    "item/reasoning/summaryTextDelta": ("summary", "summaryIndex"),
    "item/reasoning/textDelta": ("content", "contentIndex"),
}
"""The field of its view that a delta adds to and, if that is a list, the param that says to which part."""


def view_named_by(method: str) -> str:
    """Name the view that a method is about. `item/commandExecution/outputDelta` is about a `commandExecution`."""
    return DYNAMIC_CALL if method == methods.TOOL_CALL else method.split("/")[1]


def tool_name(view: dict[str, Any]) -> str:
    """Return what the model calls the tool behind a view."""
    tool, kind = view.get("tool"), str(view.get("type"))
    return tool if tool and type(tool) is str else _TOOL_NAMES.get(kind, kind)
