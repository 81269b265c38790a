"""A session that has closed: what is still read of it, and how it goes on."""

import json
import random

import pytest

from itemfold import Settings
from itemfold.cache.history import Histories
from itemfold.cache.http.access import Access
from itemfold.cache.loading import loaded
from itemfold.wire.decoding import WITH_ACTIVITY
from tests.analytics.support import recording
from tests.cache.live import replica
from tests.cache.stories import assistant, judgement, texts, user
from tests.cache.test_tenants import KEY, signed
from tests.cli.support import run
from tests.core.chat import USAGE, Chat

A, B = {"tenant": "a"}, {"tenant": "b"}
ONE, TWO, THREE = ([user(f"{n}?"), assistant(f"{n}!")] for n in "123")
PAST = ["1?", "1!", "2?", "2!"]
WHOLE = [*PAST, "3?", "3!"]


def converse(chat, items):
    chat.start_turn(*items)
    chat.end_response(usage=USAGE)
    chat.end_turn()


def backfill(chat, *turns):
    """Tell turns as a rollout does."""
    for number, items in enumerate(turns, 1):
        turn, after = f"turn-{number}", f"turn-{number - 1}" if number > 1 else ""
        messages = [("turn/started", {"turn": {"id": turn}}, {"after": after})]
        for index, item in enumerate(items):
            messages.append(("rawResponseItem/completed", {"turnId": turn, "item": item}, {"index": index}))
        end = {"index": len(items)}
        messages.append(("rawResponse/completed", {"turnId": turn, "usage": USAGE}, end))
        messages.append(("turn/completed", {"turn": {"id": turn, "status": "completed"}}, end | {"response": 1}))
        for method, params, place in messages:
            rollout = {"by": "backfill", "turn": turn, **place}
            chat.fold({"method": method, "params": {"threadId": chat.thread, **params}, "rollout": rollout})


def closed_after_two_turns(*arguments, **headers):
    chat = Chat(*arguments, restoring=False)
    chat.headers = headers
    converse(chat, ONE)
    converse(chat, TWO)
    chat.harness("sessionClosed")
    return chat


@pytest.fixture
def closed():
    return closed_after_two_turns()


async def read(served, chat, route="history", **query):
    served.read(chat)
    return await served.get(f"/v1/sessions/chat/{route}", **query)


def shown(transcript):
    return [(turn["turn_id"], entry["item"]["id"]) for turn in transcript["turns"] for entry in turn["entries"]]


def by_injection(*items):
    def go_on(chat):
        chat.new_thread()
        chat.inject(*items)
        chat.echo(*items)
        converse(chat, THREE)

    return go_on


async def test_a_closed_session_is_listed_and_read(served, closed):
    history, (summary,) = await read(served, closed), (await served.get("/v1/sessions"))["sessions"]
    assert (texts(history), judgement(history)) == (PAST, ("complete",))
    assert (summary["closed"], summary["tokens"], summary["first_prompt"]) == ("closed", 30, "1?")
    assert len(shown(await read(served, closed, "transcript"))) == 4


@pytest.mark.parametrize(
    "go_on",
    [by_injection(*ONE, *TWO), by_injection(*TWO), by_injection(), lambda chat: backfill(chat, ONE, TWO, THREE)],
    ids=["injection", "trimmed injection", "unrelated thread", "backfill"],
)
async def test_one_that_goes_on_is_one_conversation_whose_past_keeps_its_ids(served, closed, go_on):
    before = shown(await read(served, closed, "transcript"))
    go_on(closed)

    history, after = await read(served, closed), shown(await read(served, closed, "transcript"))
    assert (texts(history), judgement(history)) == (WHOLE, ("complete",))
    assert (after[:4], len(after)) == (before, 6)
    assert (await served.get(f"/v1/identities/{before[0][1]}"))["session"] == "chat"
    (summary,) = (await served.get("/v1/sessions"))["sessions"]
    assert (summary["closed"], summary["tokens"], summary["items"], len(summary["epochs"])) == (None, 45, 6, 2)


