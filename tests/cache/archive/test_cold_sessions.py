"""One cache, and the one that replaces it."""

import asyncio
import json
import shutil
import time
from copy import deepcopy

import pytest

from itemfold.cache.archive import writer
from itemfold.cache.archive.rows import SessionRows
from itemfold.cache.database import size_bytes
from itemfold.cache.history import Histories
from itemfold.cache.retention import remove_old
from itemfold.errors import ItemfoldError
from itemfold.wire.session_ids import diverted_id
from tests.bench.home import write_home
from tests.cache.archive.replicas import unpacked
from tests.cache.live import exchange, labelled_chat
from tests.cache.stories import Story, call, judgement, output, texts
from tests.cache.test_going_on import ONE, TWO, by_injection, closed_after_two_turns
from tests.cli.support import run
from tests.support.deployment import itemfold
from tests.support.disk import files_with


def said(session, *lines, **labels):
    story = Story(session, epoch=f"epoch-{session}")
    if labels:
        story.label(**labels)
    story.says(*lines)
    return story


def branching():
    story = said("branching", "one", "two", tenant="a")
    story.add(output("call_1"), answers=story.add(call("call_1", id="fc_1")))
    story.branch("fork", "main", 3)
    story.says("aside", timeline="fork")
    story.retract(1)
    story.end_turn("turn-1")
    return story


async def test_a_new_cache_answers_as_the_old_one_did_and_loads_only_what_is_asked_for(topics, new_cache):
    chat, story = labelled_chat("chat", tenant="b"), branching()
    exchange(chat, "hello")
    diverted = said(diverted_id("branching", {"tenant": "b"}), "mine", tenant="b")
    topics.publish(chat, story, diverted, said("plain", "text"))
    old = await (await new_cache()).catch_up()
    topics.trim()

    for labels in (None, {"tenant": "a"}, {"tenant": "b"}):
        new = await (await new_cache()).catch_up()
        assert await new.get("/v1/sessions", labels) == await old.get("/v1/sessions", labels)
        assert (new.count("items"), new.count("identities"), new.count("activity")) == (0, 0, 0)
        assert await new.everything(labels) == await old.everything(labels)
    assert texts(await new.history("branching", labels={"tenant": "b"})) == ["mine"]
    assert await new.history("branching", timeline="fork") == await old.history("branching", timeline="fork")
    assert (await new.history("never"))["error"] == "unknown_session"


async def test_a_cold_session_is_found_by_a_public_id_and_by_a_thread(topics, new_cache):
    story = said("chat", "one", tenant="a")
    public_id = story.public("thread", "codex-thread")
    story.identities[-1].provider_thread_id = "codex-thread"
    topics.publish(story, said("other", "two"))
    cache = await (await new_cache()).catch_up()
    await cache.evict()

    assert (await cache.get(f"/v1/identities/{public_id}", {"tenant": "b"}))["error"] == "unknown_identity"
    assert cache.count("items") == 0
    assert (await cache.get(f"/v1/identities/{public_id}", {"tenant": "a"}))["provider_id"] == "codex-thread"
    await cache.evict()
    async with cache.archive.using(thread_id="codex-thread"):
        await cache.evict()
        assert cache.count("items") == 1


async def test_a_thread_is_restored_from_a_cold_session_and_from_a_new_cache(topics, new_cache, tmp_path):
    write_home(tmp_path / "home", 1, turns=2)
    (rollout,) = (tmp_path / "home").rglob("*.jsonl")
    assert run("fold", tmp_path / "home", "--out", tmp_path / "out").exit_code == 0
    topics.records = {name: (tmp_path / f"out/{name}.jsonl").read_bytes().splitlines() for name in topics.records}
    cache, thread = await (await new_cache()).catch_up(), rollout.stem[-36:]
    expected = await cache.get(f"/v1/threads/{thread}/rollouts")
    await cache.evict()
    topics.trim()

    assert (cache.count("rollout_chunks"), expected["reasons"]) == (0, [])
    last_turn = "--after-turn", expected["threads"][0]["folded_turn_id"]
    for index, each in enumerate([cache, await new_cache()]):
        url, home = str(each.client.make_url("")), tmp_path / f"worker-{index}"
        done = await asyncio.to_thread(
            itemfold,
            "restore",
            url,
            "--thread",
            thread,
            "--codex-home",
            home,
            *last_turn,
            env={"ITEMFOLD_TOKEN": "all"},
        )
        assert done.returncode == 0, done.stderr
        (restored,) = home.rglob("rollout-*")
        assert list(map(json.loads, restored.read_bytes().splitlines())) == list(
            map(json.loads, rollout.read_bytes().splitlines())
        )
        assert await each.get(f"/v1/threads/{thread}/rollouts") == expected


async def test_a_cold_session_that_names_no_thread_is_found_by_its_own_id(topics, new_cache):
    story = said("chat", "one")
    story.identities[-1].provider_thread_id = None
    topics.publish(story)
    await (await new_cache()).catch_up()

    assert (await (await new_cache()).get("/v1/threads/chat"))["session"] == "chat"


