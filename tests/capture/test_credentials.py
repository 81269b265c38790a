"""What a command that the model runs can see of the tap's secrets, on real servers."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from openai_codex import Codex, Sandbox

from tests.restore.workers import Workers
from tests.support.appserver import DEFAULT_MODEL, AppServer, ScriptedModel, call, each_server, run_code, say
from tests.support.deployment import ITEMFOLD, itemfold

USUAL = {"AWS_ACCESS_KEY_ID": "usual-id", "AWS_SECRET_ACCESS_KEY": "usual-key", "AWS_SESSION_TOKEN": "usual-token"}
OWN = {"ITEMFOLD_AWS_ACCESS_KEY_ID": "taps-id", "ITEMFOLD_AWS_SECRET_ACCESS_KEY": "taps-key"}
SHOW_OWN = "env | grep -e usual- -e taps- -e KEPT"
SHOW_THE_TAPS = "tap=$(ps -o ppid= -p $PPID); ps -ww -o args= -p $tap | cut -c-200; ps eww -p $tap | grep -o 'taps-.*'"
LONG = json.dumps({"method": "turn/diff/updated", "params": {"threadId": "t", "turnId": "u", "diff": "x" * 70_000}})


def running(command, model_name):
    arguments = {"cmd": command, "login": False}

    def script(shown):
        if shown[-1]["type"].endswith("_output"):
            return [say("done")]
        code = f"text(await tools.exec_command({json.dumps(arguments)}))"
        return [call("exec_command", arguments) if model_name else run_code(code)]

    return ScriptedModel(script, model_name)


@pytest.fixture
def bucket():
    """The variables that lead to a bucket, and the headers of the uploads that it has had."""
    uploads = []

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            uploads.append(str(self.headers))
            self.send_response(200)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", "0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}", "AWS_ALLOW_HTTP": "true"}, uploads
        server.shutdown()


@pytest.mark.codex
def test_no_secret_of_a_tap_from_the_sdk_reaches_a_command_with_full_access(tmp_path, bucket):
    with running(f"{SHOW_OWN}; {SHOW_THE_TAPS}", DEFAULT_MODEL) as model:
        workers = Workers(tmp_path, model, out=tmp_path / "out.jsonl", blobs="s3://bucket/blobs", token="taps-token")
        config = workers.config()
        config.env |= USUAL | bucket[0] | {"ITEMFOLD_SASL_PASSWORD": "taps-password", "KEPT": "kept"}
        with workers.mounted("a"), Codex(workers.tapped(config)) as codex:
            codex.thread_start(sandbox=Sandbox.full_access).run("x" * 70_000)

    output = str(model.inputs[-1][-1]["output"])
    assert ("KEPT=kept" in output, "itemfold tap" in output) == (True, True)
    assert ("usual-" in output, "taps-" in output) == (False, False)
    assert "Credential=usual-id/" in bucket[1][0]


@each_server
def test_a_codex_that_may_use_bedrock_keeps_the_credentials_and_its_commands_do_not_get_them(
    tmp_path, bucket, version, model_name
):
    tap = ITEMFOLD, "tap", "--out", tmp_path / "out.jsonl", "--blobs", "s3://bucket/blobs", "--"
    note_env = "sh", "-c", f'env > {tmp_path}/env; exec "$0" "$@"'
    with running(SHOW_OWN, model_name) as model:
        model.config += '[profiles.not-in-use]\nmodel_provider = "amazon-bedrock"\n'
        env = USUAL | bucket[0] | {"KEPT": "kept"}
        with AppServer(tmp_path, model, version, wrapper=(*tap, *note_env), env=env) as server:
            server.turn(server.start_thread(), "go")

    output = str(model.inputs[-1][-1]["output"])
    assert ("KEPT=kept" in output, "usual-" in output) == (True, False)
    assert "AWS_SECRET_ACCESS_KEY=usual-key" in (tmp_path / "env").read_text()


def test_a_tap_with_its_own_credentials_leaves_the_usual_ones_to_the_agent(tmp_path, bucket):
    tap = "tap", "--out", tmp_path / "out.jsonl", "--session", "s", "--blobs", "s3://bucket/blobs", "--"

    done = itemfold(*tap, "sh", "-c", "env >&2; cat", input=LONG + "\n", env=USUAL | OWN | bucket[0])

    assert ("AWS_SECRET_ACCESS_KEY=usual-key" in done.stderr, "taps-" in done.stderr) == (True, False)
    assert ("Credential=taps-id/" in bucket[1][0], "usual-" in bucket[1][0]) == (True, False)


def test_a_tap_that_uses_no_bucket_leaves_the_usual_credentials_to_the_agent(tmp_path):
    done = itemfold("tap", "--out", tmp_path / "out.jsonl", "--blobs", tmp_path, "env", input="", env=USUAL)

    assert "AWS_SECRET_ACCESS_KEY=usual-key" in done.stdout
