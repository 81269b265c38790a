"""A JSON Schema for each topic, and one for a line of an input file.

They are draft 7, which AsyncAPI builds on and most validators and registries read.
"""

from typing import get_args

import msgspec

from itemfold.wire import events
from itemfold.wire.codex import messages, methods
from itemfold.wire.records import Line
from schemas import docstrings

DRAFT = "http://json-schema.org/draft-07/schema#"

EVENTS = {
    "items": get_args(events.ItemsEvent),
    "identities": get_args(events.IdentitiesEvent),
    "activity": (events.Activity,),
    "results": get_args(events.ResultsEvent),
    "dead-letters": get_args(events.DeadLettersEvent),
}

ADDED_LATER = {
    "typed",
    "undone_compactions",
    "cache_write_input_tokens",
    "service_tier",
    "key",
    "error",
    "role",
    "name",
    "labels",
    "blobs",
    "moved_to",
    "moved_position",
    "earlier_usage",
    "only",
    "follows",
    "last_sequences",
    "answer_id",
    "turn_ids",
    "session_echoes",
    "session_saved_bytes",
}
"""Fields that the events of version 0.1 lack."""

OWN_METHODS = {
    methods.HARNESS_ITEM: ("Adds an `item` that the harness made itself, such as a tool's output."),
    methods.SNAPSHOT: ("Adds the provider's outputs from an old log, as `items`. They may repeat earlier ones."),
    methods.HISTORY_REPLACED: (
        "Replaces the whole history with `items`, after the harness has compacted or edited its log."
    ),
    methods.TOOL_RESULT: (
        "Answers the waiting call whose public id is `callId` with `result`. If a call has several requests, "
        "`requestId` chooses one, and otherwise the oldest is answered. An optional `answerId` comes back on "
        "`results`."
    ),
    methods.LABELS: ("Adds `labels` to the session. A label that is set cannot be changed."),
    methods.SESSION_CLOSED: (
        "Frees the operator's state for the session. The cache and the tables keep the conversation. Any later "
        "record, even one that is sent again, opens a new epoch."
    ),
    methods.SESSION_ERASED: (
        "Deletes the session's content everywhere, and refuses its later records. With `labels`, in the params or"
        " the header, only that owner's epochs go, and `epochs` names those that are known to have closed."
    ),
    methods.FOLLOWING: ("Says whether a thread's items will come from its rollout."),
    methods.COMPACTED: ("Has the result of a compaction."),
    methods.CAUGHT_UP: ("Says that a rollout ends in the middle of a turn."),
    methods.CHUNK: ("Has lines of a rollout as Codex wrote them, for restoring the thread."),
    methods.SERVICE_TIERS: ("Has the service tiers that the server's model list gives the models in use."),
    methods.BARRIER: ("A mark that a tap waits for, to know that all before it has reached the cache."),
}
"""The methods of the raw topic that are not Codex's."""

_ID = {"type": "string", "maxLength": messages.MAX_ID_LENGTH}
_OPTIONAL_ID = _ID | {"type": ["string", "null"]}
ITEM = {
    "title": "Item",
    "description": "A Responses API item. Unknown types and fields pass through.",
    "type": "object",
    "properties": {"type": _ID, "id": _OPTIONAL_ID, "call_id": _OPTIONAL_ID},
    "required": ["type"],
}


def _reference(name):
    return {"$ref": f"#/definitions/{name}"}


def _definitions(structs):
    _, definitions = msgspec.json.schema_components(structs, ref_template="#/definitions/{name}")
    # The structs hold an item as a plain dict, whose few rules the core checks by hand.
    for definition in definitions.values():
        properties = definition["properties"]
        if properties.get("item") == {"type": "object"}:
            properties["item"] = ITEM
        items = properties.get("items", {})
        for choice in items.get("anyOf", [items]):
            if choice == {"type": "array", "items": {"type": "object"}}:
                choice["items"] = ITEM
    return definitions


def may_be_absent(topic, event_name):
    if event_name in ("SessionLabelled", "ResponseMetered", "ErasureScope"):
        return {"at_most"}
    return ADDED_LATER | ({"request_id"} if topic == "results" else set())


def output(topic):
    definitions = _definitions(EVENTS[topic])
    for name, definition in definitions.items():
        # A struct's defaults are for the code that builds it. On the wire every field is present.
        definition["required"] = [key for key in definition["properties"] if key not in may_be_absent(topic, name)]
        struct = getattr(events, name)
        definition["description"], meanings = docstrings.split(struct.__doc__)[0], docstrings.fields(struct)
        definition["properties"] = {
            key: {word: value for word, value in field.items() if word != "default"} | {"description": meanings[key]}
            for key, field in definition["properties"].items()
        }
    return {
        "$schema": DRAFT,
        "title": f"An event of the topic PREFIX.{topic}",
        "oneOf": [_reference(event.__name__) for event in EVENTS[topic]],
        "definitions": definitions,
    }


def _method(schema):
    return {"properties": {"method": schema}, "required": ["method"]}


def _params(shape):
    if any(field.required for field in msgspec.structs.fields(shape)):
        return {"properties": {"params": _reference(shape.__name__)}, "required": ["params"]}
    return {"properties": {"params": {"anyOf": [_reference(shape.__name__), {"type": "null"}]}}}


def raw():
    listed = [{"if": _method({"const": name}), "then": _params(shape)} for name, shape in messages.PARAMS.items()]
    for name, rule in zip(messages.PARAMS, listed, strict=True):
        rule |= {"description": OWN_METHODS[name]} if name in OWN_METHODS else {}
    activity = {
        "if": {
            "anyOf": [
                _method({"type": "string", "pattern": "^item/"}),
                _method({"const": methods.ELICITATION}),
                _method({"type": "string", "pattern": "^(turn|hook)/"}) | {"not": {"required": ["id"]}},
            ]
        },
        "then": _params(messages.AnyActivity),
    }
    opened_thread = {"if": {"type": "object", "required": ["thread", "model"]}, "then": _reference("ThreadOpened")}
    reply = {
        "if": _method({"type": "string"}),
        "else": {
            "required": ["id"],
            "anyOf": [{"required": ["result"]}, {"required": ["error"]}],
            "properties": {"result": opened_thread},
        },
    }
    return {
        "$schema": DRAFT,
        "title": "A message of the topic PREFIX.raw",
        "description": "One JSON-RPC message. Only the fields that itemfold reads are described.",
        "allOf": [_reference("Message"), reply, *listed, activity],
        "definitions": _definitions([messages.Message, messages.AnyActivity, *messages.PARAMS.values()]),
    }


def line():
    # msgspec cannot describe the default of `message`, which is Raw.
    fields = [(field.name, field.type, None) for field in msgspec.structs.fields(Line)]
    wrapped = _definitions([msgspec.defstruct("Line", fields)])["Line"]
    wrapped["properties"]["message"] = {"$ref": "raw.schema.json"}
    return {
        "$schema": DRAFT,
        "title": "A line of a file for `itemfold fold` or `itemfold publish`",
        "if": {"required": ["message"]},
        "then": wrapped,
        "else": {"$ref": "raw.schema.json"},
    }
