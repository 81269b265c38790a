"""The inspector on files, in a real browser."""

import json
import re

import pytest
from playwright.sync_api import expect

from itemfold.wire.session_ids import diverted_id
from tests.analytics.support import recording
from tests.bench.home import write_home
from tests.cache.live import exchange, labelled_chat
from tests.cache.stories import Story, assistant, call, output, user
from tests.cache.test_commands import write
from tests.cli.support import run
from tests.core.chat import USAGE
from tests.inspector import bug_fix
from tests.inspector.process import inspecting
from tests.support.appserver import AppServer, ScriptedModel, on_servers
from tests.support.appserver.binaries import RECORDED

pytestmark = pytest.mark.browser
MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script><b>&amp;"


def top_of(locator):
    return round(locator.bounding_box()["y"])


def is_uncovered(locator):
    return locator.evaluate(
        """node => {
            const { x, y } = node.getBoundingClientRect();
            return node.contains(document.elementFromPoint(x + 4, y + 4));
        }"""
    )


@on_servers(*RECORDED[:-1])
def test_a_real_rollout_shows_its_failure_its_edit_and_its_usage(tmp_path, page, version, model_name):
    with ScriptedModel(bug_fix.script, model_name) as model, AppServer(tmp_path, model, version) as server:
        bug_fix.converse(server)
        server.stop()
    with inspecting(server.home) as url:
        page.goto(url)
        expect(page.locator("tbody tr")).to_contain_text(str(server.workspace))
        page.get_by_role("link", name=bug_fix.PROMPT).click()
        expect(page.locator(".turn h2")).to_have_text(["Turn 1", "Turn 2"])
        failed = page.locator("[data-status=failed]")
        expect(failed.locator(".badge")).to_have_text("exit 1")
        assert failed.locator(".output").text_content().startswith("FAIL a lost parcel is refunded in full\n  expected")
        expect(failed.locator(".ansi-bold")).to_have_text("FAIL")
        expect(page.locator(".file")).to_have_text("refund.sh")
        expect(page.locator(".diff del")).to_have_text("- echo $((price - shipping))")
        expect(page.locator(".markdown strong")).to_have_text("shipping")
        expect(page.locator(".markdown td").first).to_have_text("4690")
        page.get_by_role("link", name="Usage", exact=True).click()
        expect(page.locator(".figures b").nth(1)).to_have_text(str(15 * len(model.inputs)))


def test_usage_has_every_turn_and_part_and_agrees_with_the_command(tmp_path, page):
    chat, usage = labelled_chat("busy"), {"inputTokens": 1000, "outputTokens": 200, "totalTokens": 1200}

    def spend():
        chat.start_turn(user("go"), assistant("ok"))
        chat.end_response(f"resp-{chat.turn}", usage)

    main = chat.new_thread(model="gpt-5.1")
    for _ in range(450):
        spend()
        chat.end_turn()
    chat.new_thread(model="gpt-5.1", forkedFromId=main)
    spend()  # It never ends.
    silent = labelled_chat("silent")
    exchange(silent, "hello")
    path = recording(tmp_path / "chat.jsonl", chat, silent)
    billed = run("usage", path).stdout
    with inspecting(path) as url:
        page.goto(url)
        expect(page.get_by_role("row").filter(has_text="silent")).to_contain_text("not recorded")
        page.goto(f"{url}#/sessions/busy/usage")
        expect(page.locator(".parts tr")).to_have_count(2)
        cost, tokens, _ = page.locator(".figures b").all_text_contents()
        assert (tokens, tokens in billed, f"{float(cost[1:]):.2f}" in billed) == ("541,200", True, True)
        titles = page.locator(".bar").evaluate_all("bars => bars.map(bar => bar.title)")
        assert sum(int(re.search(r": ([\d,]+) tokens", title)[1].replace(",", "")) for title in titles) == 541_200
        page.get_by_role("button", name="Show more").press("Enter")
        expect(page.locator(":focus")).to_have_text("Main, turn 301")
        assert is_uncovered(page.locator(":focus"))
        page.goto(f"{url}#/sessions/silent/usage")
        expect(page.get_by_text("Usage is not recorded")).to_be_visible()


def test_a_session_has_a_search_of_its_own_that_reaches_output_and_other_timelines(tmp_path, page):
    chat = labelled_chat("chat")
    main = chat.new_thread()
    exchange(chat, "Where is the needle?")
    chat.start_turn()
    lines = "hay\n" * 500 + "a NEEDLE\n" + "hay\n" * 40_000
    chat.show("commandExecution", "c", command="cat stack", aggregatedOutput=lines, exitCode=0, status="completed")
    chat.end_turn()
    chat.new_thread(forkedFromId=main)
    exchange(chat, "Another needle")
    with inspecting(recording(tmp_path / "chat.jsonl", chat)) as url:
        page.goto(f"{url}#/sessions/chat/transcript")
        page.get_by_label("Find in this session").fill("needle")
        for tally, word in (("1 of 2", "needle"), ("2 of 2", "NEEDLE")):
            page.keyboard.press("Enter")
            expect(page.locator(".tally")).to_have_text(tally)
            expect(page.locator("mark")).to_have_text(word)
            assert is_uncovered(page.locator("mark"))
        page.get_by_role("link", name="1 in Fork").click()
        expect(page.locator(".found .text")).to_have_text("Another needle")


