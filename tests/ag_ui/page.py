"""The official AG-UI client, in a process of its own."""

import json
import subprocess
import threading
from pathlib import Path

from tests.support.npm import node_environment
from tests.support.waiting import wait_until

CLIENT_VERSION = "1.0.5"


class Page:
    """Any warning of the client's, as about an event that breaks the protocol, fails the test."""

    def __init__(self, url=None, **fields):
        command, env = ["node", Path(__file__).with_name("page.cjs")], node_environment("@ag-ui/client", CLIENT_VERSION)
        self._node = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.events, self.messages, self.warnings, self.has_ended = [], [], [], False
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        if url:
            self.connect(url, **fields)

    def connect(self, url, **fields):
        """Run the agent anew, with these of its fields changed."""
        self._node.stdin.write(json.dumps({"url": str(url), **fields}).encode() + b"\n")
        self._node.stdin.flush()

    def _read(self):
        for seen in map(json.loads, self._node.stdout):
            self.events += [seen["event"]] if "event" in seen else []
            self.warnings += [seen["warning"]] if "warning" in seen else []
            self.messages, self.has_ended = seen.get("messages", self.messages), "ended" in seen

    def until(self, condition):
        wait_until(lambda: self.warnings or condition(), lambda: f"more than {str(self.events)[-3000:]}")
        assert self.warnings == []

    def of(self, *types):
        return [event for event in self.events if event["type"] in types]

    @property
    def ends(self):
        """How each run ended."""
        return [event.get("code") or event["outcome"]["type"] for event in self.of("RUN_FINISHED", "RUN_ERROR")]

    @property
    def shown(self):
        """Each message as a role and a text. A call has its tool's name in place of a role."""
        calls = ((each, each.get("toolCalls", [{}])[0].get("function")) for each in self.messages)
        return [tuple(f.values()) if f else (m.get("activityType", m["role"]), m["content"]) for m, f in calls]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._node.kill()
        self._reader.join()
        self._node.communicate()