async def test_a_reader_that_waits_for_a_new_thread_of_a_cold_session_finds_it(topics, new_cache):
    topics.publish(story := said("chat", "one"))
    cache = await (await new_cache()).catch_up()
    await cache.evict()
    story.public("thread", "second")
    story.identities[-1].provider_thread_id = "second"
    topics.publish(story)
    asyncio.get_running_loop().call_later(0.1, cache.read)

    assert (await cache.get("/v1/threads/second", wait_ms=500))["session"] == "chat"


async def test_a_cold_session_can_be_read_in_the_background_without_loading_it(topics, new_cache):
    topics.publish(story := said("chat", "one"))
    cache = await (await new_cache()).catch_up()
    await cache.evict()
    story.says("two")
    topics.publish(story)
    cache.read()

    for _ in range(2):
        with cache.archive.opened("chat") as database:
            assert len(Histories(database).history("chat").items) == 2
    assert cache.count("items") == 0


async def test_every_row_belongs_to_a_session_and_is_restored_among_the_rows_of_others(topics, new_cache):
    chat = labelled_chat("chat", tenant="b")
    exchange(chat, "hello")
    topics.publish(chat, branching())
    (cache := await new_cache()).read()
    others = "name GLOB 'archive*' OR name IN ('offsets', 'barriers')"
    query = f"SELECT name FROM sqlite_master WHERE type = 'table' AND NOT ({others})"
    tables, rows = [name for (name,) in cache.database.execute(query)], SessionRows(cache.database)
    dumps = {session: list(rows.dump(session)) for session in ("branching", "chat")}

    for session in dumps:
        rows.delete(session)
    assert [(name, rows.values(name, "1", "chat"), cache.count(name)) for name in tables] == [
        (name, [], 0) for name in tables
    ]
    for dump in dumps.values():
        rows.restore(deepcopy(dump))
    assert {session: list(rows.dump(session)) for session in dumps} == dumps


async def test_the_database_shrinks_to_the_sessions_in_use(topics, new_cache):
    topics.publish(*(said(str(number), *["text" * 500] * 20) for number in range(40)))
    cache = await new_cache(idle_seconds=0)
    cache.read()
    full = size_bytes(cache.database)

    await cache.catch_up()

    assert size_bytes(cache.database) < full / 10


async def test_a_large_session_has_its_events_appended_and_is_whole_again_when_idle(
    topics, new_cache, archive, monkeypatch
):
    story = said("chat", "x" * writer.APPEND_FROM_BYTES)
    topics.publish(story)
    cache = await (await new_cache()).catch_up()
    (first,) = archive.glob("sessions/*/*")
    for text in "abc":
        public_id = story.says(text)[0].item_id
        topics.publish(story)
        await cache.catch_up()

    assert sorted(archive.glob("sessions/*/*"))[0] == first
    new = await new_cache()
    assert await new.get("/v1/sessions") == await cache.get("/v1/sessions")
    assert (await new.get(f"/v1/identities/{public_id}"))["session"] == "chat"
    assert await new.everything() == await cache.everything()
    await cache.evict()
    await cache.catch_up()
    await cache.evict()
    assert (len(list(archive.glob("sessions/*/*"))), cache.count("items")) == (1, 0)
    assert (await cache.get("/v1/sessions"))["sessions"][0]["items"] == 4


async def test_a_damaged_object_stops_only_its_session_which_can_still_be_erased(topics, new_cache, archive):
    topics.publish(story := said("chat", "one"))
    cache = await (await new_cache()).catch_up()
    await cache.evict()
    (stored,) = archive.glob("sessions/*/*")
    stored.write_bytes(stored.read_bytes()[:-6] + b"broken")
    story.says("two")
    topics.publish(story, said("other", "fine"))
    await cache.catch_up()

    assert (await cache.history())["error"] == "archive_unavailable"
    assert texts(await (await new_cache()).history("other")) == ["fine"]
    story.close("erased")
    topics.publish(story)
    await cache.catch_up()
    assert ((await cache.history())["error"], stored.exists()) == ("unknown_session", False)


async def test_missed_records_are_never_a_plain_404_until_the_loss_is_accepted(topics, new_cache):
    topics.publish(story := said("chat", "one"))
    cache = await (await new_cache()).catch_up()
    await cache.evict()
    story.says("lost")
    topics.publish(story, said("lost", "whole"))
    topics.trim()
    await cache.catch_up()

    for each in (cache, await new_cache()):
        assert (await each.get("/v1/sessions"))["sessions"][0]["reasons"] == ["events_lost"]
        assert judgement(await each.history()) == ("incomplete", "events_lost")
        assert (await each.history("lost"))["error"] == "events_lost"
        assert {"topic": "items", "partition": 0, "offset": 1} in (await each.get("/v1/archive"))["missed"]
    assert (await cache.get("/v1/archive", {"tenant": "a"}))["error"] == "forbidden"
    await (await cache.restart(forget_gaps=True)).catch_up()
    assert (await (await new_cache()).history("lost"))["error"] == "unknown_session"


