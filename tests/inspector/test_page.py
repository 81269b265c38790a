"""The inspector, in a real browser."""

import json
import queue
from contextlib import closing

import pytest
from playwright.sync_api import expect

from itemfold.wire.session_ids import diverted_id
from tests.analytics.support import recording
from tests.bench.home import write_home
from tests.cache.live import exchange, labelled_chat
from tests.cache.service import start_cache
from tests.cache.stories import Story, assistant, call, output, user
from tests.cache.test_commands import write
from tests.capture.support import Gate
from tests.inspector.browser import chromium
from tests.inspector.process import inspecting
from tests.loop.harness import tapped_server
from tests.support.appserver import DEFAULT_MODEL, NEWEST, ScriptedModel, say, stream
from tests.support.waiting import wait_until

pytestmark = pytest.mark.browser
expect.set_options(timeout=30_000)
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        opened, faults = context.new_page(), []
        opened.requested = []
        opened.on("request", lambda request: opened.requested.append(request.url))
        opened.on("pageerror", lambda error: error.name == "AbortError" or faults.append(error))
        opened.on("console", lambda message: "Policy" in message.text and faults.append(message.text))
        yield opened
        assert faults == []


def test_a_turn_streams_in_through_a_cut_connection(deployment, page):
    deployment.create_topics().start_operator()
    cache = start_cache(deployment, env={"ITEMFOLD_TOKEN": "sesame"}).ready()
    pieces, script = queue.Queue(), iter([say("ready"), None])

    def transcript():
        return json.loads(cache.get("/v1/sessions/s/transcript", {"Authorization": "Bearer sesame"})[1])

    def stored():
        return transcript()["turns"][-1]["entries"][-1]["item"].get("text")

    def loads():
        return sum(url.endswith("s/transcript") and "#" not in url for url in page.requested)

    with (
        closing(Gate(f"127.0.0.1:{cache.port}")) as gate,
        ScriptedModel(lambda _: [next(script) or stream(iter(pieces.get, None))], DEFAULT_MODEL) as model,
        tapped_server(deployment, model, NEWEST, "s", raw=False) as server,
    ):
        gate.open()
        server.turn(thread := server.start_thread(), "hello")
        wait_until(lambda: transcript().get("turns", [{}])[0].get("ended_ms"), "the first turn")
        page.goto(f"http://{gate.address}/")
        page.get_by_label("Token").fill("sesame")
        page.keyboard.press("Enter")
        page.get_by_role("link", name="s", exact=True).click()
        expect(page.locator(".tabs .badge")).to_have_text("live")
        answer = page.locator(".answer .text").nth(1)

        with page.expect_request("**/activity"):  # It reads the transcript again as a turn starts.
            turn = server.start_turn(thread, "tell me")
        pieces.put("One, ")
        expect(answer).to_have_text("One,")
        before = loads()
        gate.cut()
        pieces.put("two, 🎉\n\n")
        wait_until(lambda: "two" in stored(), "the cache to go on")
        expect(page.locator(".tabs .badge")).to_have_text("reconnecting")
        gate.mend()
        pieces.put("three.")
        expect(answer).to_contain_text("three.")
        assert (answer.text_content(), loads()) == ("One, two, 🎉\n\nthree.", before)

        pieces.put(None)
        server.finish_turn(turn)
        expect(page.locator(".turn").nth(1)).to_contain_text("15 tokens")
        assert answer.text_content() == stored()
    assert not [text for text in (*page.requested, page.url, cache.output()) if "sesame" in text]


def test_a_search_shows_a_snippet_that_leads_to_its_item(tmp_path, page):
    chat = labelled_chat("chat", tenant="a")
    for number in range(200):
        exchange(chat, f"Question {number}", "The Walrus did it." if number == 3 else "No.")
    with inspecting(recording(tmp_path / "chat.jsonl", chat)) as url:
        page.goto(f"{url}#/?search=walrus&to=1999-12-31")
        expect(page.get_by_text("No session matches")).to_be_visible()
        page.get_by_label("To", exact=True).fill("")
        page.get_by_role("button", name="Filter").click()
        expect(page.locator(".hit mark")).to_have_text("Walrus")
        page.locator(".hit").click()
        expect(page.locator(".found .text")).to_have_text("The Walrus did it.")
        expect(page.locator(".found")).to_be_in_viewport()


def test_markup_in_every_field_shows_as_text_and_nothing_is_fetched_from_elsewhere(tmp_path, page):
    chat, remote = labelled_chat(MARKUP, tenant=MARKUP), "http://127.0.0.1:9/picture.png"
    chat.new_thread(model=MARKUP)
    chat.start_turn(user(MARKUP), call("c", MARKUP, name=MARKUP), output("c", MARKUP), assistant(f"![a]({remote})"))
    views = {
        "userMessage": {"content": [{"type": "text", "text": MARKUP}, {"type": "image", "url": remote}]},
        "agentMessage": {"text": f"{MARKUP} ![a]({remote})"},
        "reasoning": {"summary": [MARKUP]},
        "commandExecution": {"command": MARKUP, "aggregatedOutput": MARKUP, "status": MARKUP, "exitCode": MARKUP},
        "fileChange": {"changes": [{"path": MARKUP, "diff": MARKUP}]},
        "mcpToolCall": {"tool": MARKUP, "arguments": MARKUP, "result": {"content": [{"text": MARKUP}]}},
        "subAgentActivity": {"agentThreadId": "child", "agentPath": MARKUP},
        "webSearch": {"query": MARKUP},
        MARKUP: {},
    }
    for name, fields in views.items():
        chat.show(name, name, **fields)
    chat.activity("turn/plan/updated", plan=[{"step": MARKUP, "status": MARKUP}])
    chat.notify("turn/completed", turn={"id": chat.turn, "status": MARKUP, "error": {"message": MARKUP}})

    def check(selector):
        expect(page.locator(selector).first).to_be_visible()
        for summary in page.locator("summary").all():
            summary.click()
        assert all(MARKUP in text for text in page.locator(selector).all_text_contents())
        assert page.locator("main img, main script").count() == 0

    with inspecting(recording(tmp_path / "chat.jsonl", chat)) as url:
        assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]
        check(".name, .chip, td .clip")
        page.locator(".name").click()
        check(".entry, .turn, h1, .tree li li")
        assert page.locator(".entry").count() == len(views)
        page.get_by_role("link", name="History").click()
        check(".items details:not(:last-child)")
        page.get_by_role("link", name="Usage").click()
        check("td.grow")
        page.goto(url)
        page.get_by_label("Search").fill(MARKUP)
        page.keyboard.press("Enter")
        check(".hit")
    assert [each for each in page.requested if not each.startswith(url)] == []


