"""Messages, and ways to watch a publisher, for the capture tests."""

import json
import socket
import threading
from collections import defaultdict
from contextlib import suppress

import msgspec

from itemfold.capture.chains import Outgoing
from itemfold.capture.files import expand, read_records
from itemfold.capture.owners import Owner
from itemfold.capture.publisher import Publisher
from itemfold.core.folder import Folder
from itemfold.wire.records import Record
from tests.support.appserver import call, say


def line(message):
    return json.dumps(message).encode() + b"\n"


def notification(method, thread="t1", **params):
    return {"method": method, "params": {"threadId": thread, **params}}


def raw_item(text, thread="t1"):
    return notification("rawResponseItem/completed", thread, turnId="turn", item=say(text))


def request(number, method, **params):
    return {"id": number, "method": method, "params": params}


def thread_started(thread, **fields):
    return {"method": "thread/started", "params": {"thread": {"id": thread, **fields}}}


def outgoing(session, role="link", labels=None, sequence=0):
    record = Record(session, b"{}", 0, 1, direction="server", connection="c", sequence=sequence, labels=labels)
    return Outgoing(Owner.of(session, labels), record, role)


def read_lines(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def published(tmp_path, *traffic, **settings):
    """The lines that a publisher records for these `(direction, message)` pairs."""
    with Publisher(tmp_path / "out.jsonl", **settings) as publisher:
        for direction, message in traffic:
            publisher.observe(direction, message if isinstance(message, bytes) else line(message))
    return read_lines(tmp_path / "out.jsonl")


def fold(*paths, folder=None, **options):
    folder = folder or Folder()
    outcomes = (folder.fold(record) for record in read_records(expand(paths), **options))
    return [msgspec.to_builtins(event) for outcome in outcomes for _, event in outcome.events]


def of_type(kind, events):
    return [event for event in events if event["type"] == kind]


def label(item):
    return item["content"][0]["text"].split("\n")[0] if item["type"] == "message" else item["type"]


def histories(events):
    """Every timeline's history, in the order that the timelines began."""
    timelines, inherited = defaultdict(list), defaultdict(int)
    for event in events:
        key = event["session"], event.get("timeline")
        match event:
            case {"type": "item.added", "class": "history"}:
                timelines[key].append(label(event["item"]))
            case {"type": "timeline.started", "reason": "fork"}:
                parent = event["session"], event["parent"]
                timelines[key] = timelines[parent][: inherited[parent] + event["parent_position"]]
                inherited[key] = len(timelines[key])
            case {"type": "items.retracted"}:
                if event.get("moved_to"):
                    moved = timelines[key][inherited[key] + event["position"] :]
                    timelines[event["session"], event["moved_to"]] += moved
                del timelines[key][inherited[key] + event["position"] :]
    return list(timelines.values())


def look_up_then_answer(shown):
    """A model that looks up each prompt, always as `call_0`, and then repeats what it found."""
    last = shown[-1]
    if last["type"] == "function_call_output":
        return [say(f"it says: {last['output']}")]
    return [call("lookup", {"q": last["content"][0]["text"]})]


class Gate:
    """A bootstrap address on loopback that refuses connections until it is opened, and then leads to the broker."""

    def __init__(self, broker_address):
        host, port = broker_address.rsplit(":", 1)
        self._broker = host, int(port)
        self._listener, self._clients, self._is_cut = socket.socket(), [], False
        self._listener.bind(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"

    def open(self):
        self._listener.listen()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_cut = True
        for client in self._clients:
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._is_cut = False

    def _accept(self):
        with suppress(OSError):
            while True:
                client, broker = self._listener.accept()[0], socket.create_connection(self._broker)
                self._clients.append(client)
                if self._is_cut:
                    self.cut()
                for ends in ((client, broker), (broker, client)):
                    threading.Thread(target=self._copy, args=ends, daemon=True).start()

    @staticmethod
    def _copy(source, target):
        with source, suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def close(self):
        with self._listener, suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
