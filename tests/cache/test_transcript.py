"""What a person saw."""

import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.cache.live import exchange, replica, say_in_pieces
from tests.cache.stories import assistant, call, output, user
from tests.cache.test_erasing import copy_to_format_2
from tests.cli.support import lines, run
from tests.core.chat import USAGE
from tests.support.deployment import RECORDINGS


def said(transcript):
    items = (entry["item"] for turn in transcript["turns"] for entry in turn["entries"])
    texts = (item.get("text") or (item["type"] == "userMessage" and item["content"][0]["text"]) for item in items)
    return list(filter(None, texts))


async def test_it_needs_no_raw_events_and_a_reverted_turn_is_gone(served, chat):
    exchange(chat, "one")
    mistake = exchange(chat, "mistake")
    exchange(chat, "worse")
    chat.reply(chat.request("thread/revert", beforeTurnId=mistake))
    exchange(chat, "two")
    transcript = await served.transcript(chat)
    assert said(transcript) == ["one", "ok", "two", "ok"]
    assert [turn["status"] for turn in transcript["turns"]] == ["completed"] * 2


async def test_text_that_is_streaming_is_there_and_its_fragments_go_when_it_completes(served, chat):
    chat.start_turn()
    chat.view("started", "agentMessage", "m", text="")
    say_in_pieces(chat, "m", "Hel", "lo")
    assert said(await served.transcript(chat)) == ["Hello"]

    chat.view("completed", "agentMessage", "m", text="Hello.")

    assert said(await served.transcript(chat)) == ["Hello."]
    assert served.database.execute("SELECT count(*) FROM activity WHERE instr(body, 'delta')").fetchone() == (0,)


@pytest.mark.parametrize(
    ("status", "outcome"), [("completed", "accepted"), ("declined", "declined"), (None, "waiting")]
)
async def test_an_approval_is_with_its_command(served, chat, status, outcome):
    chat.start_turn()
    command = chat.view("started", "commandExecution", "c", command="ls")
    params = {"threadId": chat.thread, "turnId": chat.turn, "itemId": "c"}
    chat.fold({"id": 0, "method": "item/commandExecution/requestApproval", "params": params})
    if status:
        chat.view("completed", "commandExecution", "c", command="ls", status=status)
    ((entry,),) = (turn["entries"] for turn in (await served.transcript(chat))["turns"])
    assert (entry["item"]["id"], [request["outcome"] for request in entry["requests"]]) == (command, [outcome])


async def test_turns_with_only_items_are_made_from_those_with_branches_usage_and_echoes(served, chat):
    earlier, first = [user("injected")], [user("hi"), call("c"), output("c", "a result"), assistant("hello")]
    chat.echo(*earlier)
    chat.start_turn(*first)
    chat.end_response(usage=USAGE)
    chat.end_turn()
    before = len(chat.events)
    chat.rebuild(*earlier, *first)
    assert {event["type"] for event in chat.events[before:]} == {"identity.assigned"}, "an echo causes no output"
    chat.play(user("again"))
    chat.new_thread(forkedFromId=chat.thread)
    exchange(chat, "in the fork")

    transcript = await served.transcript(chat)

    turns, (_, fork) = transcript["turns"], transcript["timelines"]
    assert said(transcript) == ["injected", "hi", "hello", "again", "in the fork", "ok"]
    assert turns[1]["entries"][1]["item"]["contentItems"][0]["text"] == "a result"
    assert [(turn["echoes"], turn["usage"] and turn["usage"]["total_tokens"]) for turn in turns[1:3]] == [
        (0, 15),
        (5, None),
    ]
    assert (fork["parent"], fork["after_turn"], fork["timeline"]) == ("main", turns[2]["turn_id"], turns[3]["timeline"])


@pytest.mark.parametrize("name", ["cold-verbatim-v169", "interrupted-v169", "killed-mid-call-v169"])
def test_a_recording_shows_the_same_without_its_raw_events_or_its_activity(tmp_path, name):
    def transcript(path):
        return json.loads(run("transcript", path, "--session", name).stdout)

    recording, stripped = RECORDINGS / f"{name}.jsonl", tmp_path / f"{name}.jsonl"
    kept = (
        line for line in recording.read_text().splitlines(True) if "rawResponse" not in line and "inject" not in line
    )
    stripped.write_text("".join(kept))
    run("fold", recording, "--out", tmp_path / "out")
    whole = transcript(tmp_path / "out")
    (tmp_path / "out/activity.jsonl").write_text("")

    assert said(whole) == said(transcript(stripped)) != []
    assert set(said(transcript(tmp_path / "out"))) <= set(said(whole))
    assert {turn["source"] for turn in whole["turns"]} == {"activity"}


def test_a_backfill_has_prompts_and_answers_and_no_context():
    home = Path(__file__).parents[1] / "capture/rollouts/0.169.0"
    for summary in json.loads(run("sessions", home, "--json").stdout)["sessions"]:
        texts = said(json.loads(run("transcript", home, "--session", summary["session"]).stdout))
        assert texts[0] == summary["first_prompt"]
        assert not [text for text in texts if "<environment_context>" in text]


def test_in_markdown_what_was_said_stays_text(tmp_path):
    text = "```\n<img src=x> ![a](b) [c](d)\n# e \x1b[2J"
    items = user(text), call("c", text, name=text), output("c", text), assistant(text)
    message = {"method": "harness/snapshot", "params": {"items": items}}
    (tmp_path / "in.jsonl").write_bytes(lines({"session": "`<b>`", "message": message}))

    printed = run("transcript", tmp_path / "in.jsonl", "--session", "`<b>`", "--format", "markdown").stdout

    html = MarkdownIt().render(printed)
    assert (html.count("&lt;img src=x&gt;"), html.count("<h1>"), "\x1b" in printed) == (6, 1, False)
    assert not any(tag in html for tag in ("<img", "<a ", "<b>"))


