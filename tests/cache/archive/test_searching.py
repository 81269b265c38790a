"""Searching sessions that only the archive has."""

import asyncio
import time
from contextlib import closing

from itemfold.cache.retention import remove_old
from itemfold.cache.search.index import SearchIndex
from tests.cache.test_search import said


async def search(cache, text, labels=None):
    async with asyncio.timeout(30):
        while "indexing" in (page := await cache.get("/v1/sessions", labels, search=text)):
            pass
    return page["sessions"]


async def indexed(cache):
    """The sessions whose text the index has, once the cache says that nothing is left to erase."""
    assert not (await cache.get("/v1/archive"))["is_erasing"]
    with closing(SearchIndex(cache.state_dir)) as index:
        return sorted(epoch.session for key, _ in list(index.versions()) for epoch in index.text_of(key))


async def test_a_new_cache_finds_what_the_old_one_did_and_loads_nothing(topics, new_cache):
    topics.publish(*(stories := [said(name, f"北京 of {name}", tenant=name) for name in ("one", "two")]))
    old = await (await new_cache()).catch_up()
    before = await search(old, "北京")
    await old.evict()
    topics.trim()
    new = await new_cache()

    assert [summary["hits"][0]["snippet"] for summary in before] == ["北京 of two", "北京 of one"]
    for cache in (old, new):
        assert (await search(cache, "北京"), cache.count("items")) == (before, 0)
        assert await search(cache, "北京", {"tenant": "one"}) == before[1:]
    stories[0].says("walrus")
    topics.publish(*stories)
    for cache in (old, new):
        await (await cache.catch_up()).load_the_awaited()
        assert [summary["session"] for summary in await search(cache, "walrus 北京")] == ["one"]


async def test_while_the_archive_is_away_a_search_says_what_it_lacks(topics, new_cache, archive):
    topics.publish(said("chat", "walrus"))
    await (await new_cache()).catch_up()
    cache = await new_cache()
    (archive / "sessions").rename(archive / "away")
    assert await cache.get("/v1/sessions", search="walrus") == {"sessions": [], "next": None, "indexing": 1}
    (archive / "away").rename(archive / "sessions")
    assert len(await search(cache, "walrus")) == 1


async def test_erasure_and_retention_reach_every_index_even_that_of_a_cache_that_was_away(topics, new_cache):
    now = int(time.time() * 1000)
    erased, *others = said("erased", "walrus", ms=now), said("kept", "walrus", ms=now), said("old", "walrus")
    topics.publish(erased, *others)
    cache = await (await new_cache()).catch_up()
    away = await new_cache()
    for each in (cache, away):
        assert len(await search(each, "walrus")) == 3
    await away.kill()
    await cache.evict()

    erased.close("erased")
    topics.publish(erased)
    await cache.catch_up()
    await remove_old(cache.archive, 30)
    await cache.catch_up()
    topics.trim()

    for each in (cache, await away.start(), await new_cache()):
        assert [summary["session"] for summary in await search(await each.catch_up(), "walrus")] == ["kept"]
        assert await indexed(each) == ["kept"]
