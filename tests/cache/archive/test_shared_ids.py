"""A token with only a session id, when a second owner asks for that id."""

import pytest

from itemfold.cache.retention import remove_old
from itemfold.wire.session_ids import diverted_id
from tests.cache.stories import assistant, texts, user
from tests.cache.test_going_on import ONE, TWO, A, B, by_injection, closed_after_two_turns, converse
from tests.cache.test_tenants import GUARDED
from tests.core.chat import Chat


def begun(labels):
    chat = Chat(restoring=False)
    chat.headers = {"labels": labels, "timestamp_ms": 1000}
    converse(chat, ONE)
    return chat


def taken_by(labels, chat):
    chat.headers = {"labels": labels}
    chat.new_thread()
    converse(chat, [user("mine"), assistant("yours")])


async def opened(cache, chat):
    """What a token for the id gets of any conversation, on the routes that answer at once."""
    found = [(await cache.get("/v1/sessions", token_for="chat", search=text))["sessions"] for text in ("", "a")]
    for route in (route for route in GUARDED if "{" in route and not route.endswith(("activity", "ag-ui"))):
        for event, thread in zip(chat.of("item.added")[::2], ("thread-1", chat.thread), strict=False):
            path = route.format(id=event["session"], public_id=event["item_id"], thread_id=thread)
            found.append(None if "error" in (answer := await cache.get(path, token_for="chat")) else answer)
    return list(filter(None, found))


@pytest.mark.parametrize(("first", "second"), [(A, B), (None, B), (A, None)], ids=str)
@pytest.mark.parametrize("has_closed", [False, True], ids=["diverted", "in turn"])
async def test_it_opens_neither_owners_conversation_also_from_the_archive(topics, new_cache, first, second, has_closed):
    topics.publish(chat := begun(first))
    cache = await (await new_cache()).catch_up()
    assert len(await opened(cache, chat)) == 8
    await cache.evict()
    if has_closed:
        chat.harness("sessionClosed")
    taken_by(second, chat)
    topics.publish(chat)
    cache.read()  # The second owner's events wait for the cold session.

    assert await opened(cache, chat) == []
    await cache.catch_up()
    topics.trim()
    assert await opened(new := await new_cache(), chat) == []
    for labels, said in ((first, "1?"), (second, "mine")):
        if labels:
            assert texts(await new.history(labels=labels, token_for="chat"))[0] == said


@pytest.mark.parametrize("labels", [A, None], ids=str)
async def test_it_opens_one_owners_conversation_through_a_close(topics, new_cache, labels):
    topics.publish(chat := closed_after_two_turns(labels=labels))
    cache = await (await new_cache()).catch_up()
    by_injection(*ONE, *TWO)(chat)
    topics.publish(chat)
    for topic, count in (("identities", 4), ("activity", 4), ("items", 6)):
        cache.read([topic])
        assert len((await cache.history(token_for="chat"))["items"]) == count


async def test_a_diverted_sessions_own_id_has_one_owner(topics, new_cache):
    taken_by(B, chat := begun(A))
    topics.publish(chat)
    cache, own = await (await new_cache()).catch_up(), diverted_id("chat", B)
    assert texts(await cache.history(own, token_for=own)) == ["mine", "yours"]


@pytest.mark.parametrize("erased", ["first", "second"])
async def test_an_owner_that_was_erased_still_counts(topics, new_cache, erased):
    chat = begun(A)
    if erased == "first":
        chat.harness("sessionErased")
    taken_by(B, chat)
    if erased == "second":
        chat.harness("sessionErased")
    topics.publish(chat)
    cache = await (await new_cache()).catch_up()
    topics.trim()

    for each in (cache, await new_cache()):
        assert len((await each.get("/v1/sessions"))["sessions"]) == 1
        assert await opened(each, chat) == []


@pytest.mark.parametrize(("first", "second"), [(A, A), (None, None), (A, B), (None, B), (A, None)], ids=str)
async def test_an_owner_that_expired_still_counts_and_can_come_back(topics, new_cache, first, second):
    (chat := begun(first)).harness("sessionClosed")
    topics.publish(chat)
    cache = await (await new_cache()).catch_up()
    assert await remove_old(cache.archive, 30) == 1
    taken_by(second, chat)
    topics.publish(chat)
    await cache.catch_up()
    topics.trim()

    for each in (cache, await new_cache()):
        assert ("items" in await each.history(token_for="chat")) == (first == second)
