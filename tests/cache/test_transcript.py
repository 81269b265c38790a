"""What a person saw."""

import json
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.cache.live import exchange, say_in_pieces
from tests.cache.stories import assistant, call, output, user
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
