"""A Responses API on loopback that says what a test tells it to."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

USAGE = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}

OLD_MODEL, DEFAULT_MODEL = "gpt-5.1", None
"""Codex's default model is sent other traffic: its tools are an item, and it calls them from code."""

CONFIG = """\
model_provider = "local"
chatgpt_base_url = "http://127.0.0.1:{port}/"
check_for_update_on_startup = false
analytics = {{ enabled = false }}
features = {{ apps = false, plugins = false, remote_plugin = false, shell_snapshot = false }}

[model_providers.local]
name = "local"
base_url = "http://127.0.0.1:{port}/v1"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 1
"""


def say(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "status": "completed", "content": content, **fields}


def stream(pieces):
    """A message whose text is sent as the iterable gives it."""
    return say("", pieces=pieces)


def reasoning(text, **fields):
    summary = [{"type": "summary_text", "text": text}]
    return {"type": "reasoning", "summary": summary, "encrypted_content": f"sealed:{text}", **fields}


def call(name, arguments, call_id="call_0", **fields):
    return {"type": "function_call", "name": name, "arguments": json.dumps(arguments), "call_id": call_id, **fields}


def run_code(code, call_id="call_0"):
    return {"type": "custom_tool_call", "name": "exec", "input": code, "call_id": call_id}


class ScriptedModel:
    """`script(input)` returns the items of each response. It keeps its `requests`, and their `inputs` and `tiers`."""

    def __init__(self, script, name=OLD_MODEL):
        self.script = script
        self.requests, self.inputs, self.tiers = [], [], []
        self._lock = threading.Lock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.config = (f'model = "{name}"\n' if name else "") + CONFIG.format(port=self._server.server_port)

    def respond(self, request):
        with self._lock:
            self.requests.append(request)
            self.inputs.append(request["input"])
            self.tiers.append(request.get("service_tier"))
            number = len(self.inputs)
        yield "response.created", {"response": {"id": f"resp_{number}"}}
        for index, item in enumerate(self.script(request["input"])):
            prefix = {"message": "msg", "reasoning": "rs", "custom_tool_call": "ctc"}.get(item["type"], "fc")
            item = {"id": f"{prefix}_{number}_{index}", **item}
            if pieces := item.pop("pieces", None):
                yield "response.output_item.added", {"item": item | {"content": []}}
                said = []
                for piece in pieces:
                    said.append(piece)
                    yield "response.output_text.delta", {"delta": piece}
                item |= say("".join(said))
            yield "response.output_item.done", {"item": item}
        yield "response.completed", {"response": {"id": f"resp_{number}", "usage": USAGE}}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != "/v1/responses":
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for kind, fields in self.server.model.respond(json.loads(body)):
            self.wfile.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

    def log_message(self, *_):
        pass
