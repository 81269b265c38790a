"""The inspector on a deployment, with a real App Server."""

import queue
import signal
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect

from itemfold.cache.http.tokens import sign
from tests.cache.service import start_cache
from tests.capture.support import Gate
from tests.loop.harness import tapped_server
from tests.support.appserver import DEFAULT_MODEL, NEWEST, ScriptedModel, call, say, stream
from tests.support.broker import Broker
from tests.support.deployment import Deployment
from tests.support.waiting import wait_until

pytestmark = pytest.mark.browser
KEY = "k" * 32


@contextmanager
def gated(cache):
    with closing(Gate(f"127.0.0.1:{cache.port}")) as gate:
        gate.open()
        yield gate


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.keyboard.press("Enter")


def test_a_turn_streams_in_through_cuts_and_an_erasure_leaves_every_view(deployment, page):
    deployment.create_topics().start_operator()
    cache = start_cache(deployment, env={"ITEMFOLD_TOKEN": "sesame", "ITEMFOLD_SIGNING_KEY": KEY}).ready()
    pieces, state, answer = queue.Queue(), page.locator("#state"), page.locator(".answer .markdown")
    with (
        gated(cache) as gate,
        ScriptedModel(lambda _: [stream(iter(pieces.get, None))], DEFAULT_MODEL) as model,
        tapped_server(deployment, model, NEWEST, "s", raw=False) as server,
    ):
        page.goto(f"http://{gate.address}/#/sessions/s/transcript")
        for token, why in ((sign("w" * 32, "s", {}, -99), "is wrong"), (sign(KEY, "s", {}, -99), "has expired")):
            sign_in(page, token)
            expect(page.locator(".notice")).to_contain_text(why)
        sign_in(page, "sesame")
        expect(page.get_by_text("No such session yet")).to_be_visible()
        expect(state).to_have_text("live")
        others = [page.context.new_page() for _ in range(3)]
        for tab, address in zip(others, ("", "#/sessions/s/history", "#/sessions/s/usage"), strict=True):
            tab.goto(f"http://127.0.0.1:{cache.port}/{address}")
            sign_in(tab, "sesame")

        turn = server.start_turn(server.start_thread(), "my secret")
        pieces.put("One, ")
        expect(answer).to_have_text("One,")
        gate.cut()
        pieces.put("**two** 🎉")
        expect(state).to_have_text("stale")
        gate.mend()
        expect(answer).to_have_text("One, two 🎉")
        gate.cut()
        pieces.put(None)
        server.finish_turn(turn)
        expect(page.locator("#stale")).to_contain_text("The cache does not answer")
        gate.mend()
        expect(page.locator(".turn")).to_contain_text("15 tokens")
        expect(state).to_have_text("live")
        server.stop()

        for tab in others:
            expect(tab.locator("main")).to_contain_text("my secret")
        gate.cut()
        assert deployment.itemfold("erase", "--session", "s", "--yes").returncode == 0
        gate.mend()
        for tab in (page, *others):
            expect(tab.locator(".notice")).to_contain_text("No sessions yet" if tab is others[0] else "was erased")
            assert "secret" not in tab.content()
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert page.evaluate("sessionStorage.length") == 0
    assert not [text for text in (*page.requested, page.url, cache.output()) if "sesame" in text]


