"""Damaging a session's messages so that most still get past the first check."""

import json

from tests.core.chat import Wire

ODD_VALUES = (None, "", "x", 0, -1, 1.5, 2**70, True, [], [None], {}, {"type": "message"}, "auto-compact-0", "call_0")
TYPES = ("message", "reasoning", "other", "compaction", "function_call", "function_call_output", "userMessage")


def places(value):
    """Every container inside a value, once with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


def mutated(message, others, rng):
    message = json.loads(json.dumps(message))
    container, key = rng.choice(places(message))
    kind = rng.randrange(5)
    if kind == 0:
        del container[key]
    elif kind == 1:
        container[key] = rng.choice(TYPES if key == "type" else ODD_VALUES)
    else:
        alike = [inner[name] for other in rng.choices(others, k=5) for inner, name in places(other) if name == key]
        container[key] = rng.choice(alike or ODD_VALUES)
    return message


def interjection(messages, wire, rng):
    """A message that the session did not have, made of its own parts."""
    raw = [message["params"] for message in messages if message.get("method") == "rawResponseItem/completed"]
    raw = raw or [{"threadId": "t1", "turnId": "turn", "item": {"type": "other"}}]
    where, items = rng.choice(raw), [params["item"] for params in raw[rng.randrange(len(raw)) :][: rng.randrange(8)]]
    public_id = rng.choice([*wire.ledger.identities, ""][-20:])
    if "call_id" in where["item"] and rng.random() < 0.3:
        where = where | {"item": where["item"] | {"call_id": public_id}}
    params = {**where, "items": [*items, where["item"]], "numTurns": rng.randrange(3), "callId": public_id, "result": 1}
    methods = "harness/item harness/snapshot harness/historyReplaced harness/toolResult thread/inject_items"
    methods += " thread/rollback thread/revert thread/reverted thread/fork thread/closed"
    request = {"id": 1, "method": rng.choice(methods.split()), "params": params | {"beforeTurnId": where["turnId"]}}
    return rng.choice([request, request, request, {"id": 1, "result": {}}, {"id": 1, "error": {}}])


def fold_damaged(messages, rng, *, restoring):
    """Fold the messages, some of them changed, lost or out of place, and then close the session."""
    wire, rate = Wire(restoring=restoring), rng.choice([0.05, 0.3])
    for message in messages:
        if rng.random() > rate / 2:
            wire.fold(mutated(message, messages, rng) if rng.random() < rate else message)
        if rng.random() < rate / 2:
            wire.fold(rng.choice(messages))
        if rng.random() < rate:
            wire.fold(interjection(messages, wire, rng))
    wire.fold({"method": "harness/sessionClosed"})
    return wire
