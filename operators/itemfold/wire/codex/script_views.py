"""Makes views of the commands, edits and MCP calls of a script in code mode, which a rollout has only as events."""

import shlex
from typing import Any

from itemfold.wire.codex import views

EVENTS = frozenset({"item_completed", "exec_command_end", "patch_apply_end", "mcp_tool_call_end"})


def script_view(event: dict[str, Any]) -> dict[str, Any] | None:
    """Return the view that the App Server would have sent for an event, if it is of one of those kinds."""
    item = event["item"] if type(event.get("item")) is dict else event
    view = {"id": item.get("call_id", item.get("id")), "status": item.get("status") or "completed"}
    match item:
        case {"type": "CommandExecution" | "exec_command_end", "command": list(words)}:
            if item.get("source") in ("user_shell", "unified_exec_interaction"):  # The history has these.
                return None
            view |= {"type": views.COMMAND, "command": shlex.join(map(str, words)), "cwd": item.get("cwd")}
            view |= {"aggregatedOutput": item.get("aggregated_output"), "exitCode": item.get("exit_code")}
        case {"type": "FileChange" | "patch_apply_end", "changes": dict(changes)}:
            view |= {
                "type": views.EDIT,
                "changes": [_change(*pair) for pair in changes.items() if type(pair[1]) is dict],
            }
        case {"type": "McpToolCall"}:
            view |= {name: item.get(name) for name in ("server", "tool", "arguments", "result", "error")}
            view["type"] = views.MCP_CALL
        case {"type": "mcp_tool_call_end", "invocation": dict(call), "result": dict(result)}:
            view |= {name: call.get(name) for name in ("server", "tool", "arguments")}
            view |= {"type": views.MCP_CALL, "result": result.get("Ok")}
            view |= {"status": "failed", "error": {"message": result["Err"]}} if "Err" in result else {}
        case _:
            return None
    return view if type(view["id"]) is str else None


def _change(path: str, change: dict[str, Any]) -> dict[str, Any]:
    kind = {name: change[name] for name in ("type", "move_path") if name in change}
    return {"path": path, "kind": kind, "diff": change.get("unified_diff", change.get("content"))}
