"""The closed sets of words that verdicts, summaries and metric labels use."""

from typing import Literal

Verdict = Literal["emitted", "echo", "ignored", "rejected"]

EchoReason = Literal[
    "identical",
    "null_or_absent",
    "restamped",
    "stripped_fields",
    "harness_authority",
    "context",
]

FeedEnd = Literal["closed", "reload", "expired", "behind", "slow", "left", "finished", "gone"]

RebuildReason = Literal["missing", "corrupt", "foreign", "stale"]

OTHER_ITEM_TYPE = "other"

# An item's type is the sender's text, so any type outside this set is counted as `other`.
ITEM_TYPES = frozenset(
    {
        "message",
        "agent_message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "local_shell_call",
        "tool_search_call",
        "tool_search_output",
        "web_search_call",
        "image_generation_call",
        "compaction",
        "additional_tools",
        "configuration_update",
        OTHER_ITEM_TYPE,
    }
)
