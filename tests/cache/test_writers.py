"""Timelines that a writer has lost, and sessions that were kept apart from another owner's."""

import json

import pytest

from itemfold.blobs.store import Blobs
from itemfold.cache.database import open_database
from itemfold.cache.http.access import Access
from itemfold.cache.http.tokens import sign
from itemfold.cache.store import Store
from itemfold.cache.transcript.conversation import TranscriptBuilder
from itemfold.cache.transcript.writing import write_transcript
from itemfold.wire.events import ReplacementItem, ResponseMetered, TimelineCompacted, TurnCompleted, Usage
from itemfold.wire.session_ids import diverted_id
from tests.cache.live import labelled_chat, replica
from tests.cache.stories import Story, apply, call, judgement, output, texts, user

KEY = "k" * 64


def end(story, turn, timeline="main", status="completed", tokens=0, **more):
    rest = {"thread_id": "thread", "model": None, "usage": Usage(total_tokens=tokens)}
    story.emit("items", TurnCompleted(turn_id=turn, timeline=timeline, status=status, **rest, **more))


def play(story, turn, timeline="main"):
    story.says(turn, timeline=timeline, turn=turn)
    end(story, turn, timeline)


def written(story, wanted="json"):
    parts = []
    with open_database() as database:
        apply(Store(database), story.records())
        write_transcript(TranscriptBuilder(database, story.session), wanted, parts.append)
    return b"".join(parts).decode()


def turns(story, timeline):
    return [turn for turn in json.loads(written(story))["turns"] if turn["timeline"] == timeline]


def test_a_lost_writers_turns_move_to_a_branch_and_a_fork_keeps_them():
    story = Story()
    play(story, "1")
    play(story, "2")
    end(story, "empty")
    story.branch("fork", "main", 2)
    story.branch("lost", "main", 1, "superseded")
    story.move("main", 1, "lost", turn_ids=["2", "empty"])
    play(story, "3")

    histories = [story.history(name) for name in ("main", "lost", "fork")]
    assert list(map(texts, histories)) == [["1", "3"], ["1", "2"], ["1", "2"]]
    assert set(map(judgement, histories)) == {("complete",)}
    assert [[turn["turn_id"] for turn in turns(story, name)] for name in ("main", "lost")] == [
        ["1", "3"],
        ["2", "empty"],
    ]
    assert "Another writer took over" in written(story, "markdown")


def test_a_superseded_branch_inherits_its_parents_gaps():
    story = Story()
    story.incomplete()
    story.branch("lost", "main", 0, "superseded")
    assert judgement(story.history("lost")) == ("incomplete", "dead_letter")


def test_turns_move_back_to_the_end_of_main_with_their_compactions():
    story = Story()
    play(story, "1")
    story.branch("lost", "main", 1, "superseded")
    summary = ReplacementItem(story.public("item", None), None, user("summary"))
    story.emit("items", TimelineCompacted(timeline="lost", compaction_id="c", position=0, turn_id="2", items=[summary]))
    play(story, "2", "lost")
    play(story, "3")
    story.move("lost", 0, "main", turn_ids=["2"], undone_compactions=["c"])

    assert texts(story.history()) == [turn["turn_id"] for turn in turns(story, "main")] == ["1", "3", "2"]
    assert [texts(story.history(name, view="model")) for name in ("main", "lost")] == [["summary", "2"], ["1"]]


@pytest.mark.parametrize("reverted", [None, "main", "lost"])
def test_a_turn_that_was_given_up_goes_on_on_a_branch(reverted):
    story = Story()
    story.says("pay", turn="t")
    asked = story.add(call("c"), turn="t")
    end(story, "t", status="interrupted", tokens=3)
    story.branch("lost", "main", 2, "superseded")
    story.add(output("c", "paid"), answers=asked, timeline="lost", turn="t")
    end(story, "t", "lost", tokens=4, earlier_usage=Usage(total_tokens=3))
    if reverted:
        story.retract(0, timeline=reverted, turn_ids=["t"])

    parts = {"main": [("interrupted", None, 2)], "lost": [("completed", 7, 1)]}
    for name, wanted in parts.items():
        got = [(t["status"], t["usage"] and t["usage"]["total_tokens"], len(t["entries"])) for t in turns(story, name)]
        assert got == ([] if name == reverted else wanted)
        assert ("paid" in str(turns(story, name))) == (name == "lost" != reverted)


def test_an_erased_sessions_usage_creates_nothing():
    story = Story()
    story.emit("items", ResponseMetered(key="k", status="completed", model=None, usage=Usage(), labels={"a": "b"}))
    with open_database() as database:
        before = database.total_changes
        apply(Store(database), story.records())
        assert database.total_changes == before


def test_a_diverted_session_finds_the_blobs_of_its_publishers(tmp_path):
    blobs, text = Blobs(tmp_path), "x" * 100_000
    message = json.loads(blobs.offload("chat", json.dumps({"text": text}).encode()))
    assert blobs.resolve(diverted_id("chat", {"tenant": "b"}), message["text"], pytest.fail) == text


@pytest.mark.parametrize("limit", [None, "chat"])
async def test_a_token_gets_its_own_diverted_session_and_never_the_others(limit):
    diverted = diverted_id("chat", {"tenant": "b"})
    chats = {"a": labelled_chat("chat", tenant="a"), "b": labelled_chat(diverted, tenant="b")}
    async with replica(access=Access(None, KEY)) as cache:
        for tenant, chat in chats.items():
            chat.play(user(f"said by {tenant}"))
            cache.read(chat)
        for tenant in "abc":
            headers = {"Authorization": f"Bearer {sign(KEY, limit, {'tenant': tenant}, 60)}"}
            for route in ("", "?session=chat", "/chat/history", "/chat/transcript"):
                body = await (await cache.client.get(f"/v1/sessions{route}", headers=headers)).text()
                assert [name for name in chats if f"said by {name}" in body] == [tenant] * (tenant in chats)
                assert ('"requested_id":"chat"' in body) == (tenant == "b" and "history" not in route)
            feed = await cache.follow(**headers)
            if tenant in chats:
                chats[tenant].start_turn()
                cache.read(chats[tenant])
                assert (await feed.next())["session"] == chats[tenant].session
            else:
                assert await feed.response.content.readany() == b"retry: 500\nid: start\n\n"
            feed.response.close()