async def test_the_same_words_in_a_new_turn_are_no_repeat(served, closed):
    closed.new_thread()
    converse(closed, ONE)
    assert texts(await read(served, closed)) == [*PAST, "1?", "1!"]


async def test_a_backfill_of_a_part_hides_nothing(served, closed):
    backfill(closed, ONE)
    history = await read(served, closed)
    assert (texts(history), judgement(history)) == (PAST, ("complete",))


async def test_one_that_goes_on_from_an_old_copy_is_incomplete_until_it_is_replaced(served, closed):
    by_injection(*ONE)(closed)
    history = await read(served, closed)
    assert (texts(history), judgement(history)) == (["1?", "1!", "3?", "3!"], ("incomplete", "diverged_after_close"))
    assert len(shown(await read(served, closed, "transcript"))) == 6

    closed.harness("historyReplaced", items=THREE)
    history = await read(served, closed)
    assert (texts(history), judgement(history)) == (["3?", "3!"], ("complete",))


async def test_the_rollout_of_a_thread_that_was_rebuilt_since_takes_none_of_its_turns_away(served):
    chat = Chat(restoring=False)
    converse(chat, ONE)
    first = chat.thread
    chat.new_thread()
    chat.inject(*ONE)
    chat.echo(*ONE)
    converse(chat, TWO)
    chat.harness("sessionClosed")
    chat.fold({"method": "turn/started", "params": {"threadId": chat.thread, "turn": {"id": "t"}}, "emittedAtMs": 2})
    converse(chat, THREE)
    chat.thread, chat.headers = first, {"connection": f"rollout:{first}"}
    started = {"method": "thread/started", "params": {"thread": {"id": first}}, "rollout": {"by": "backfill"}}
    chat.fold(started | {"emittedAtMs": 1})
    backfill(chat, ONE)
    assert (chat.of("timeline.started", "reason"), texts(await read(served, chat))) == (["superseded"], WHOLE)


async def test_a_turn_from_before_the_close_can_be_taken_back(served, closed):
    backfill(closed, ONE, TWO)
    closed.reply(closed.request("thread/revert", beforeTurnId="turn-2"))
    history = await read(served, closed)
    assert (texts(history), judgement(history)) == (["1?", "1!"], ("complete",))
    assert len(shown(await read(served, closed, "transcript"))) == 2


@pytest.mark.parametrize(
    ("go_on", "verdict"),
    [(by_injection(*ONE), "incomplete"), (lambda chat: backfill(chat, ONE, TWO, THREE), "complete")],
)
async def test_a_gap_outlasts_the_close_until_a_rollout_fills_it(served, go_on, verdict):
    chat = Chat(restoring=False)
    converse(chat, ONE)
    chat.start_turn()
    chat.show("agentMessage", "m", text="2!")
    chat.end_turn()
    chat.harness("sessionClosed")
    go_on(chat)
    assert (await read(served, chat))["verdict"] == verdict


class Tapped(Chat):
    """Each record names the one before it."""

    sent = 0

    def fold(self, value, **fields):
        chain = {"connection": "tap", "sequence": self.sent, "previous": str(self.sent - 1) if self.sent else "none"}
        self.sent += 1
        return super().fold(value, **chain | fields)

    def close_from_elsewhere(self):
        super().fold({"method": "harness/sessionClosed"})


@pytest.mark.parametrize("lost", [None, "before", "after"])
async def test_a_server_that_just_goes_on_has_a_whole_history_unless_a_record_is_lost(served, lost):
    chat = Tapped()
    chat.new_thread()
    converse(chat, ONE)
    chat.close_from_elsewhere()
    chat.sent += lost == "before"
    converse(chat, TWO)
    chat.sent += lost == "after"
    converse(chat, THREE)
    history = await read(served, chat)
    assert (texts(history), "records_missing" in history["reasons"]) == (WHOLE, bool(lost))
    assert history["verdict"] == ("incomplete" if lost else "complete")


