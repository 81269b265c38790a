"""Generates a Codex home, with the kinds and sizes of lines that public rollouts have.

Most sessions are short and a few are very long. One in ten is a fork, whose file repeats its parent's.
"""

import json
from datetime import UTC, datetime, timedelta

from tests.bench.content import DEVELOPER_MESSAGE, Content, manual

MODELS = ("gpt-5.1", "gpt-5.5", "gpt-6.1-sol")
FIRST_DAY = datetime(2026, 9, 1, tzinfo=UTC)
LIMITS = {name: {"used_percent": 12.0, "window_minutes": 300, "resets_at": 1796167800} for name in ("first", "second")}


class Rollout:
    def __init__(self, content, start, parent=None):
        self.content, self.now, self.lines, self.responses, self.tokens = content, start, [], 0, 0
        self.id, self.model, self.start = self.uuid(), content.choice(MODELS), start
        header = {"id": self.id, "timestamp": self.timestamp(), "cwd": "/work", "cli_version": "0.123.0"}
        header |= {"base_instructions": {"text": manual()[:12_000]}, "forked_from_id": parent and parent.id}
        self.write("session_meta", **header)
        self.total = dict(parent.total) if parent else {}
        if parent:
            self.lines += parent.lines

    def uuid(self):
        time = f"{round(self.now.timestamp() * 1000):012x}"
        return f"{time[:8]}-{time[8:]}{self.content.uuid()[13:]}"

    def timestamp(self):
        return f"{self.now:%FT%T.%f}"[:-3] + "Z"

    def write(self, kind, **payload):
        line = {"timestamp": self.timestamp(), "type": kind, "payload": payload}
        self.lines.append(json.dumps(line, separators=(",", ":")) + "\n")
        self.now += timedelta(milliseconds=self.content.randrange(1, 2000))

    def message(self, role, text):
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": text}
        self.write("response_item", type="message", role=role, content=[part])

    def turn(self):
        turn_id, prompt = self.uuid(), self.content.prose()
        self.write("event_msg", type="task_started", turn_id=turn_id, model_context_window=258_400)
        if not self.total:
            rules = manual()[: DEVELOPER_MESSAGE // 2]
            self.message("developer", f"<permissions instructions>{rules}</permissions instructions>")
            self.message("user", "<environment_context>\n  <cwd>/work</cwd>\n</environment_context>")
        sandbox = {"type": "workspace-write", "writable_roots": ["/work"], "network_access": False}
        settings = {"cwd": "/work", "approval_policy": "on-request", "sandbox_policy": sandbox, "effort": "medium"}
        self.write("turn_context", turn_id=turn_id, model=self.model, user_instructions=manual()[:300], **settings)
        self.message("user", prompt)
        self.write("event_msg", type="user_message", message=prompt, images=[])
        for _ in range(self.content.size(4)):
            self.respond(turn_id, calls=self.content.choice((1, 1, 2, 3)))
        answer = self.respond(turn_id, calls=0)
        self.write("event_msg", type="task_complete", turn_id=turn_id, last_agent_message=answer)

    def respond(self, turn_id, calls):
        content, text = self.content, self.content.prose()
        self.write("response_item", type="reasoning", summary=[], content=None, encrypted_content=content.ciphertext())
        if not calls or content.random() < 0.5:
            self.write("event_msg", type="agent_message", message=text, phase="commentary")
            self.message("assistant", text)
        call_ids = [content.provider_id("call", 12) for _ in range(calls)]
        for call_id in call_ids:
            arguments = json.dumps({"cmd": content.prose(60), "workdir": "/work"})
            self.write("response_item", type="function_call", name="exec_command", arguments=arguments, call_id=call_id)
        self.count()
        for call_id in call_ids:
            output = content.tool_output()
            about = {"call_id": call_id, "turn_id": turn_id, "command": ["/bin/sh", "-c", "ls"], "exit_code": 0}
            self.write("event_msg", type="exec_command_end", aggregated_output=output, **about)
            self.write("response_item", type="function_call_output", call_id=call_id, output=output)
        return text

    def count(self):
        sent, output = self.content.randrange(10_000, 300_000), self.content.size(200)
        last = {"input_tokens": sent, "cached_input_tokens": sent * 9 // 10, "output_tokens": output}
        last |= {"reasoning_output_tokens": output // 3, "total_tokens": sent + output}
        self.total = {name: self.total.get(name, 0) + count for name, count in last.items()}
        info = {"total_token_usage": self.total, "last_token_usage": last, "model_context_window": 258_400}
        self.write("event_msg", type="token_count", info=info, rate_limits=LIMITS)
        self.responses, self.tokens = self.responses + 1, self.tokens + sent + output


def write_home(folder, count, turns=None):
    """Write this many rollouts, and return how many responses and tokens they have."""
    content, rollout, responses, tokens = Content(0), None, 0, 0
    for number in range(count):
        start = rollout.now + timedelta(minutes=10) if rollout else FIRST_DAY
        rollout = Rollout(content, start, rollout if number % 10 == 9 else None)
        for _ in range(turns or content.size(5, sigma=1.2)):
            rollout.turn()
        path = folder / f"sessions/{start:%Y/%m/%d}/rollout-{start:%FT%H-%M-%S}-{rollout.id}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(rollout.lines))
        responses, tokens = responses + rollout.responses, tokens + rollout.tokens
    return responses, tokens