async def test_each_part_of_a_streamed_field_gets_its_own_deltas_after_what_the_item_began_with(served, chat):
    chat.start_turn()
    chat.view("started", "reasoning", "r", summary=["a"])
    for index, delta in ((2, "x"), (0, "b"), (2, "y"), (10**6, "dropped")):
        chat.activity("item/reasoning/summaryTextDelta", itemId="r", summaryIndex=index, delta=delta)
    ((entry,),) = (turn["entries"] for turn in (await served.transcript(chat))["turns"])
    assert entry["item"]["summary"] == ["ab", "", "xy"]


async def state(served, chat):
    (turn,) = (await served.transcript(chat))["turns"]
    (entry,) = turn["entries"]
    return turn["status"], entry["status"], entry["requests"][0]["outcome"]


def ask_to_run(chat):
    chat.start_turn()
    chat.view("started", "commandExecution", "c", command="ls")
    params = {"threadId": chat.thread, "turnId": chat.turn, "itemId": "c"}
    chat.fold({"id": 0, "method": "item/commandExecution/requestApproval", "params": params})


async def test_an_approval_waits_is_answered_and_then_has_its_result(served, chat):
    ask_to_run(chat)
    assert await state(served, chat) == ("inProgress", "waiting", "waiting")
    chat.notify("serverRequest/resolved", requestId=0)
    assert await state(served, chat) == ("inProgress", "running", "answered")
    chat.activity("item/commandExecution/outputDelta", itemId="c", delta="a")
    assert await state(served, chat) == ("inProgress", "running", "accepted")
    chat.view("completed", "commandExecution", "c", command="ls", status="failed", exitCode=1)
    assert await state(served, chat) == ("inProgress", "failed", "accepted")


@pytest.mark.parametrize(
    ("result", "status", "outcome"),
    [
        ({"status": "completed"}, "completed", "accepted"),
        ({"status": "failed", "error": {"message": "it broke"}}, "failed", "accepted"),
        ({"status": "failed", "error": {"message": "user rejected MCP tool call"}}, "declined", "declined"),
    ],
)
async def test_so_does_that_of_an_mcp_tool(served, chat, result, status, outcome):
    chat.start_turn()
    chat.view("started", "mcpToolCall", "c", tool="wipe")
    params = {"threadId": chat.thread, "turnId": chat.turn, "_meta": {"codex_approval_kind": "mcp_tool_call"}}
    chat.fold({"id": 0, "method": "mcpServer/elicitation/request", "params": params})
    assert await state(served, chat) == ("inProgress", "waiting", "waiting")
    chat.notify("serverRequest/resolved", requestId=0)
    assert await state(served, chat) == ("inProgress", "running", "answered")
    chat.view("completed", "mcpToolCall", "c", tool="wipe", **result)
    assert await state(served, chat) == ("inProgress", status, outcome)


@pytest.mark.parametrize("is_closed", [False, True])
async def test_nothing_waits_once_the_turn_has_ended_or_the_session_has_closed(served, chat, is_closed):
    ask_to_run(chat)
    chat.harness("sessionClosed") if is_closed else chat.end_turn("interrupted")
    assert await state(served, chat) == ("unfinished" if is_closed else "interrupted", "abandoned", None)


async def test_a_gap_shows_in_its_turn_until_it_is_filled(served, chat):
    chat.play(user("one"))
    chat.start_turn()
    chat.show("userMessage", "u", content=[{"type": "text", "text": "two"}])
    gaps = [[gap["reason"] for gap in turn["gaps"]] for turn in (await served.transcript(chat))["turns"]]
    assert gaps == [[], ["missing_raw_items"]]
    chat.raw(user("two"))
    chat.end_turn()
    assert [turn["gaps"] for turn in (await served.transcript(chat))["turns"]] == [[], []]


async def test_a_name_is_passed_on_once_and_only_for_a_thread_of_the_session(served, chat):
    exchange(chat, "one")
    assert len(chat.notify("thread/name/updated", threadName="Mine")) == 1
    assert chat.notify("thread/name/updated", threadName="Mine") == []
    assert chat.notify("thread/name/updated", threadId="another", threadName="Theirs") == []
    assert (await served.transcript(chat))["title"] == "Mine"
    chat.notify("thread/name/updated", threadName=None)
    assert (await served.transcript(chat))["title"] == "one"


async def test_the_usage_that_format_2_stored_is_kept(tmp_path, chat):
    for has_ended in (True, False):
        chat.start_turn(user(str(has_ended)), assistant("ok"))
        chat.end_response(usage=USAGE)
        chat.end_turn() if has_ended else None
    async with replica(tmp_path / "today") as today:
        today.read(chat)
        with today.database:
            today.database.execute("UPDATE epochs SET tokens = 30")
    copy_to_format_2(tmp_path / "today", tmp_path / "old")
    async with replica(tmp_path / "old") as migrated:
        spending = (await migrated.get("/v1/sessions/chat/transcript"))["spending"]
    assert sorted(part["usage"]["input_tokens"] for part in spending["turns"]) == [0, USAGE["inputTokens"]]
    assert spending["usage"]["total_tokens"] == 30