async def test_a_record_that_is_lost_just_before_the_close_shows(served):
    chat = Tapped()
    chat.new_thread()
    converse(chat, ONE)
    chat.sent += 1
    chat.harness("sessionClosed")
    assert judgement(await read(served, chat)) == ("incomplete", "records_missing")


async def test_a_rollout_restarts_an_epoch_that_began_in_the_middle(served):
    chat = Tapped()
    chat.sent = 9
    chat.turn = "turn-2"
    chat.raw(TWO[1])
    assert judgement(await read(served, chat))[:2] == ("incomplete", "records_missing")

    started = {"method": "thread/started", "params": {"thread": {"id": chat.thread}}, "rollout": {"by": "catch_up"}}
    chat.fold(started)
    backfill(chat, ONE, TWO)
    history = await read(served, chat)
    assert (texts(history), judgement(history)) == (PAST, ("complete",))
    assert chat.of("session.closed", "reason") == ["restarted"] * 2


async def test_the_branches_of_an_earlier_epoch_stay_readable(served):
    chat = Chat(restoring=False)
    converse(chat, ONE)
    chat.new_thread(parentThreadId="thread-1")
    converse(chat, TWO)
    chat.harness("sessionClosed")
    by_injection(*ONE)(chat)

    (branch,) = chat.of("timeline.started", "timeline")
    assert texts(await read(served, chat, timeline=branch)) == ["2?", "2!"]
    assert [turn["timeline"] for turn in (await read(served, chat, "transcript"))["turns"]] == ["main", branch, "main"]


async def test_a_gap_in_a_later_epoch_may_have_had_turns_of_an_earlier_branch(served):
    chat = Chat(restoring=False)
    converse(chat, ONE)
    chat.new_thread(parentThreadId="thread-1")
    converse(chat, TWO)
    chat.harness("sessionClosed")
    served.read(chat)
    (branch,), seen = chat.of("timeline.started", "timeline"), len(chat.emitted)
    converse(chat, [user("lost")])
    lost = len(chat.emitted)
    by_injection(*ONE)(chat)
    served.take([pair for pair in chat.emitted[lost:] if pair[0] == "items"])
    served.take([pair for pair in chat.emitted[seen:] if pair[0] == "identities"])

    history = await served.get("/v1/sessions/chat/history", timeline=branch)
    assert (texts(history), judgement(history)) == (["2?", "2!"], ("incomplete", "sequence_gap"))


def test_however_the_topics_interleave(closed):
    for _ in range(2):
        backfill(closed, ONE, TWO, THREE)
        closed.harness("sessionClosed")
    for seed in range(20):
        logs = {topic: [pair for pair in closed.emitted if pair[0] == topic] for topic in WITH_ACTIVITY}
        order = [topic for topic, log in logs.items() for _ in log]
        random.Random(seed).shuffle(order)
        with loaded(logs[topic].pop(0) for topic in order) as database:
            history = Histories(database).history("chat")
        assert (history.items, history.verdict) == (ONE + TWO + THREE, "complete"), seed


def test_from_files(closed, tmp_path):
    by_injection(*ONE, *TWO)(closed)
    closed.harness("sessionClosed")
    assert run("fold", recording(tmp_path / "tapped.jsonl", closed), "--out", tmp_path / "out").exit_code == 0
    history, transcript = (
        json.loads(run(command, tmp_path / "out", "--session", "chat").stdout) for command in ("history", "transcript")
    )
    assert (texts(history), history["verdict"], len(transcript["turns"])) == (WHOLE, "complete", 3)


@pytest.fixture
async def cache(tmp_path):
    async with replica(tmp_path, Access("sesame", KEY)) as running:
        yield running


