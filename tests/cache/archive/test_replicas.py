"""Several caches on one archive, which lag, lose their disks and are killed."""

import asyncio
import itertools
import random
from contextlib import suppress

import pytest

from itemfold.blobs.backends import FolderBackend
from itemfold.cache.archive import residency, writer
from itemfold.wire.decoding import WITH_ACTIVITY
from itemfold.wire.events import ErasureScope
from tests.cache.archive.replicas import unpacked
from tests.cache.archive.test_cold_sessions import said
from tests.cache.stories import Story, judgement, texts
from tests.support.disk import files_with


class Killed(Exception):
    pass


class Faults:
    """Ends the process at a call to the archive, before it takes effect or after, and at all that follow."""

    def __init__(self, monkeypatch):
        self.left = None
        for name in ("create", "get", "written", "delete"):
            monkeypatch.setattr(FolderBackend, name, self._wrap(getattr(FolderBackend, name)))

    def _wrap(self, method):
        def call(*arguments):
            self._step()
            result = method(*arguments)
            self._step()
            return result

        return call

    def _step(self):
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                raise Killed

    async def kill_within(self, steps, cache):
        """Do a round, and return whether it was cut short."""
        self.left = steps
        with suppress(Killed):
            await cache.round()
        await asyncio.to_thread(cache.archive._pool.shutdown)
        was_killed, self.left = self.left < 0, None
        await cache.restart()
        return was_killed