def test_in_ten_thousand_items_the_reader_jumps_and_keeps_the_place(tmp_path, page):
    chat = labelled_chat("long")
    for number in range(100):
        chat.play(*(assistant(f"item {number * 100 + index}") for index in range(100)))

    def item(number):
        return page.get_by_role("article").filter(has=page.get_by_text(f"item {number}", exact=True))

    with inspecting(recording(tmp_path / "chat.jsonl", chat)) as url:
        page.goto(f"{url}#/sessions/long/transcript")
        page.get_by_role("button", name="End").click()
        expect(item(9999)).to_be_in_viewport()
        page.get_by_role("button", name="Start").click()
        expect(item(0)).to_be_in_viewport()
        page.get_by_label("Go to turn").fill("51")
        page.keyboard.press("Enter")
        expect(page.locator(".turn:focus")).to_contain_text("Turn 51")
        assert is_uncovered(page.locator(".turn:focus h2"))
        assert page.locator(".entry").count() <= 400

        earlier = page.get_by_role("button", name="Show earlier")
        earlier.focus()
        before = top_of(item(4905))
        earlier.press("Enter")
        expect(item(4800)).to_be_attached()
        assert top_of(item(4905)) == pytest.approx(before, abs=1)
        expect(page.locator(".entries > :focus")).to_be_in_viewport()

        address = item(4905).get_by_role("link").get_attribute("href")
        page.evaluate("document.querySelector('.brand').click()")
        page.locator(".name").wait_for()
        for come_back in (page.go_back, page.reload):
            come_back()
            expect(item(4905)).to_be_in_viewport()
            assert top_of(item(4905)) == pytest.approx(before, abs=1)
        page.goto(url + address)
        expect(page.locator(".found")).to_contain_text("item 4905")
        assert is_uncovered(page.locator(".found"))


def test_it_points_at_a_gap_a_repair_and_a_file_that_cannot_be_read(tmp_path, page):
    damaged, repaired = labelled_chat("damaged"), labelled_chat("repaired")
    damaged.play(user("one"), assistant("fine"))
    damaged.play(user("two"), assistant("LOST"), assistant("after"))
    repaired.play(user("look"), call("c", name="find_order"))
    path = recording(tmp_path / "chat.jsonl", damaged, repaired)
    lines = path.read_text().splitlines()
    number = next(index for index, line in enumerate(lines) if "LOST" in line)
    lines[number] = lines[number][:-20]
    path.write_text("\n".join(lines) + "\n")
    (tmp_path / "array.jsonl").write_text(json.dumps([{}], indent=1))
    with inspecting(tmp_path) as url:
        page.goto(url)
        expect(page.locator(".unreadable")).to_contain_text("array.jsonl is not JSON Lines")
        page.goto(f"{url}#/sessions/damaged/transcript")
        page.locator(".warning").get_by_role("link", name="Turn 2").click()
        expect(gap := page.locator(".gap.found")).to_contain_text(f"chat.jsonl:{number + 1}")
        expect(gap).not_to_contain_text("harness")
        expect(page.locator(".entry:has(+ .gap)")).to_contain_text("two")
        page.goto(f"{url}#/sessions/repaired/transcript")
        page.locator(".warning").get_by_role("link", name="find_order").click()
        expect(page.locator(".found")).to_contain_text("A call had no output")


def test_new_rollouts_and_new_turns_come_by_themselves_in_any_number_of_tabs(tmp_path, page):
    write_home(tmp_path / "all", 2, turns=2)
    first, second = sorted((tmp_path / "all").rglob("*.jsonl"))
    (home := tmp_path / "home").mkdir()
    first.rename(home / first.name)
    lines = second.read_text().splitlines(keepends=True)
    half = max(index for index, line in enumerate(lines) if "task_started" in line)
    with inspecting(home) as url:
        page.goto(url)
        tabs = [page.context.new_page() for _ in range(7)]
        for tab in tabs:
            tab.goto(f"{url}#/sessions/{json.loads(lines[0])['payload']['id']}/transcript")
            expect(tab.get_by_text("No such session yet")).to_be_visible()
        for turns, text in enumerate((lines[:half], lines), 1):
            (home / second.name).write_text("".join(text))
            for tab in tabs:
                expect(tab.locator(".turn .badge")).to_have_text(["completed"] * turns)
        expect(page.locator("tbody tr")).to_have_count(2)