async def ask(cache, path, **claims):
    headers = signed(**claims) if claims else {"Authorization": "Bearer sesame"}
    return await (await cache.client.get(path, headers=headers)).json()


@pytest.mark.parametrize("newcomer", [B, {"org": "b"}, None])
async def test_another_owner_who_takes_the_id_neither_sees_nor_continues_nor_hides_it(cache, newcomer):
    chat, path = closed_after_two_turns(labels=A), "/v1/sessions/chat/history"
    first = chat.of("item.added")[0]
    chat.headers = {"labels": newcomer}
    chat.new_thread()
    converse(chat, [user("mine")])
    chat.harness("historyReplaced", items=[user("mine")])
    cache.read(chat)

    assert (await ask(cache, path, session="chat"))["error"] == "unknown_session"
    for claims in ({"labels": newcomer}, {"labels": newcomer, "session": "chat"}) if newcomer else ():
        assert texts(await ask(cache, path, **claims)) == ["mine"]
        assert "1?" not in str(
            [await ask(cache, each, **claims) for each in ("/v1/sessions", path[:-7] + "transcript")]
        )
        assert "error" in await ask(cache, f"{path}?epoch={first['epoch']}", **claims)
        assert "error" in await ask(cache, f"/v1/identities/{first['item_id']}", **claims)
    assert texts(await ask(cache, path, labels=A)) == texts(await ask(cache, f"{path}?epoch={first['epoch']}")) == PAST
    restored = str(await ask(cache, "/v1/threads/thread-1/rollouts"))
    assert ("1?" in restored, "mine" in restored) == (True, False)
    assert sorted(each["items"] for each in (await ask(cache, "/v1/sessions"))["sessions"]) == [1, 4]

    chat.headers = {"labels": A}
    by_injection(*ONE, *TWO)(chat)
    cache.read(chat)
    history = await ask(cache, path, labels=A, session="chat")
    assert (texts(history), judgement(history), texts(await ask(cache, path))) == (WHOLE, ("complete",), ["mine"])
    assert len((await ask(cache, "/v1/sessions", labels=A))["sessions"]) == 1


@pytest.mark.parametrize(("newcomer", "by_request"), [(B, True), (B, False), ({"env": "e"}, False), (None, False)])
async def test_another_owner_who_erases_its_own_leaves_the_first_ones(cache, newcomer, by_request):
    chat = closed_after_two_turns(Settings(erase_with_last_thread=True), labels=(own := A | {"env": "e"}))
    chat.headers = {"labels": newcomer}
    chat.new_thread()
    converse(chat, [user("mine")])
    chat.harness("sessionErased") if by_request else chat.notify("thread/deleted")
    converse(chat, [user("refused")])
    chat.headers = {"labels": own}
    by_injection(*ONE, *TWO)(chat)
    cache.read(chat)
    assert texts(await ask(cache, "/v1/sessions/chat/history")) == WHOLE
    assert [len(each["epochs"]) for each in (await ask(cache, "/v1/sessions"))["sessions"]] == [2]


async def test_a_token_that_opens_only_the_past_is_told_that_it_went_on(cache):
    chat = Chat(restoring=False)
    chat.headers = {"labels": A}
    converse(chat, ONE)
    chat.harness("labels", labels={"user": "ann"})
    chat.harness("sessionClosed")

    async def reasons():
        cache.read(chat)
        paths = "/v1/sessions/chat/history", "/v1/sessions", "/v1/sessions/chat/changes"
        history, page, changes = [await ask(cache, path, labels={"user": "ann"}) for path in paths]
        assert texts(history) == ["1?", "1!"]
        return [each["reasons"] for each in (history, *page["sessions"], *changes["head"]["timelines"])]

    assert await reasons() == [[]] * 3
    by_injection(*ONE)(chat)
    assert await reasons() == [["continued_out_of_scope"]] * 3
