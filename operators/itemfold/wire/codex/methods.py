"""Every JSON-RPC method that itemfold knows by name."""

# From the server
RAW_ITEM = "rawResponseItem/completed"
RAW_RESPONSE = "rawResponse/completed"
THREAD_STARTED = "thread/started"
THREAD_CLOSED = "thread/closed"
THREAD_DELETED = "thread/deleted"
THREAD_REVERTED = "thread/reverted"
THREAD_ARCHIVED = "thread/archived"
THREAD_UNARCHIVED = "thread/unarchived"
THREAD_NAMED = "thread/name/updated"
TOKEN_USAGE = "thread/tokenUsage/updated"
SETTINGS_UPDATED = "thread/settings/updated"
MODEL_REROUTED = "model/rerouted"
REQUEST_RESOLVED = "serverRequest/resolved"
TURN_STARTED = "turn/started"
TURN_COMPLETED = "turn/completed"
ITEM_STARTED = "item/started"
ITEM_COMPLETED = "item/completed"
ANSWER_DELTA = "item/agentMessage/delta"
OUTPUT_DELTA = "item/commandExecution/outputDelta"
HOOK_STARTED = "hook/started"
HOOK_COMPLETED = "hook/completed"
TOOL_CALL = "item/tool/call"
PLAN_UPDATED = "turn/plan/updated"
DIFF_UPDATED = "turn/diff/updated"
ELICITATION = "mcpServer/elicitation/request"

# From the client
INITIALIZE = "initialize"
START_THREAD = "thread/start"
RESUME = "thread/resume"
FORK = "thread/fork"
INJECT = "thread/inject_items"
REVERT = "thread/revert"
ROLLBACK = "thread/rollback"
START_TURN = "turn/start"
UNSUBSCRIBE = "thread/unsubscribe"
SAMPLE = "thread/sample"
LIST_MODELS = "model/list"
LIST_LOADED = "thread/loaded/list"
READ_CONFIG = "config/read"
ARCHIVE = "thread/archive"
UNARCHIVE = "thread/unarchive"

# From a rollout, the tap and the harness
FOLLOWING = "rollout/following"
CAUGHT_UP = "rollout/caughtUp"
COMPACTED = "rollout/compacted"
CHUNK = "rollout/chunk"
BARRIER = "tap/barrier"
SERVICE_TIERS = "tap/serviceTiers"
HARNESS_ITEM = "harness/item"
SNAPSHOT = "harness/snapshot"
HISTORY_REPLACED = "harness/historyReplaced"
TOOL_RESULT = "harness/toolResult"
LABELS = "harness/labels"
SESSION_CLOSED = "harness/sessionClosed"
SESSION_ERASED = "harness/sessionErased"

TRACKED_REQUESTS = frozenset({INJECT, REVERT, ROLLBACK, FORK, START_TURN, SAMPLE})
"""Client requests that a rule reads. Their replies matter too."""
OPENING_REQUESTS = frozenset({START_THREAD, RESUME})
"""Client requests of which only the reply is read: its thread and model."""
THREAD_OPENERS = OPENING_REQUESTS | {FORK}
READING_REQUESTS = frozenset({"thread/read", "thread/turns/list", "thread/items/list", "thread/timeline/list"})
"""Client requests that read a thread's files, and do not load the thread."""
NOTIFICATIONS = frozenset(
    {RAW_ITEM, RAW_RESPONSE, THREAD_STARTED, THREAD_CLOSED, THREAD_REVERTED, TOKEN_USAGE}
    | {SETTINGS_UPDATED, MODEL_REROUTED, REQUEST_RESOLVED, THREAD_DELETED, THREAD_NAMED}
)
"""Server notifications that a rule reads, besides those that become activity."""
CHANGE_HISTORY = frozenset({RAW_ITEM, INJECT, ROLLBACK, THREAD_REVERTED, HARNESS_ITEM, SNAPSHOT, HISTORY_REPLACED})
"""Without one of these, a history is wrong."""

APPROVALS = frozenset({"item/commandExecution/requestApproval", "item/fileChange/requestApproval"})
SAID_AGAIN_WHOLE = frozenset({PLAN_UPDATED, DIFF_UPDATED})
"""Each of these replaces the last of its turn."""

_ASIDES = frozenset({TOOL_RESULT, LABELS, SESSION_CLOSED, SESSION_ERASED, THREAD_DELETED, THREAD_NAMED, CHUNK, BARRIER})

REPLAY_TURN_PREFIX = "auto-compact-"
"""How the turn id of a raw item begins if it came outside any turn."""


def is_activity(method: str, *, has_id: bool) -> bool:
    """Whether a method is `item/*`, an elicitation, or a turn or hook notification, and no request of a client."""
    return method.startswith("item/") or (method == ELICITATION if has_id else method.startswith(("turn/", "hook/")))


def is_published(method: str, *, has_id: bool) -> bool:
    """Whether a tap publishes this notification or request of a server's."""
    return method in NOTIFICATIONS or is_activity(method, has_id=has_id)


def is_fragment(method: str) -> bool:
    """Whether an activity message is a piece of something that `item/completed` later gives whole."""
    return method.endswith(("/delta", "Delta", "/summaryPartAdded", "/progress", "/patchUpdated"))


def is_hook(method: str) -> bool:
    return method.startswith("hook/")


def is_part_of_a_turn(method: str) -> bool:
    return method.startswith(("turn/", "item/"))


def is_approval_review(method: str) -> bool:
    return method.startswith("item/autoApprovalReview/")


def asks_for_an_output(method: str) -> bool:
    """Whether a server request is for a tool's result, and not for an approval."""
    return method.startswith("item/tool/")


def is_link(method: str | None) -> bool:
    """Whether a session's next record names this one. The loss of any other would change no history."""
    return method is None or not (is_fragment(method) or method in _ASIDES)