@pytest.fixture
def faults(monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_ENTRIES", 4)
    monkeypatch.setattr("itemfold.cache.archive.objects.SESSION_FOLDERS", folders := ["sessions/00"] * 256)
    monkeypatch.setattr("itemfold.cache.archive.archive.SESSION_FOLDERS", folders[:1])
    return Faults(monkeypatch)


async def test_a_kill_at_each_step_of_a_commit_loses_nothing_and_leaves_nothing_erased(
    topics, new_cache, archive, faults
):
    kept, cache = said("kept"), await new_cache()
    for step in itertools.count():
        topics.publish(erased := said(f"erased-{step}", "my secret"))
        await cache.catch_up()
        kept.says(str(step))
        erased.close("erased")
        topics.publish(kept, erased)
        cache.read()

        was_killed = await faults.kill_within(step, cache)

        if step % 2:
            await cache.kill()
            cache = await new_cache()
        await cache.catch_up()
        history = await cache.history("kept")
        assert (texts(history), judgement(history)) == (list(map(str, range(step + 1))), ("complete",))
        assert not [text for text in ("my secret", "erased-") if files_with(text, archive, read=unpacked)]
        (in_use,) = cache.database.execute("SELECT names FROM archived WHERE session = 'kept'").fetchone()
        assert {path.name for path in archive.glob("sessions/*/*")} == set(in_use.split())
        if not was_killed:
            break
    assert step > 15


@pytest.mark.parametrize("seed", range(2))
async def test_replicas_that_lag_race_and_die_end_as_a_cache_that_never_did(
    topics, new_cache, archive, tmp_path, faults, monkeypatch, seed
):
    rng, names = random.Random(seed), itertools.count()
    for module in (writer, residency):
        monkeypatch.setattr(module, "APPEND_FROM_BYTES", 2500)
    stories, erased = {}, []
    caches = [await new_cache(), await new_cache()]

    def talk():
        session = f"s{rng.randrange(12)}"
        story = stories.setdefault(session, Story(session, f"e{next(names)}"))
        story.says(*[f"<{story.epoch}> {next(names)}"] * rng.randint(1, 4))
        if rng.random() < 0.1:
            story.retract(0)
        if rng.random() < 0.08:
            story.close("erased")
            erased.append(story.epoch)
            stories[session] = Story(f"{session}-{next(names)}", f"e{next(names)}")
        topics.publish(story)

    for _ in range(120):
        talk()
        cache = caches[index := rng.randrange(2)]
        cache.read(*([] if rng.random() < 0.6 else [[rng.choice(WITH_ACTIVITY)], 5]))
        match rng.randrange(12):
            case 0 | 1 | 2:
                await cache.round()
            case 3:
                for each in caches:
                    each.read()
                await asyncio.gather(*(each.round() for each in caches))
            case 4 | 5:
                await cache.evict()
            case 6 | 7:
                await cache.load_the_awaited()
            case 8:
                await faults.kill_within(rng.randrange(30), cache)
            case 9 if rng.random() < 0.3:
                await cache.kill()
                caches[index] = await new_cache()
    for cache in caches * 2:
        await cache.catch_up()
        await cache.load_the_awaited()

    expected = await (await (await new_cache(tmp_path / "own")).catch_up()).everything()
    topics.trim()
    await (new := await new_cache()).load_the_awaited()
    for cache in (*caches, new):
        assert await cache.everything() == expected
    assert erased
    assert not [epoch for epoch in erased if files_with(f"<{epoch}>", archive, read=unpacked)]


@pytest.mark.parametrize("is_restarted", [False, True])
async def test_a_replica_that_missed_an_erasure_neither_serves_nor_writes_the_session(
    topics, new_cache, archive, is_restarted
):
    topics.publish(story := said("chat", "my secret"))
    first, stale = await (await new_cache()).catch_up(), await new_cache()
    story.says("more of my secret")
    topics.publish(story, new := said("new", "my secret too"))
    stale.read()
    await stale.load_the_awaited()
    for each in (story, new):
        each.close("erased")
    topics.publish(story, new, said("later", "kept"))
    await first.catch_up()
    topics.trim()

    await (await stale.restart() if is_restarted else stale).catch_up()

    assert await stale.everything() == await first.everything()
    assert (await stale.history())["error"] == "unknown_session"
    assert not files_with("my secret", archive, read=unpacked)
    assert stale.archive.gaps == []


async def test_erasing_one_owner_of_a_cold_id_leaves_the_other(topics, new_cache, archive):
    first, second = Story("chat", "a").label(tenant="a"), Story("chat", "b").label(tenant="b")
    first.says("my secret")
    first.close()
    second.says("kept")
    topics.publish(first, second)
    cache = await (await new_cache()).catch_up()
    await cache.evict()
    (erasure := Story("chat", "erasure")).close("erased")
    erasure.items[0].only = erasure.identities[0].only = ErasureScope({"tenant": "a"}, [])
    topics.publish(erasure)
    cache.read()
    assert (await cache.get("/v1/archive"))["is_erasing"]

    await cache.catch_up()

    assert not (await cache.get("/v1/archive"))["is_erasing"]
    assert not files_with("my secret", archive, read=unpacked)
    assert texts(await (await new_cache()).history()) == ["kept"]


async def test_a_replica_that_read_what_another_missed_puts_it_in_the_archive(topics, new_cache):
    topics.publish(story := said("chat", "one"), erased := said("erased", "my secret"))
    quick = await (await new_cache()).catch_up()
    slow = await new_cache()
    story.says("two")
    erased.close("erased")
    topics.publish(story, erased, said("new", "whole"))
    quick.read()
    topics.trim()
    await slow.catch_up()

    for cache in (quick, slow, await new_cache()):
        await cache.catch_up()
        assert (texts(await cache.history()), texts(await cache.history("new"))) == (["one", "two"], ["whole"])
        assert "error" in await cache.history("erased")


async def test_a_database_that_joins_adds_what_the_archive_lacks_but_nothing_erased(topics, new_cache, tmp_path):
    topics.publish(story := said("chat", "one"), said("old", "only here"), erased := said("erased", "my secret"))
    old = await new_cache(tmp_path / "never written")
    old.read()
    await old.kill()
    topics.trim()
    story.says("two")
    erased.close("erased")
    topics.publish(story, erased, said("new", "words"))
    running = await (await new_cache()).catch_up()
    assert judgement(await running.history()) == ("incomplete", "sequence_gap")

    old.location = running.location
    await old.start()
    assert "error" in await old.history("erased")

    for cache in (await old.catch_up(), await running.catch_up(), await new_cache()):
        assert (texts(history := await cache.history()), judgement(history)) == (["one", "two"], ("complete",))
        assert {each["session"] for each in (await cache.get("/v1/sessions"))["sessions"]} == {"chat", "old", "new"}
