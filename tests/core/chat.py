"""Telling a session's story one message at a time, with every exchange checked."""

import itertools
import json
from collections import Counter, defaultdict
from contextlib import closing

from itemfold import Folder, Record, StoredFolder, encode
from tests.core.ledger import Ledger

IDLE = {"sessions": 1, "open_turns": 0, "open_responses": 0, "waiting_calls": 0}
FOUND = {"success": True, "contentItems": []}
USAGE = {"inputTokens": 10, "outputTokens": 5, "totalTokens": 15}


def as_bytes(events):
    return [(topic, encode(event)) for topic, event in events]


def merge(saved, changes):
    """What a compacted topic would keep."""
    return {key: value for key, value in (saved | changes).items() if value is not None}


class Wire:
    """A folder whose output a ledger checks.

    With `restoring`, a second folder is made from saved state before every record, and has to give the same bytes.
    """

    def __init__(self, settings=None, *, session="chat", restoring=True, folder=None):
        self.folder, self.session = folder or Folder(settings), session
        self.headers = {}
        """What every record carries, such as its `labels` and `connection`."""
        self.saved = {} if restoring else None
        self.records, self.events, self.verdicts, self.emitted = [], [], [], []
        self.counts, self.ledgers, self.ledger = Counter(), defaultdict(Ledger), Ledger()

    def fold(self, value, **fields):
        """Fold a message or its bytes, and return the events."""
        value = json.dumps(value).encode() if isinstance(value, dict) else value
        usual = {"session": self.session, "value": value, "offset": len(self.records)}
        return self.take(Record(**usual | self.headers | fields))

    def take(self, record):
        outcome = self.folder.fold(record)
        if self.saved is not None:
            self._check_restored_folder_agrees(record, outcome)
        events = [json.loads(text) for _, text in as_bytes(outcome.events)]
        for (topic, _), event in zip(outcome.events, events, strict=True):
            if event["type"] not in ("dead_letter", "response.metered"):
                self.ledger = self.ledgers[event["session"], event["epoch"]]
                self.ledger.take(topic, event)
        self._check_verdict(outcome.verdict, {event["type"] for event in events})
        self.records.append(record)
        self.verdicts.append(outcome.verdict)
        self.events += events
        self.emitted += outcome.events
        return events

    def _check_restored_folder_agrees(self, record, outcome):
        with closing(StoredFolder.restored(self.saved, self.folder.settings)) as restored:
            again = restored.fold(record)
            assert (again.verdict, as_bytes(again.events)) == (outcome.verdict, as_bytes(outcome.events))
            assert restored.gauges == self.folder.gauges
            self.saved = merge(self.saved, restored.take_changes())

    def _check_verdict(self, verdict, types):
        counts = self.folder.take_counts()
        self.counts.update(counts)
        assert {key: count for key, count in counts.items() if key[0] == "records"} == {("records", verdict): 1}
        if ("diverted_sessions",) not in counts:  # That is reported beside the record's own events.
            assert (verdict == "rejected") == ("dead_letter" in types)
            assert verdict == "echo" or (verdict == "ignored") == (not types)
        assert verdict == "emitted" or not types & {"item.added", "item.revised"}
        assert min(self.gauges.values()) >= 0

    @property
    def gauges(self):
        return {name: getattr(self.folder.gauges, name) for name in IDLE}

    @property
    def history(self):
        return self.ledger.history()

    @property
    def echoes(self):
        """The reason for each echo so far."""
        return [key[1] for key in self.counts.elements() if key[0] == "echoes"]

    def of(self, event_type, field=None):
        return [event[field] if field else event for event in self.events if event["type"] == event_type]


class Chat(Wire):
    """Messages go to the current `thread` and `turn`."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.thread, self.turn = "thread-1", "turn-1"
        self._threads, self._turns, self._requests = itertools.count(2), itertools.count(1), itertools.count(100)

    def notify(self, method, **params):
        return self.fold({"method": method, "params": {"threadId": self.thread, **params}})

    def request(self, method, **params):
        """A client's request. Returns its id."""
        number = next(self._requests)
        self.fold({"id": number, "method": method, "params": {"threadId": self.thread, **params}})
        return number

    def reply(self, number, *, refused=False):
        self.fold({"id": number} | ({"error": {"code": -32600, "message": "no"}} if refused else {"result": {}}))

    def harness(self, name, **params):
        return self.fold({"method": f"harness/{name}", "params": params})

    def new_thread(self, **info):
        self.thread = f"thread-{next(self._threads)}"
        self.fold({"method": "thread/started", "params": {"thread": {"id": self.thread, **info}}})
        return self.thread

    def start_turn(self, *items):
        self.turn = f"turn-{next(self._turns)}"
        self.notify("turn/started", turn={"id": self.turn})
        self.raw(*items)
        return self.turn

    def end_turn(self, status="completed"):
        self.notify("turn/completed", turn={"id": self.turn, "status": status})

    def play(self, *items):
        """A whole turn of raw items. Returns its id."""
        self.start_turn(*items)
        self.end_turn()
        return self.turn

    def raw(self, *items, turn=None):
        for item in items:
            self.notify("rawResponseItem/completed", turnId=turn or self.turn, item=item)

    def end_response(self, response_id=None, usage=None):
        self.notify("rawResponse/completed", turnId=self.turn, responseId=response_id, usage=usage)

    def inject(self, *items):
        return self.request("thread/inject_items", items=items)

    def echo(self, *items):
        self.raw(*items, turn="auto-compact-0")

    def rebuild(self, *items):
        """A new thread, of whose injection only the echoes are seen."""
        self.new_thread()
        self.echo(*items)

    def activity(self, method, **params):
        """A message about the turn. Returns its params as they came out."""
        return self.notify(method, turnId=self.turn, **params)[-1]["params"]

    def view(self, stage, view_type, view_id, **fields):
        """`item/started` or `item/completed`. Returns the item's public id."""
        return self.activity(f"item/{stage}", item={"type": view_type, "id": view_id, **fields})["item"]["id"]

    def show(self, view_type, view_id, **fields):
        started = self.view("started", view_type, view_id, **fields)
        assert self.view("completed", view_type, view_id, **fields) == started
        return started

    def ask(self, rpc_id, call_id="call_0", arguments=None, **headers):
        """`item/tool/call`. Returns the public call id, or None if nothing was issued."""
        where = {"threadId": self.thread, "turnId": self.turn, "callId": call_id}
        params = {**where, "tool": "lookup", "arguments": arguments or {}}
        events = self.fold({"id": rpc_id, "method": "item/tool/call", "params": params}, **headers)
        return events[-1]["params"]["callId"] if events else None

    def answer(self, call_id, result=FOUND, **params):
        """`harness/toolResult`. Returns the reply to send, or why there is none."""
        (event,) = self.harness("toolResult", callId=call_id, result=result, **params)
        return event.get("reply") or event["reason"]
