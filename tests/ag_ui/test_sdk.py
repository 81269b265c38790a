"""A chat page on the official AG-UI client, with OpenAI's SDK, the default model, Kafka, the operator and the cache."""

import json
import threading
from contextlib import ExitStack, suppress

import psutil
import pytest

from itemfold.cache.http.tokens import sign
from tests.ag_ui.page import Page
from tests.capture.oracle import Agent, text_of
from tests.loop.test_sdk import User
from tests.support.appserver import DEFAULT_MODEL, stream
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.codex, pytest.mark.browser]
KEY = "k" * 64


class Talker(Agent):
    """It can also stop in the middle of an answer, and fail."""

    def __init__(self):
        super().__init__(DEFAULT_MODEL)
        self.may_finish = threading.Event()

    def _script(self, shown):
        return [stream(self._slowly())] if text_of(shown[-1]) == "talk" else super()._script(shown)

    def _slowly(self):
        yield from ("Once ", "upon ")
        self.may_finish.wait(60)
        yield from ("a ", "time")

    def respond(self, request):
        if text_of(request["input"][-1]) == "fail":
            error = {"code": "context_length_exceeded", "message": "too long"}
            return [("response.failed", {"response": {"id": "resp_failed", "error": error}})]
        return super().respond(request)


def test_a_page_follows_a_conversation_from_before_its_start_to_its_erasure(deployment, tmp_path):
    def token(tenant):
        return {"Authorization": f"Bearer {sign(KEY, None, {'tenant': tenant}, 600)}"}

    def page(query="", tenant="acme"):
        return pages.enter_context(Page(url + query, headers=token(tenant)))

    def transcript():
        return json.loads(user.cache.get("/v1/sessions/chat/transcript", token("acme"))[1])

    deployment.create_topics().start_operator().ready()
    deployment.env |= {"ITEMFOLD_SIGNING_KEY": KEY}
    with Talker() as model, ExitStack() as pages:
        user, flags = User(deployment, model, tmp_path), ["--session", "chat", "--label", "tenant=acme"]
        url = f"http://127.0.0.1:{user.cache.port}/v1/sessions/chat/ag-ui"
        live, stranger = page(), page(tenant="other")
        wait_until(lambda: user.cache.metric("itemfold_cache_feeds") == 2, "both pages")
        with user.codex(flags) as codex:
            thread = codex.thread_start()
            turns = [thread.run("run").id]
            live.until(lambda: live.ends == ["success"])
            roles = ["user", "reasoning", "exec", "tool", "exec_command", "tool", "assistant"]
            assert [role for role, _ in live.shown] == roles
            assert [live.shown[index][1] for index in (0, 1, 5, 6)] == ["run", "hm", "hi\n", "done"]
            assert live.messages[5]["metadata"] == {"status": "completed", "exitCode": 0}

            talking = thread.turn("talk")
            turns.append(talking.id)
            late = page(f"?turn={talking.id}")
            for each in (live, late):
                each.until(lambda each=each: each.shown[-1:] == [("assistant", "Once upon ")])
            late.connect(f"{url}?turn={talking.id}")  # It lost its connection.
            late.until(lambda: len(late.of("RUN_STARTED")) == 2)
            model.may_finish.set()
            talking.run()
            late.until(lambda: late.has_ended)
            live.until(lambda: len(live.ends) == 2)
            assert (late.ends, late.shown[-1]) == (["success"], ("assistant", "Once upon a time"))
            assert late.messages == live.messages

            turns.append((failing := thread.turn("fail")).id)
            with pytest.raises(RuntimeError):
                failing.run()
            live.until(lambda: len(live.ends) == 3)
            assert live.shown[-1][0] == "error" and "context window" in live.of("RUN_ERROR")[0]["message"]

            turns.append(user.stall(thread))
            live.until(lambda: live.shown[-1] == ("tool", "hi\n"))
            tap = user.tap_process()
            for process in (tap, *tap.children()):
                with suppress(psutil.NoSuchProcess):
                    process.kill()

        with user.codex(flags) as codex:
            turns.append(codex.thread_resume(thread.id).run("delegate").id)
            live.until(lambda: len(live.ends) >= 5)
            child = wait_until(lambda: [t for t in transcript()["turns"] if t["timeline"] != "main"], "a sub-agent")[0]
            below = page(f"?timeline={child['timeline']}")
            below.until(lambda: below.ends)
        assert live.ends[:5] == ["success", "success", "contextWindowExceeded", "cancelled", "success"]
        assert [*dict.fromkeys(event["runId"] for event in live.of("RUN_STARTED"))] == turns
        assert [turn["provider_turn_id"] for turn in transcript()["turns"] if turn["timeline"] == "main"] == turns
        assert below.shown[-1] == ("assistant", "ok")
        assert not {each["id"] for each in below.messages} & {each["id"] for each in live.messages}

        deployment.drain()
        assert {event["timeline"] for event in deployment.events("activity")} == {"main", child["timeline"]}
        reloaded = page()
        reloaded.until(lambda: reloaded.ends and reloaded.messages == live.messages)

        erasure = {"method": "harness/sessionErased", "params": {}}
        (tmp_path / "chat.jsonl").write_text(json.dumps(erasure))
        assert deployment.itemfold("publish", tmp_path / "chat.jsonl").returncode == 0
        live.until(lambda: live.has_ended)
        assert (live.ends[-1], stranger.events, stranger.has_ended) == ("gone", [], False)
