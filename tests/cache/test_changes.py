"""A copy that is kept by `changes` equals the transcript."""

import pytest

from itemfold.blobs.store import Blobs
from tests.cache.live import exchange, labelled_chat, replica, say_in_pieces
from tests.cache.stories import Story, assistant, judgement, user
from tests.cache.test_erasing import say_at_length

PATH = "/v1/sessions/chat/changes"


class Copy:
    def __init__(self):
        self.cursor, self.head, self.turns = "", None, []

    async def catch_up(self, cache, chat):
        whole, changes = await cache.transcript(chat), await cache.get(PATH, after=self.cursor)
        if "error" in whole:
            assert changes == whole
            return changes
        self.cursor, self.head = changes["cursor"], changes.get("head", self.head)
        if "turns" in changes:
            kept, turns = changes.get("kept_turns", 0), [dict(turn) for turn in changes["turns"]]
            if entries := changes.get("kept_entries"):
                turns[0]["entries"] = self.turns[kept]["entries"][:entries] + turns[0]["entries"]
            self.turns[kept:] = turns
        assert self.turns == [turn for turn in whole["turns"] if turn["timeline"] == "main"]
        assert self.head == whole | {"turns": [], "cursor": None}
        return changes


async def test_a_copy_follows_every_record_from_either_replica():
    story, chat, copy = labelled_chat("chat"), labelled_chat("chat"), Copy()
    main = story.new_thread(model="gpt-5.1")
    first = story.play(user("one"), assistant("1"))
    exchange(story, "two")
    story.start_turn(user("three"))
    say_in_pieces(story, "a", "Th", "ree")
    story.end_response("r", {"inputTokens": 3, "outputTokens": 2, "totalTokens": 5})
    story.end_turn("interrupted")
    story.new_thread(forkedFromId=main)
    exchange(story, "aside")
    story.thread = main
    story.raw(assistant("late"), turn=first)
    story.reply(story.request("thread/rollback", numTurns=1))
    story.start_turn(user("four"))
    story.harness("sessionClosed")
    story.play(user("five"))
    async with replica() as one, replica() as other:
        for number, record in enumerate(story.records[1:]):
            chat.fold(record.value)
            await copy.catch_up((one, other)[number % 2], chat)
    assert len(copy.turns) >= 4


async def test_a_fragment_sends_only_its_own_entry(tmp_path):
    chat, copy = labelled_chat("chat"), Copy()
    for number in range(5):
        exchange(chat, f"question {number}")
    chat.start_turn()
    chat.show("agentMessage", "early", text="done")
    say_in_pieces(chat, "a", "So")
    async with replica(tmp_path) as cache:
        await copy.catch_up(cache, chat)
        say_in_pieces(chat, "a", " far")
        changes = await copy.catch_up(cache, chat)
        assert "head" not in changes
        assert [entry["item"]["text"] for turn in changes["turns"] for entry in turn["entries"]] == ["So far"]


@pytest.mark.parametrize("after", ["?", "e30=", "WyIiLCIiLC0xXQ==", "é"])
async def test_a_cursor_that_is_not_one_is_refused(after):
    async with replica() as cache:
        assert (await cache.get(PATH, after=after))["error"] == "bad_request"


@pytest.mark.parametrize("reason", ["cache_behind", "missing_blob"])
async def test_a_transcript_has_the_verdict_of_its_history(tmp_path, reason):
    blobs, story = Blobs(tmp_path / "blobs"), Story()
    say_at_length(story, blobs, "a")

    async def verdicts(cache, after=""):
        history, transcript = [await cache.get(f"/v1/sessions/chat/{route}") for route in ("history", "transcript")]
        changes = await cache.get(PATH, after=after)
        found = history, *transcript["timelines"], *changes["head"]["timelines"]
        return {judgement(each) for each in found}, changes["cursor"]

    async with replica(blobs=blobs) as cache:
        cache.take(story.records())
        found, cursor = await verdicts(cache)
        assert found == {("complete",)}
        if reason == "cache_behind":
            cache.lag.problem = "cut off from Kafka"
        else:
            say_at_length(story, Blobs(tmp_path / "elsewhere"), "b")
            cache.take(story.records())
        assert (await verdicts(cache, cursor))[0] == {("incomplete", reason)}
