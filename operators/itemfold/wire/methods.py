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
        "model/rerouted",
        "serverRequest/resolved",
    }
)
"""Server notifications that a rule reads, besides those that become activity."""


def is_activity(method: str, *, has_id: bool) -> bool:
    """Every `item/*` message, and the turn and hook notifications, but not a client's `turn/*` requests."""
    return method.startswith("item/") or (not has_id and method.startswith(("turn/", "hook/")))


def is_fragment(method: str) -> bool:
    """Whether an activity message is a piece of something that `item/completed` later gives whole."""
    return method.endswith(("/delta", "Delta", "/summaryPartAdded", "/progress", "/patchUpdated"))
