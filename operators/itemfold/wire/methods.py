"""Which JSON-RPC methods the operator has a rule for."""

TRACKED_REQUESTS = frozenset({"thread/inject_items", "thread/revert", "thread/rollback", "thread/fork", "turn/start"})
"""Client requests that a rule reads. Their replies matter too."""

OPENING_REQUESTS = frozenset({"thread/start", "thread/resume"})
"""Client requests of which only the reply is read: its thread and model."""

NOTIFICATIONS = frozenset(
    {
        "rawResponseItem/completed",
        "rawResponse/completed",
        "thread/started",
        "thread/closed",
        "thread/reverted",
        "thread/tokenUsage/updated",
        "thread/settings/updated",
        "model/rerouted",
        "serverRequest/resolved",
    }
)
"""Server notifications that a rule reads, besides those that become activity."""

ELICITATION = "mcpServer/elicitation/request"
"""How an MCP tool asks for approval, or for anything else."""

REPLAY_TURN_PREFIX = "auto-compact-"
"""How the turn id of a raw item begins if it came outside any turn."""

BACKFILL_CONNECTION = "rollout:"
"""A backfill's connection is this, followed by the thread's id."""


def is_activity(method: str, *, has_id: bool) -> bool:
    """Every `item/*` message, elicitations, and the turn and hook notifications, but no request of a client."""
    return method.startswith("item/") or (method == ELICITATION if has_id else method.startswith(("turn/", "hook/")))


def is_fragment(method: str) -> bool:
    """Whether an activity message is a piece of something that `item/completed` later gives whole."""
    return method.endswith(("/delta", "Delta", "/summaryPartAdded", "/progress", "/patchUpdated"))