@pytest.mark.parametrize("is_cold", [False, True])
async def test_a_closed_session_may_have_gone_on_in_missed_records(topics, new_cache, is_cold):
    topics.publish(chat := closed_after_two_turns())
    cache = await (await new_cache()).catch_up()
    if is_cold:
        await cache.evict()
    by_injection(*ONE, *TWO)(chat)
    topics.publish(chat)
    topics.trim()
    await cache.catch_up()

    async def verdicts(each):
        (summary,) = (await each.get("/v1/sessions"))["sessions"]
        return {judgement(summary), judgement(await each.history())}

    for each in (cache, await new_cache()):
        assert await verdicts(each) == {("incomplete", "events_lost")}
    await (await cache.restart(forget_gaps=True)).catch_up()
    for each in (cache, await new_cache()):
        assert await verdicts(each) == {("complete",)}


async def test_a_session_that_went_on_shows_the_same_turns_when_it_is_loaded_into_other_rows(topics, new_cache):
    topics.publish(older := said("older", "one"), chat := closed_after_two_turns())
    by_injection(*ONE, *TWO)(chat)
    topics.publish(chat)
    cache = await (await new_cache()).catch_up()
    before = (await cache.get("/v1/sessions/chat/changes"))["turns"]
    async with cache.archive.using(session="older"):
        await cache.evict()
    older.says("two", "three")
    topics.publish(older)
    await cache.catch_up()

    assert (await cache.get("/v1/sessions/chat/changes"))["turns"] == before


async def test_events_that_waited_for_a_cold_session_do_not_hide_a_later_loss(topics, new_cache):
    topics.publish(story := said("chat", "one"))
    cache = await (await new_cache()).catch_up()
    await cache.evict()
    story.says("two")
    topics.publish(story)
    cache.read()
    story.says("lost")
    topics.publish(story)
    topics.trim()
    cache.read()
    await cache.round()

    for each in (cache, await new_cache()):
        assert (texts(history := await each.history()), judgement(history)) == (
            ["one", "two"],
            ("incomplete", "events_lost"),
        )


async def test_a_database_with_cold_sessions_refuses_another_archive_and_takes_a_copy(
    topics, new_cache, archive, tmp_path
):
    topics.publish(said("chat", "one"))
    cache = await (await new_cache()).catch_up()
    cache.location = tmp_path / "second"
    await (await cache.restart()).catch_up()
    await cache.evict()
    cache.location = tmp_path / "third"

    with pytest.raises(ItemfoldError, match="another archive"):
        await cache.restart()
    shutil.copytree(tmp_path / "second", cache.location)
    assert texts(await (await cache.restart()).history()) == ["one"]


async def test_keep_days_removes_old_conversations_everywhere(topics, new_cache, archive):
    stories = {"old": 31, "recent": 29}
    for name, days in stories.items():
        story = said(name, f"{name} words")
        story.items[0].time_ms = int((time.time() - days * 86400) * 1000)
        topics.publish(story)
    topics.publish(said("undated", "text"))
    cache, other = await (await new_cache()).catch_up(), await new_cache()
    await other.history("old")
    await cache.evict()

    assert await remove_old(cache.archive, 30) == 1
    await cache.catch_up()

    for each in (cache, await other.catch_up(), await new_cache()):
        assert [summary["session"] for summary in (await each.get("/v1/sessions"))["sessions"]] == ["recent", "undated"]
    assert not files_with("old words", archive, read=unpacked)


@pytest.mark.parametrize("state", ["loaded", "cold", "cold with events"])
async def test_a_closed_session_may_have_gone_on_in_unreadable_records(topics, new_cache, state):
    topics.publish(story := said("chat", "one"))
    cache = await (await new_cache()).catch_up()
    story.close()
    topics.publish(story)
    if state == "cold":
        await cache.catch_up()
    if state != "loaded":
        await cache.evict()
    topics.records["items"].append("chat")
    await cache.catch_up()

    for each in (cache, await new_cache()):
        assert judgement(await each.history()) == ("incomplete", "events_lost")
        assert (await each.get("/v1/sessions"))["sessions"][0]["reasons"] == ["events_lost"]


async def test_what_was_lost_with_the_archive_is_never_unknown_or_complete(topics, new_cache, tmp_path):
    topics.publish(branching())
    for start in range(1, len(topics.records["items"]) + 1):
        topics.starts = {"items": start, "identities": start}
        cache = await (await new_cache(tmp_path / f"empty-{start}")).catch_up()
        for timeline in ("main", "fork"):
            answer = await cache.history("branching", timeline=timeline)
            assert answer.get("verdict") == "incomplete" or answer["error"] == "events_lost"
