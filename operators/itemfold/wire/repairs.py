"""The outputs that a repaired history gives to calls that were never answered.

The history builder writes them. The core knows them when they are injected, and leaves them out.
"""

from typing import Any

ABORTED = "aborted: the call was never answered [repaired by itemfold]"


def aborted_output(call_type: str, call_id: str) -> dict[str, Any]:
    """Return the output that stands in for the missing answer to a call of this type."""
    if call_type == "tool_search_call":
        # This type has no text to carry the mark.
        return {
            "type": "tool_search_output",
            "call_id": call_id,
            "status": "incomplete",
            "execution": "client",
            "tools": [],
        }
    output_type = "custom_tool_call_output" if call_type == "custom_tool_call" else "function_call_output"
    return {"type": output_type, "call_id": call_id, "output": ABORTED}


def is_aborted_output(output: dict[str, Any]) -> bool:
    if output["type"] == "tool_search_output":
        return (output.get("status"), output.get("execution")) == ("incomplete", "client") and not output.get("tools")
    return output.get("output") == ABORTED