def test_a_long_session_on_a_narrow_screen_by_keyboard(tmp_path, page):
    chat = labelled_chat("long")
    for number in range(100):
        chat.play(*(assistant(f"item {number * 100 + index}") for index in range(100)))
    chat.notify("thread/reverted")
    page.set_viewport_size({"width": 360, "height": 640})
    with inspecting(recording(tmp_path / "chat.jsonl", chat)) as url:
        page.goto(url)
        page.locator(".name").wait_for()
        page.keyboard.press("/")
        page.keyboard.type("nothing\n")
        expect(page.get_by_text("No session matches")).to_be_visible()
        page.go_back()
        page.locator(".name").press("Enter")
        expect(page.get_by_text("item 9999")).to_be_in_viewport()
        assert page.locator(".entry").count() <= 400
        for view, text in (("History", "the request that says which"), ("Usage", "Tokens a turn")):
            page.get_by_role("link", name=view).press("Enter")
            expect(page.get_by_text(text)).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == 360
        page.goto(f"{url}#/sessions/never/transcript")
        expect(page.get_by_text("No such session")).to_be_visible()
    page.goto(f"{url}#/")
    expect(page.get_by_text("The cache does not answer")).to_be_visible()


def test_it_explains_a_conflict_of_owners_and_a_lost_timeline(tmp_path, page):
    story = Story(diverted_id("chat", {"tenant": "b"}))
    story.says("one", "two", turn="t")
    story.branch("lost", "main", 1, "superseded")
    story.move("main", 1, "lost", turn_ids=["t"])
    write(tmp_path, story)
    with inspecting(tmp_path) as address:
        page.goto(address)
        expect(page.get_by_text("another owner had the id chat")).to_be_visible()
        page.get_by_role("link", name=story.session).click()
        expect(page.get_by_text("This conversation asked for the id")).to_be_visible()
        expect(page.get_by_text("interrupted")).to_be_visible()
        page.get_by_role("link", name="Superseded").click()
        expect(page.get_by_text("Another writer took over")).to_be_visible()


def test_the_list_says_that_it_is_loading_and_gains_the_older_sessions(page, tmp_path):
    write_home(tmp_path, 3, turns=1)
    with inspecting(tmp_path) as url:
        whole = page.request.get(f"{url}v1/sessions").json()
        half = whole["sessions"][0] | {"verdict": "incomplete", "reasons": ["cache_behind"]}
        answer = {"sessions": [half], "next": None, "loading": {"file": 1, "files": 3}}
        page.route("**/v1/sessions?*", lambda route: route.fulfill(json=answer))
        page.goto(url)
        expect(page.get_by_text("Loading older sessions: file 1 of 3")).to_be_visible()
        expect(page.locator("tbody .badge")).to_have_text(["loading"])
        page.get_by_label("Search").fill("half typed")

        answer = {"sessions": whole["sessions"], "next": None}
        expect(page.get_by_text("Loading older sessions")).to_have_count(0)
        expect(page.locator("tbody tr")).to_have_count(len(whole["sessions"]))
        expect(page.get_by_label("Search")).to_have_value("half typed")


def test_a_session_that_is_not_loaded_yet_opens_when_it_is(page):
    with inspecting("--sample") as url:
        (summary, *_) = page.request.get(f"{url}v1/sessions").json()["sessions"]
        behind = {"error": "cache_behind", "detail": "still loading file 1 of 3"}
        page.route("**/transcript", lambda route: route.fulfill(status=503, json=behind))
        page.goto(f"{url}#/sessions/{summary['session']}/transcript")
        expect(page.get_by_text("still loading file 1 of 3")).to_be_visible()
        page.unroute("**/transcript")
        expect(page.get_by_role("heading", name=summary["session"])).to_be_visible()


def test_a_closed_conversation_opens_though_another_owner_has_its_id(page, tmp_path):
    chat = labelled_chat("order-1", tenant="a")
    chat.play(user("from the first"))
    chat.harness("sessionClosed")
    chat.harness("labels", labels={"tenant": "b"})
    chat.play(user("from the second"))
    with inspecting(recording(tmp_path / "tapped.jsonl", chat)) as url:
        page.goto(url)
        page.get_by_role("row").filter(has_text="from the first").get_by_role("link", name="order-1").click()
        expect(page.get_by_text("from the first")).to_be_visible()
        page.get_by_role("link", name="History").click()
        expect(page.locator("section.content")).to_contain_text("from the first")
