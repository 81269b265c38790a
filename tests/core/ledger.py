"""A consumer of the output that checks, event by event, what must hold in any session."""

import uuid
from collections import Counter, defaultdict

METADATA = "internal_chat_message_metadata_passthrough"
ID_PATHS = (
    "threadId turnId itemId callId targetItemId reviewId turn.id turn.rootTurnId run.id",
    "id senderThreadId agentThreadId receiverThreadIds memoryCitation.threadIds fragments.hookRunId",
)
ACTIVITY_ID_PATHS = {
    *ID_PATHS[0].split(),
    *(f"{view}.{path}" for view in ("item", "turn.items") for path in ID_PATHS[1].split()),
}


def values_at(value, path):
    if isinstance(value, list):
        return [found for inner in value for found in values_at(inner, path)]
    if value is None or not path:
        return [] if value is None else [value]
    key, _, rest = path.partition(".")
    return values_at(value.get(key), rest)


class Ledger:
    """One epoch of one session."""

    def __init__(self):
        self.identities = {}
        self.timelines = defaultdict(list, main=[])
        self.inherited = defaultdict(list)
        self.closed = False
        self._seq = Counter()
        self._open_responses, self._ended = set(), set()

    def take(self, topic, event):
        assert (event["v"], event["seq"]) == (1, self._seq[topic]), "seq has a gap"
        assert not self.closed or event.get("reason") == "erased", "an event follows session.closed"
        self._seq[topic] += 1
        match event["type"]:
            case "identity.assigned":
                self._assign(event)
            case "item.added" | "item.revised":
                self._check_item(event)
                self._place(event)
            case "items.retracted":
                assert event["position"] <= len(self.timelines[event["timeline"]])
                if target := event.get("moved_to"):
                    assert event["moved_position"] == len(self.timelines[target])
                    self.timelines[target] += self.timelines[event["timeline"]][event["position"] :]
                del self.timelines[event["timeline"]][event["position"] :]
            case "response.completed" | "turn.completed":
                self._end(event)
            case "timeline.started":
                assert event["timeline"] not in self.timelines
                self.timelines[event["timeline"]] = []
                if (cut := event["parent_position"]) is not None and (parent := event["parent"]):
                    self.inherited[event["timeline"]] = self.inherited[parent] + self.timelines[parent][:cut]
            case "activity":
                shown = [found for path in ACTIVITY_ID_PATHS for found in values_at(event["params"], path)]
                assert all(found in self.identities for found in shown), f"a provider's id in {event}"
            case "session.closed":
                assert not self._open_responses, "a response never got its identity"
                self.closed |= topic == "identities"

    def _assign(self, event):
        public_id = event["public_id"]
        assert str(uuid.UUID(public_id)) == public_id
        assert public_id not in self.identities, "an id was assigned twice"
        self.identities[public_id] = event
        self._open_responses.discard(public_id)

    def _check_kinds(self, event, *kinds):
        for kind in kinds:
            if (public_id := event[f"{kind}_id"]) is not None:
                assert self.identities[public_id]["kind"] == kind

    def _check_item(self, event):
        item = event["item"]
        self._check_kinds(event, "item", "call", "turn")
        assert item.get("id") in (None, event["item_id"])
        assert item.get("call_id") == event["call_id"]
        assert METADATA not in item
        assert (event["position"] is not None) == (event["class"] == "history")
        if event["response_id"] and event["response_id"] not in self.identities:
            self._open_responses.add(event["response_id"])

    def _place(self, event):
        history, position = self.timelines[event["timeline"]], event["position"]
        if event["type"] == "item.revised":
            before = history[position]
            assert (event["item_id"], event["revision"]) == (before["item_id"], before["revision"] + 1)
            history[position] = event
        elif position is not None:
            assert position == len(history), "positions have a gap"
            assert all(event["item_id"] != other["item_id"] for other in history[-200:]), "two items share an id"
            history.append(event)

    def _end(self, event):
        kind = event["type"].partition(".")[0]
        self._check_kinds(event, "thread", "turn", kind)
        assert event[f"{kind}_id"] not in self._ended, f"a {kind} ended twice"
        if event["status"] != "interrupted":  # Its server may prove to be alive.
            self._ended.add(event[f"{kind}_id"])

    def provider_id(self, public_id):
        return self.identities[public_id]["provider_id"]

    def history(self, timeline="main", *, whole=False):
        """The timeline's own items, or with `whole` also those that it inherits, with the provider's ids put back."""
        events = (self.inherited[timeline] if whole else []) + self.timelines[timeline]
        return [
            {key: self.provider_id(value) if value and key in ("id", "call_id") else value for key, value in item}
            for item in (event["item"].items() for event in events)
        ]

    def pairing(self):
        """For each item of `main` with a call id, the position of the first item with that public call id."""
        first = {}
        return [e["call_id"] and first.setdefault(e["call_id"], at) for at, e in enumerate(self.timelines["main"])]
