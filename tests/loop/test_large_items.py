"""A screenshot of 41 MB, through topics that take 1 MiB."""

import base64
import itertools
import json
import random
import struct
import threading
import zlib
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from itemfold.blobs.backends import PROBE_SECONDS, SILENCE_SECONDS
from itemfold.blobs.store import Blobs
from itemfold.wire.references import LONG
from tests.cache.service import start_cache
from tests.cache.stories import user
from tests.capture.support import look_up_then_answer
from tests.cli.support import lines, run
from tests.loop.harness import fetch_history, tapped_server
from tests.support.appserver import DEFAULT_MODEL, NEWEST, ScriptedModel, say
from tests.support.s3 import BUCKET, s3_server
from tests.support.waiting import wait_until

SMALL = "--max-record-bytes", 900_000


def screenshot():
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    chance, side = random.Random(1), 3200
    rows = zlib.compress(b"".join(b"\0" + chance.randbytes(3 * side) for _ in range(side)), 0)
    parts = (
        chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)),
        chunk(b"IDAT", rows),
        chunk(b"IEND", b""),
    )
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + b"".join(parts)).decode()


def rebuild_with_a_screenshot(deployment, location, stored):
    deployment.create_topics(1, *SMALL, "--topic-config", "max.message.bytes=1048576").start_operator(*SMALL)
    cache, url, flags = start_cache(deployment, "--blobs", location), screenshot(), (*SMALL, "--blobs", location)
    assert len(url) > 40_900_000
    result = {"success": True, "contentItems": [{"type": "inputImage", "imageUrl": url}]}

    def script(shown):
        return look_up_then_answer(shown) if "look" in json.dumps(shown[-1].get("content")) else [say("seen")]

    with ScriptedModel(script, DEFAULT_MODEL) as model:
        with tapped_server(deployment, model, NEWEST, "s", *flags, answer=lambda _: result) as server:
            thread = server.start_thread()
            history = fetch_history(cache, "s", server.turn(thread, "look"))
            server.stop()
        (shown,) = (item["output"] for item in model.inputs[-1] if item["type"] == "function_call_output")
        assert shown[0]["type"] == "input_image"
        with tapped_server(deployment, model, NEWEST, "s", *flags) as server:
            thread = server.start_thread()
            server.request("thread/inject_items", threadId=thread, items=history["items"])
            later = fetch_history(cache, "s", server.turn(thread, "again"))
            server.stop()

    is_exact = [item["output"] for item in model.inputs[-1] if item["type"] == "function_call_output"] == [shown]
    assert (is_exact, later["verdict"], later["items"][:-2] == history["items"]) == (True, "complete", True)
    assert deployment.events("dead-letters") == []
    assert 1 <= len(stored()) <= 2  # The server may scale it down for the model.
    deployment.produce([("s", {"method": "harness/sessionErased"})])
    wait_until(lambda: not stored(), "the blobs to go with their session")


@pytest.mark.codex
def test_with_a_folder(deployment, tmp_path):
    rebuild_with_a_screenshot(deployment, tmp_path / "blobs", lambda: list(tmp_path.glob("blobs/*/*")))


@pytest.mark.s3
def test_with_s3(deployment, tmp_path):
    with s3_server(tmp_path / "s3") as (env, store):
        deployment.env |= env
        rebuild_with_a_screenshot(deployment, f"s3://{BUCKET}/blobs", lambda: store.list("blobs").collect())


def test_text_that_looks_like_a_reference_stays_text_and_a_missing_blob_is_a_gap(tmp_path):
    def history(session):
        done = run("history", tmp_path / "out", "--session", session, "--blobs", tmp_path / "blobs")
        found = json.loads(done.stdout)
        return found["items"][0]["content"][0]["text"], found["reasons"]

    secret = "s" * (LONG + 1)
    reference = json.loads(Blobs(tmp_path / "blobs").offload("owner", lines({"text": secret})))["text"]
    said = {"owner": (secret, {}), "typist": (reference, {}), "thief": (reference, {"blobs": True})}
    messages = (
        {"session": session, "message": {"method": "harness/item", "params": {"item": user(text)}, **more}}
        for session, (text, more) in said.items()
    )
    done = run("fold", "-", "--out", tmp_path / "out", "--blobs", tmp_path / "blobs", input=lines(*messages))

    assert (done.exit_code, secret in (tmp_path / "out/items.jsonl").read_text()) == (0, False)
    assert list(map(history, said)) == [(secret, []), (reference, []), (reference, ["missing_blob"])]


@contextmanager
def slow_bucket(monkeypatch, *, probes_until_stored):
    """A server that takes an upload only after so many other requests. With None, it answers nothing."""
    stored, over, probes = threading.Event(), threading.Event(), itertools.count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            stored.wait()
            self.answer(200)

        def do_HEAD(self):
            if probes_until_stored is None:
                over.wait()
            elif next(probes) == probes_until_stored:
                stored.set()
            self.answer(404)

        def do_GET(self):
            over.wait()

        def answer(self, status):
            with suppress(OSError):
                self.send_response(status)
                self.send_header("ETag", '"1"')
                self.send_header("Content-Length", "0")
                self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        for name, value in {"ALLOW_HTTP": "true", "ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret"}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        try:
            yield Blobs("s3://bucket/blobs")
        finally:
            over.set()
            stored.set()
            server.shutdown()


def test_a_silent_bucket_fails_as_silent_however_large_the_upload(monkeypatch):
    with slow_bucket(monkeypatch, probes_until_stored=None) as blobs:
        with pytest.raises(TimeoutError, match="S3 does not answer"):
            blobs.offload("s", lines({"text": "x" * 40_000_000}))
        with pytest.raises(OSError, match="S3"):
            blobs.has_any("s")


def test_an_upload_may_outlast_the_silence_while_the_bucket_answers(monkeypatch):
    with slow_bucket(monkeypatch, probes_until_stored=SILENCE_SECONDS // PROBE_SECONDS + 2) as blobs:
        assert json.loads(blobs.offload("s", lines({"text": "x" * 10_000_000})))["blobs"]