def test_markdown_links_only_to_the_web(tmp_path, page):
    chat = labelled_chat("chat")
    links = "[a](javascript:alert(1)) [b](https://example.invalid/) [c](/v1/sessions) [d](data:text/html,x)"
    exchange(chat, "hi", f"{links}\n\n- [x] done\n\n```html\n{MARKUP}\n```\n" + "> " * 5)
    with inspecting(recording(tmp_path / "chat.jsonl", chat)) as url:
        page.goto(f"{url}#/sessions/chat/transcript")
        expect(page.locator(".markdown a[href]")).to_have_text(["b"])
        expect(page.locator(".markdown li")).to_have_text("☑ done")
        expect(page.locator(".markdown pre")).to_have_text(MARKUP)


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
        expect(page.locator(".found .markdown")).to_have_text("The Walrus did it.")
        assert is_uncovered(page.locator(".found mark"))


def test_markup_in_every_field_shows_as_text_and_nothing_is_fetched_from_elsewhere(tmp_path, page):
    chat, remote = labelled_chat(MARKUP, tenant=MARKUP), "http://127.0.0.1:9/picture.png"
    chat.new_thread(model=MARKUP)
    chat.start_turn(user(MARKUP), call("c", MARKUP, name=MARKUP), output("c", MARKUP), assistant(MARKUP))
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
    chat.end_response(usage=USAGE)
    chat.notify("turn/completed", turn={"id": chat.turn, "status": MARKUP, "error": {"message": MARKUP}})

    def check(selector):
        expect(page.locator(selector).first).to_be_visible()
        for summary in page.locator("summary").all():
            summary.click()
        shown = (text.replace("&amp;", "&") for text in page.locator(selector).all_text_contents())
        assert [text for text in shown if MARKUP.removesuffix("amp;") not in text] == []
        assert page.locator("main img, main script").count() == 0

    with inspecting(recording(tmp_path / "chat.jsonl", chat)) as url:
        assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]
        check(".name, .chip, td code")
        page.locator(".name").click()
        check(".entry, .turn, h1, .tree li li")
        assert page.locator(".entry").count() >= len(views)
        page.get_by_role("link", name="History").click()
        check(".items details")
        page.get_by_role("link", name="Usage", exact=True).click()
        expect(page.locator(".figures")).to_be_visible()
        check("h1")
        page.goto(url)
        page.get_by_label("Search").fill(MARKUP)
        page.keyboard.press("Enter")
        check(".hit")
    assert [each for each in page.requested if not each.startswith(url)] == []


def test_a_session_on_a_narrow_screen_by_keyboard(tmp_path, page):
    chat = labelled_chat("long")
    chat.play(user("a_very_long_word" * 20), assistant("| a | b |\n|-|-|\n|" + "wide" * 50 + "|c|"))
    chat.notify("thread/reverted")
    page.set_viewport_size({"width": 360, "height": 640})
    with inspecting(recording(tmp_path / "chat.jsonl", chat)) as url:
        page.goto(url)
        page.locator(".name").wait_for()
        page.keyboard.press("/")
        page.keyboard.type("nothing\n")
        expect(page.get_by_text("No session matches")).to_be_visible()
        page.evaluate("history.back()")  # In Firefox, go_back waits for a load that never comes.
        page.locator(".name").press("Enter")
        for view, text in (("Transcript", "widewide"), ("History", "All that was said"), ("Usage", "is not recorded")):
            page.get_by_role("link", name=view, exact=True).press("Enter")
            expect(page.get_by_text(text)).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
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
        page.locator(".name").click()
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
        page.route("**/changes?*", lambda route: route.fulfill(status=503, json=behind))
        page.goto(f"{url}#/sessions/{summary['session']}/transcript")
        expect(page.get_by_text("still loading file 1 of 3")).to_be_visible()
        page.unroute("**/changes?*")
        expect(page.locator(".turn").first).to_be_visible()


def test_a_closed_conversation_opens_though_another_owner_has_its_id(page, tmp_path):
    chat = labelled_chat("order-1", tenant="a")
    chat.play(user("from the first"))
    chat.harness("sessionClosed")
    chat.harness("labels", labels={"tenant": "b"})
    chat.play(user("from the second"))
    with inspecting(recording(tmp_path / "tapped.jsonl", chat)) as url:
        page.goto(url)
        page.get_by_role("row").filter(has_text="from the first").locator(".name").click()
        expect(page.locator(".prompt")).to_contain_text("from the first")
        page.get_by_role("link", name="History").click()
        expect(page.locator("section.content")).to_contain_text("from the first")
