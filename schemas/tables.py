"""What the Delta tables' rows and columns mean. `itemfold.analytics.columns` has their names and types."""

SHARED = """
- `session`: The session's id.
- `epoch`: The epoch that the row belongs to. Join `sessions` on this.
- `labels`: The session's labels.
- `first_exported`: When the epoch was first exported. The export uses it to skip old files.
- `timeline`: `main`, or a branch's name.
- `thread_id`, `turn_id`, `response_id`, `item_id`, `call_id`: A public id.
"""

TABLES = {
    "sessions": """One row for each epoch of a session. Rows stay when a session closes, and go when it is erased.

    - `epoch`: The epoch's id.
    - `closed`: The reason why the epoch closed, or null while it is open.
    - `started`: The time of the epoch's first event.
    - `last_activity`: The time of its latest event, other than a close.
    - `echoes`: How many echoes were dropped, up to the end of the latest turn.
    - `saved_bytes`: The size of those echoes.
    - `folder`: The working folder in which the session began.
    - `first_prompt`: The start of the first request. It is filled only with `--text`.
    - `name`: The thread's name. It is filled only with `--text`.
    """,
    "responses": """One row for each reply of the model, in the session that had it first.

    Bill from this table, because a turn can be in two sessions, and a reverted turn was still paid for.

    The responses of an erased session keep their model, tier, status, tokens, dollars, hour and `--keep-label` labels.
    They have no session and no ids, and a key that no event has.

    - `key`: The same whenever the response comes again, in any session or epoch.
    - `status`: `completed`, or `incomplete` if the server never confirmed the end of the response.
    - `model`: The model that answered.
    - `service_tier`: The tier that Codex asked for, if the model has it.
    - `time`: When the response ended.
    - `dollars`: The exact cost. It is null if the response has no usage or no price, and the export tries again to
      price it at each start. A stored cost changes only with `--reprice`.
    - `price_list`: Where the rates came from: `genai-prices` and its version, or `own` and a digest of your `--prices`.
    """,
    "turns": """One row for each turn.

    A turn that is recorded again after its session closed keeps its one row, in the epoch that had it first. A turn
    that another server superseded moves to its branch, with its items and responses, and is not `retracted`.

    - `status`: The server's status, such as `completed`, `interrupted` or `failed`. It is null until the turn ends.
    - `model`: The turn's model.
    - `error_code`: Codex's name for the cause, if the turn failed.
    - `error_message`: Codex's message about it. It is filled only with `--text`.
    - `started`: The time of the turn's first item or response.
    - `ended`: When the turn ended.
    - `duration_ms`: The time from `started` to `ended`.
    - `total_tokens`: The tokens that the turn used.
    - `retracted`: True if a revert or a rollback took the turn back.
    """,
    "tool_calls": """One row for each call of a tool.

    - `tool`: The tool's name.
    - `outcome`: Codex's status if `activity` showed one, `answered` if there is only an output, and otherwise null.
    - `started`: When the call began. It is null for a call that was injected.
    - `ended`: When the call ended.
    - `duration_ms`: `reported_ms`, or else the time from `started` to `ended`.
    - `reported_ms`: The duration that Codex reported.
    - `exit_code`: A command's exit status.
    - `retracted`: True if a revert or a rollback took the call's turn back.
    """,
    "items": """One row for each item of a timeline's own history, as it is now.

    An item that is recorded again after its session closed keeps its `item_id`, and moves to the later epoch. An
    injected item is recognised only at the position that it had before, so a trimmed injection gets rows of its own.

    - `place`: The epoch, the timeline and the position, joined by `/`.
    - `type`: The item's type in the Responses API, such as `message` or `function_call`.
    - `role`: A message's role.
    - `origin`: `provider` or `harness`.
    - `text`: The item's text, with secrets masked as far as they are recognised. It is filled only with `--text`.
    - `time`: When the item first came.
    - `position`: The item's place among the timeline's own items, from 0.
    - `revision`: How many times the item has been revised.
    - `bytes`: The size of the item as JSON.
    """,
}