def test_an_approval_waits_then_long_output_is_followed_and_a_dead_turn_stops(deployment, page, tmp_path):
    deployment.create_topics().start_operator()
    cache = start_cache(deployment).ready()
    steps = "; ".join(f"until [ -e {tmp_path}/{n} ]; do sleep 0.1; done; seq {n}001 {n + 1}000" for n in (1, 2, 3, 4))
    asking = {"sandbox_permissions": "require_escalated", "justification": "May I count?", "yield_time_ms": 30_000}
    pieces = queue.Queue()
    responses = iter([call("exec_command", {"cmd": steps, "login": False, **asking}), stream(iter(pieces.get, None))])
    command, output = page.locator(".tool"), page.locator(".output")

    def is_at_end():
        return output.evaluate("node => node.scrollHeight - node.scrollTop - node.clientHeight < 8")

    def go_on(step):
        (tmp_path / str(step)).touch()
        expect(output).to_contain_text(f"{step + 1}000")

    with (
        ScriptedModel(lambda _: [next(responses)]) as model,
        tapped_server(deployment, model, NEWEST, "s", answer=None) as server,
    ):
        page.goto(f"http://127.0.0.1:{cache.port}/#/sessions/s/transcript")
        server.start_turn(server.start_thread(approvalPolicy="on-request"), "count")
        expect(command.locator(".asked")).to_have_text("Asked: May I count? waiting")
        request = server.wait_for(lambda message: "Approval" in message.get("method", ""))
        server.send({"id": request["id"], "result": {"decision": "accept"}})
        expect(command).to_have_attribute("data-status", "running")
        go_on(1)
        go_on(2)
        expect(command.locator(".asked .badge")).to_have_text("accepted")
        assert is_at_end()
        output.evaluate("node => node.scrollTop = 100")
        go_on(3)
        assert output.evaluate("node => node.scrollTop") == 100
        page.reload()
        expect(command.locator(".asked .badge")).to_have_text("accepted")
        go_on(4)
        expect(command.locator("summary .badge")).to_have_text("exit 0")
        assert is_at_end()

        pieces.put("I counted to")
        expect(page.locator(".answer")).to_contain_text("I counted to")
        server.kill_behind_wrapper()
        pieces.put(None)
        expect(page.locator(".answer .badge")).to_have_text("abandoned")
        expect(page.locator("main").get_by_text("running")).to_have_count(0)


def test_an_mcp_call_waits_for_its_approval_and_then_shows_its_result(deployment, page):
    deployment.create_topics().start_operator()
    cache = start_cache(deployment).ready()
    responses = iter([call("define", {"q": "a word"}, namespace="mcp__words"), say("Done.")])
    with ScriptedModel(lambda _: [next(responses)]) as model:
        program = Path(__file__).parents[1] / "restore/mcp_server.py"
        model.config += f'[mcp_servers.words]\ncommand = "{sys.executable}"\nargs = ["{program}"]\nrequired = true\n'
        model.config += 'default_tools_approval_mode = "prompt"\n'
        with tapped_server(deployment, model, NEWEST, "s", answer=None) as server:
            page.goto(f"http://127.0.0.1:{cache.port}/#/sessions/s/transcript")
            turn = server.start_turn(server.start_thread(approvalPolicy="on-request"), "look it up")
            expect(page.locator(".tool")).to_have_attribute("data-status", "waiting")
            request = server.wait_for(lambda message: "elicitation" in message.get("method", ""))
            server.send({"id": request["id"], "result": {"action": "accept", "content": {}}})
            server.finish_turn(turn)
    for _ in ("live", "reloaded"):
        expect(page.locator(".tool")).to_have_attribute("data-status", "completed")
        expect(page.locator(".tool .asked .badge")).to_have_text("accepted")
        page.reload()


def test_it_is_stale_while_the_cache_the_operator_or_kafka_is_silent_and_then_recovers(tmp_path, page):
    banner, verdict = page.locator("#stale"), page.locator("tbody .badge")
    with Broker(tmp_path / "kafka") as broker, Deployment(broker.address, tmp_path) as deployment:
        operator = deployment.create_topics().start_operator()
        cache = start_cache(deployment).ready()
        with ScriptedModel(lambda _: [say("ok")]) as model, tapped_server(deployment, model, NEWEST, "s") as server:
            server.turn(thread := server.start_thread(), "hello")
            page.goto(f"http://127.0.0.1:{cache.port}/")
            expect(verdict).to_have_text("complete")
            with frozen(cache.process):
                expect(banner).to_contain_text("The cache does not answer")
            expect(page.locator("#state")).to_have_text("live")
            with frozen(operator.process):
                server.turn(thread, "anybody there?")
                expect(banner).to_contain_text("The operator is down")
            expect(banner).to_be_hidden()
        with frozen(broker.process):
            expect(banner).to_contain_text("Kafka")
            expect(verdict).to_have_text("not known now")
        wait_until(lambda: cache.get("/readyz")[0] == 200, "the cache")
        expect(verdict).to_have_text("complete")
        expect(banner).to_be_hidden()
