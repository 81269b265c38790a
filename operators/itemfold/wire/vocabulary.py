"""The closed sets of words that verdicts, summaries and metric labels use."""

from typing import Literal

Verdict = Literal["emitted", "echo", "ignored", "rejected"]
"""What became of an input record.

- `emitted`: The record gave events.
- `echo`: All of the record's items were known already. It may still give events about what a rebuild ended.
- `ignored`: The record gave no event. No rule uses it, it was a redelivery, or it was only noted.
- `rejected`: The record became a dead letter.
"""

EchoReason = Literal[
    "identical",
    "null_or_absent",
    "restamped",
    "stripped_fields",
    "harness_authority",
    "context",
]
"""Why a copy of an item counts as an echo.

- `identical`: It differs at most in key order, white space, escapes, or whether a long string is in a blob.
- `null_or_absent`: An optional field is absent in one copy, and `null` or `[]` in the other.
- `restamped`: It has another `id`, or other `internal_chat_message_metadata_passthrough`.
- `stripped_fields`: It lacks `status`, `phase`, `annotations` or `logprobs`.
- `harness_authority`: It is the provider's copy of a call or an output that `harness/item` stated.
- `context`: It is context that the session has had before.
"""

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
