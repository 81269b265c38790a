"""A JSON-RPC client for one App Server process."""

import itertools
import json
import os
import signal
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.appserver.binaries import NEWEST, codex_binary

WAIT_SECONDS = 90

LOOKUP = {
    "type": "function",
    "name": "lookup",
    "description": "Look a word up",
    "inputSchema": {"type": "object", "properties": {"q": {"type": "string"}}},
}


class RpcError(Exception):
    pass


def tool_output(text):
    return {"success": True, "contentItems": [{"type": "inputText", "text": text}]}


def answer_lookup(request):
    return tool_output(f"found {request['params']['arguments']['q']}")


class AppServer:
    """A server whose home and workspace are in `directory`, run behind the command `wrapper` if there is one.

    `answer(request)` gives the result of each of the server's requests. With None, the test sends the replies.
    `received` keeps the server's messages, and `transcript` the lines of both sides.
    """

    def __init__(self, directory, model, version=NEWEST, *, wrapper=(), env=None, answer=answer_lookup, raw=True):
        self.home, self.workspace = Path(directory) / "codex-home", Path(directory) / "workspace"
        for folder in (self.home, self.workspace):
            folder.mkdir(parents=True, exist_ok=True)
        (self.home / "config.toml").write_text(model.config)
        self.log = Path(directory) / "app-server.log"
        self.received, self.transcript = [], []
        self._answer, self._raw = answer, raw
        self._ids = itertools.count(1)
        self._changed, self._sending = threading.Condition(), threading.Lock()
        self._ended = False
        # Nothing of the user's environment, such as a proxy or an API key, may reach the server.
        own = {"PATH": os.environ["PATH"], "HOME": str(self.home), "CODEX_HOME": str(self.home)}
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*map(str, wrapper), codex_binary(version), "app-server"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=self.workspace,
                env=own | (env or {}),
                start_new_session=True,
            )
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as lines, suppress(BrokenPipeError):
            for line in lines:
                if not line.endswith(b"\n"):
                    break
                message = json.loads(line)
                with self._changed:
                    self.transcript.append(line)
                    self.received.append(message)
                    self._changed.notify_all()
                if self._answer and "id" in message and "method" in message:
                    self.send({"id": message["id"], "result": self._answer(message)})
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def send(self, message):
        line = json.dumps(message).encode() + b"\n"
        with self._sending:
            self.transcript.append(line)
            self.process.stdin.write(line)
            self.process.stdin.flush()

    def wait_for(self, matches, start=0):
        """The first message that matches, from the one numbered `start` on."""

        def found():
            return next(filter(matches, self.received[start:]), None)

        with self._changed:
            self._changed.wait_for(lambda: found() or self._ended, WAIT_SECONDS)
            assert found(), f"no such message after {self.received[-3:]}\n{self.log.read_text()[-2000:]}"
            return found()

    def request(self, method, **params):
        number, start = next(self._ids), len(self.received)
        self.send({"id": number, "method": method, "params": params})
        reply = self.wait_for(lambda message: message.get("id") == number and "method" not in message, start)
        if "error" in reply:
            raise RpcError(reply["error"])
        return reply["result"]

    def start_thread(self, **params):
        defaults = {
            "cwd": str(self.workspace),
            "approvalPolicy": "never",
            "sandbox": "read-only",
            "baseInstructions": "You are a test agent.",
        }
        experimental = {"experimentalRawEvents": True, "dynamicTools": [LOOKUP]} if self._raw else {}
        return self.request("thread/start", **defaults | experimental | params)["thread"]["id"]

    def start_turn(self, thread, text, **params):
        prompt = [{"type": "text", "text": text}]
        return self.request("turn/start", threadId=thread, input=prompt, **params)["turn"]["id"]

    def finish_turn(self, turn):
        self.wait_for(lambda m: m.get("method") == "turn/completed" and m["params"]["turn"]["id"] == turn)
        return turn

    def turn(self, thread, text, **params):
        """Run a turn to its end, and return its id."""
        return self.finish_turn(self.start_turn(thread, text, **params))

    def stop(self):
        """End the server as a client does, by closing its input. Return its exit status."""
        self.process.stdin.close()
        return self.process.wait(WAIT_SECONDS)

    def kill_behind_wrapper(self):
        """SIGKILL the server alone, and wait for its wrapper to end."""
        psutil.Process(self.process.pid).children()[0].kill()
        self.process.wait(WAIT_SECONDS)

    def kill(self):
        """SIGKILL the server and its wrapper."""
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        with suppress(BrokenPipeError):
            self.process.stdin.close()

    def __enter__(self):
        try:
            client = {"name": "itemfold-tests", "version": "1"}
            self.request("initialize", clientInfo=client, capabilities={"experimentalApi": self._raw})
            self.send({"method": "initialized"})
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
