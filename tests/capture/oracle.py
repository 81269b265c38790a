"""Holding what is served against what the scripted model was sent."""

import json
import threading

import msgspec

from itemfold import Folder
from itemfold.cache.database import open_database
from itemfold.cache.history import Histories
from itemfold.cache.store import Store
from itemfold.capture.files import expand, read_records
from itemfold.wire.decoding import CACHED_TOPICS
from tests.cache.stories import apply
from tests.core.chat import Wire
from tests.loop.harness import conversation
from tests.support.appserver import ScriptedModel, call, reasoning, run_code, say

APPROVED = '{"outcome":"allow","risk_level":"low","user_authorization":"high","rationale":"fine"}'
FINDINGS = {"findings": [], "overall_correctness": "ok", "overall_explanation": "fine", "overall_confidence_score": 1}


def text_of(item):
    return "".join(part.get("text", "") for part in item.get("content") or ())


class Agent(ScriptedModel):
    """A model that does what its prompt says, with the tools that its server offers."""

    def __init__(self, name):
        super().__init__(self._script, name)
        self.stalled, self.go_on = threading.Event(), threading.Event()

    def _script(self, shown):
        last = next(item for item in reversed(shown) if item.get("role") != "developer")
        text, has_code_mode = text_of(last), any(item["type"] == "additional_tools" for item in shown)
        if "APPROVAL REQUEST" in text:
            return [say(APPROVED)]
        if last["type"].endswith("_output"):
            return self._after_tool(shown, last)
        if text.startswith("run"):
            asks = {"sandbox_permissions": "require_escalated", "justification": "why not"} if "asking" in text else {}
            command = {"cmd": "echo hi", "login": False, **asks}
            code = f"text(await tools.exec_command({json.dumps(command)}))"
            return [reasoning("hm"), run_code(code) if has_code_mode else call("exec_command", command)]
        if text == "delegate":
            task, space = ({"task_name": "kid"}, "collaboration") if has_code_mode else ({}, "multi_agent_v1")
            return [call("spawn_agent", {"message": "child task", **task}, "call_spawn", namespace=space)]
        return [say("a summary" if "COMPACTION" in text else json.dumps(FINDINGS) if text == "review it" else "ok")]

    def _after_tool(self, shown, last):
        if [text_of(item) for item in shown if item.get("role") == "user"][-1] == "run and stall":
            self.stalled.set()
            self.go_on.wait(60)
        return [say("done")]

    def last_conversation(self):
        """All that the model knew at its last request, with its answer."""
        return [*conversation(self.inputs[-1]), "(its answer)"]

    def __exit__(self, *_):
        self.go_on.set()
        super().__exit__()


def as_shown(history):
    """A served history, in the shape of `last_conversation`."""
    return [*conversation(history["items"][:-1]), "(its answer)"]


class Folded(Wire):
    """Files folded one after another into one session, with the cache's answers."""

    def __init__(self, *paths, restoring=False):
        super().__init__(folder=Folder(), restoring=restoring)
        self.add(*paths)

    def add(self, *paths):
        """Returns the events of `items` that these files gave, but for the rollouts' own lines."""
        start = len(self.events)
        for path in paths:
            for record in read_records(expand([path]), "s"):
                self.take(record)
        others = "activity", "identity.assigned", "rollout.recorded"
        return [event for event in self.events[start:] if event["type"] not in others]

    def served(self, timeline="main", **options):
        with open_database() as database:
            for topic in CACHED_TOPICS:
                emitted = zip(self.emitted, self.events, strict=True)
                apply(Store(database), [(topic, event) for (own, _), event in emitted if own == topic])
            return json.loads(
                msgspec.json.encode(Histories(database).history("s", timeline, **{"repairs": "none"} | options))
            )

    @property
    def tokens(self):
        return sum(usage["total_tokens"] for usage in self.of("response.completed", "usage") if usage)

    def branch(self, **wanted):
        return next(event["timeline"] for event in self.of("timeline.started") if wanted.items() <= event.items())

    def timeline_of(self, thread):
        named = {event["public_id"] for event in self.of("identity.assigned") if event["provider_id"] == thread}
        branches = (event["timeline"] for event in self.of("timeline.started") if event["reason"] != "superseded")
        return next(filter(named.__contains__, branches), "main")
