"""The fields that are published of messages that can also carry configuration, paths, tokens or a private prompt."""

from typing import Any

from msgspec import Raw
from msgspec.json import decode

from itemfold.wire.codex import methods

Fields = dict[str, "Fields | None"]
"""The keys that are kept. None keeps the whole value, and no fields keep an object's keys without their values."""


def _fields(*whole: str, **nested: Fields) -> Fields:
    return dict.fromkeys(whole) | nested


_SETTINGS = "model", "serviceTier"
_THREAD = _fields("id", "forkedFromId", "parentThreadId", "source", "model", "status", "agentRole", "agentNickname")

OPENED = _fields(*_SETTINGS, thread=_THREAD)
SAMPLED = _fields("responseId", "sourceTurnId", "inputTokens", "cachedInputTokens", "outputTokens")
ELICITED = _fields("action")
"""What a person filled in may be a password."""
ERROR = _fields("code")
"""An error's text can quote the request."""
PARAMS = {
    methods.THREAD_STARTED: OPENED,
    methods.SETTINGS_UPDATED: _fields("threadId", threadSettings=_fields(*_SETTINGS)),
    methods.FORK: _fields("threadId", "lastTurnId", "beforeTurnId"),
    methods.SAMPLE: _fields("threadId", "model"),
    methods.START_TURN: _fields(
        "threadId",
        *_SETTINGS,
        "serviceTierForTurn",
        collaborationMode=_fields(settings=_fields(*_SETTINGS)),
        additionalContext={},
    ),
}


def only(value: Raw, fields: Fields) -> dict[str, Any]:
    """Return these fields of a JSON object. Where an object should be, anything else is left out."""
    given = decode(value, type=dict[str, Raw])
    kept: dict[str, Any] = {} if fields else dict.fromkeys(given)
    for name, inner in fields.items():
        if name in given and inner is None:
            kept[name] = given[name]
        elif name in given and inner is not None and bytes(given[name]).startswith(b"{"):
            kept[name] = only(given[name], inner)
    return kept
