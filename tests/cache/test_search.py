"""Searching what was said."""

import asyncio
import json
import random
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from itemfold.blobs.store import Blobs
from itemfold.cache.http.access import Access
from itemfold.cache.http.tokens import sign
from itemfold.cache.search.index import FILE_NAME, SearchIndex
from itemfold.cache.search.words import Query, checksums, text_tokens
from itemfold.cache.store import Store
from itemfold.wire.references import LONG
from tests.cache.live import exchange, labelled_chat, replica
from tests.cache.stories import Story, apply, assistant, call, output, user
from tests.cache.test_erasing import end
from tests.cli.support import run

RECORDINGS = Path(__file__).parents[1] / "recordings"
KEY = "k" * 32


def said(session, *texts, ms=1, **labels):
    story = Story(session, f"epoch of {session}")
    if labels:
        story.label(**labels)
    for event in story.says("Hello", *texts, turn="turn"):
        event.time_ms = ms
    return story


def take(served, *stories):
    served.take([record for story in stories for record in story.records()])


async def page(served, search, token=None, **query):
    """The answer, once nothing is left to index."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with asyncio.timeout(30):
        while True:
            response = await served.client.get("/v1/sessions", params={"search": search, **query}, headers=headers)
            if "indexing" not in (answer := await response.json()):
                return answer


async def found(served, search, **query):
    return [summary["session"] for summary in (await page(served, search, **query))["sessions"]]


async def hits(served, search):
    return [hit for summary in (await page(served, search))["sessions"] for hit in summary["hits"]]


async def test_a_hit_says_where_a_prompt_an_answer_a_command_or_a_file_has_the_word(served):
    story = said("chat")
    story.branch("helper", "main", None, reason="sub_agent")
    script = r'await tools.exec_command({cmd: "cd lib\nrsync a b"})'
    patch = "*** Begin Patch\n*** Add File: docs/giraffe_notes.md\n+unsearched\n*** End Patch"
    items = {
        "okapi": ("prompt", user("Ask " * 100 + "the Okapi,\nplease")),
        "zebra": ("answer", assistant("A zebra.")),
        "kubectl": ("command", call("a", json.dumps({"cmd": "kubectl get pods"}), name="exec_command")),
        "giraffe_notes.md": ("file", call("b", None, type="custom_tool_call", name="apply_patch", input=patch)),
        "rsync": ("call", call("c", None, type="custom_tool_call", name="exec", input=script)),
        "lisbon": ("call", call("d", json.dumps({"city": "to\nLisbon"}))),
    }
    added = {word: story.add(item, turn=f"turn {word}") for word, (_, item) in items.items()}
    story.add(output("a", "unsearched"), answers=added["kubectl"])
    story.add(assistant("A tapir."), timeline="helper", turn="its turn")
    take(served, story)

    for word, event in added.items():
        (hit,) = await hits(served, word)
        assert (hit["kind"], hit["turn_id"]) == (items[word][0], event.turn_id)
        assert (hit["item_id"], hit["match"].lower()) == (event.call_id or event.item_id, word)
    assert (await hits(served, "okapi"))[0]["snippet"] == "…" + "Ask " * 14 + "the Okapi, please"
    assert [hit["timeline"] for hit in await hits(served, "tapir")] == ["helper"]
    assert [len(await hits(served, text)) for text in ("zebra tapir", "zebra lion", "zebr", "unsearched")] == [
        2,
        0,
        0,
        0,
    ]


async def test_what_only_activity_has_is_found_under_the_transcripts_ids(served):
    chat = labelled_chat("chat", tenant="a")
    exchange(chat, "first")
    chat.start_turn()
    command = chat.show("commandExecution", "c", command="terraform apply")
    chat.show("fileChange", "f", changes=[{"path": "/srv/main.tf", "diff": "+x"}])
    turn = (await served.transcript(chat))["turns"][-1]["turn_id"]
    assert [(hit["turn_id"], hit["item_id"]) for hit in await hits(served, "terraform")] == [(turn, command)]
    assert [hit["snippet"] for hit in await hits(served, "main.tf")] == ["/srv/main.tf"]


@pytest.mark.parametrize(
    ("text", "matching", "others"),
    [
        ("我们明天去北京看猫。", ["猫", "北京", "明天去北京", "北京 猫"], ["京北", "狗", "明北"]),
        ("東京でデータベースをPythonで作る", ["東京", "ﾃﾞｰﾀ", "python", "をPythonで", "作"], ["京都", "テータ", "pyth"]),
        ("Die Straße zum Café", ["STRASSE", "cafe", "Cafe\u0301"], ["caf"]),
        ("ฉันชอบแมว 서울에서 हिन्दी भाषा 🚀", ["แมว", "서울", "हिन्दी", "🚀"], ["हिन", "부산"]),
        ('say "NEAR" a\0b OR x* in src/app.py', ['"near', "a\0b", "OR", "x*", "app.py"], ["a AND b", "py/app", "sa*"]),
    ],
)
async def test_words_are_found_in_any_script_and_a_query_is_only_text(served, text, matching, others):
    take(served, said("0", text))
    assert [query for query in matching + others if await hits(served, query)] == matching


async def test_a_snippet_is_cut_from_the_text_as_it_was_written(served):
    take(served, said("0", "ﬁße\u0301 " * 2000 + "Große \uff34üren und mehr"))
    assert [hit["match"] for word in ("grosse", "turen") for hit in await hits(served, word)] == ["Große", "\uff34üren"]


async def test_no_query_is_an_error(served):
    take(served, said("0", long := " ".join(f"w{number}" for number in range(3000))))
    for query in ['"', "'", "\0", "*", "(", "^-:{}", "%", "\\", "\ufffd", "\u0301", "z" * 20_000, long + " more"]:
        assert await found(served, query) == []
    assert await found(served, long) == ["0"]


def test_the_index_is_asked_for_nothing_that_a_matching_text_lacks():
    rng, matches = random.Random(0), 0
    for _ in range(20_000):
        text = "".join(rng.choices("ab1_ .東京éßि\u0301ﾃﾞ", k=8))
        query = Query(text[rng.randrange(4) : rng.randrange(4, 9)])
        if query.terms and len(query.find(text)) == len(query.terms):
            asked = query.expression([]).partition(" OR ")[2].strip("()").split()
            assert set(asked) <= set(checksums(text_tokens(text)).split()), text
            matches += 1
    assert matches > 1000


@pytest.mark.parametrize("looked_up", [0, 10])
async def test_part_of_an_id_or_a_label_matches_even_before_it_is_indexed(served, monkeypatch, looked_up):
    monkeypatch.setattr("itemfold.cache.search.finding._MOST_LOOKED_UP", looked_up)
    take(served, said("order-4711", tenant="Acme Ltd"), said("other"))
    with monkeypatch.context() as patch:
        patch.setattr("itemfold.cache.search.indexer.Indexer._start", lambda *_: set())
        for part in ("R-47", "me l"):
            early = await served.get("/v1/sessions", search=part)
            assert ([summary["session"] for summary in early["sessions"]], early["indexing"]) == (["order-4711"], 2)
    for part in ("7", "-4", "R-47", "me l"):
        assert [(each["session"], each["hits"]) for each in (await page(served, part))["sessions"]] == [
            ("order-4711", [])
        ]
    assert await found(served, "ell") == ["other", "order-4711"]


async def test_pages_go_from_the_newest_within_the_times_asked_for(served):
    day = 86_400_000
    take(served, *(said(str(number), "cat" if number % 2 else "dog", ms=number * day) for number in (3, 1, 4, 7, 5)))
    first = await page(served, "cat", limit=3)
    assert [summary["session"] for summary in first["sessions"]] == ["7", "5", "3"]
    assert await found(served, "cat", after=first["next"]) == ["1"]
    assert await found(served, "cat", since="1970-01-04", until=7 * day) == ["5", "3"]
    assert await found(served, "", since="1970-01-05T02:00 02:00", until="1970-01-08T00:00:00Z") == ["5", "4"]
    assert await found(served, "cat", session="5") + await found(served, "cat", session="4") == ["5"]
    assert (await page(served, "", since="yesterday"))["error"] == "bad_request"


async def test_a_tenant_learns_nothing_of_anothers_sessions(tmp_path, monkeypatch):
    async with replica(tmp_path, Access("sesame", KEY)) as served:
        own = sign(KEY, None, {"tenant": "a"}, 60)
        take(served, said("a1", "shared", tenant="a"), said("a2", "shared", ms=3, tenant="a"))
        alone = await page(served, "shared", own, limit=1)
        take(served, *(said(f"b{number}", "shared secret", ms=number, tenant="b") for number in range(5)))
        with monkeypatch.context() as patch:
            patch.setattr("itemfold.cache.search.indexer.Indexer._start", lambda *_: set())
            assert await page(served, "shared", own, limit=1) == alone
        assert len(await found(served, "secret", token="sesame")) == 5
        assert await page(served, "shared", own, limit=1) == alone
        for query in ({}, {"label": "tenant=b"}, {"session": "b1"}):
            assert await page(served, "secret", own, **query) == {"sessions": [], "next": None}
        assert await found(served, "shared", token=sign(KEY, "b1", {}, 60)) == ["b1"]


async def test_a_session_that_closes_and_goes_on_is_listed_once_with_each_hit_once(served):
    first, second = said("chat", "walrus", tenant="a"), Story("chat", "second").label(tenant="a")
    take(served, end(first))
    assert await found(served, "walrus") == ["chat"]
    second.says("Hello", "walrus", "narwhal")
    take(served, second)
    assert [hit["item_id"] for hit in await hits(served, "walrus")] == [first.items[2].item_id]
    assert await found(served, "walrus narwhal") == ["chat"]
    second.retract(2)
    served.take([("items", second.items[-1])])
    assert await found(served, "narwhal") == []


async def test_a_blob_is_searched_and_one_that_was_missing_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setattr("itemfold.cache.search.indexer.BLOB_RETRY_SECONDS", 0.05)
    line = json.dumps(user("word " * LONG + "needle")).encode()
    story = said("chat")
    story.add(json.loads(Blobs(tmp_path / "elsewhere").offload("chat", line))).blobs = True
    async with replica(tmp_path / "cache", blobs=(blobs := Blobs(tmp_path / "blobs"))) as served:
        take(served, story)
        assert await found(served, "needle") == []
        blobs.offload("chat", line)
        async with asyncio.timeout(30):
            while not (needles := await hits(served, "needle")):
                pass
        assert needles[0]["snippet"].endswith("word needle")


def traces(folder, number):
    """Whether the index has a session's text or a checksum of its word, or any file has the word."""
    word = f"word{number}x"
    with closing(sqlite3.connect(folder / FILE_NAME)) as index:
        has_text = index.execute("SELECT count(*) FROM texts WHERE id NOT IN (SELECT id FROM conversations)").fetchone()
        blocks = b"".join(block for (block,) in index.execute("SELECT block FROM tokens_data"))
    files = b"".join(file.read_bytes() for file in folder.iterdir())
    return any([*has_text, checksums([word])[-5:].encode() in blocks, word.encode() in files])


async def test_no_word_of_an_erased_session_stays_in_the_files(tmp_path, monkeypatch):
    monkeypatch.setattr("itemfold.cache.search.index.zstd.compress", bytes)  # So that its remains can be seen.
    monkeypatch.setattr("itemfold.cache.search.index.zstd.decompress", bytes)
    monkeypatch.setattr("itemfold.cache.search.index._MERGE_PAGES", 1)
    rng = random.Random(1)
    stories = [said(str(number), f"word{number}x " * rng.choice([1, 3, 40, 400])) for number in range(120)]
    async with replica(tmp_path) as served:
        take(served, *stories)
        await found(served, "hello")
        for story in stories[::2]:
            served.take([("items", story.says(f"word{story.session}x again")[0])])
        await found(served, "hello")
        served.take([("items", end(story, "erased").items[-1]) for number, story in enumerate(stories) if number % 4])
        assert await found(served, "word1x") == []
        async with asyncio.timeout(30):
            while any(traces(tmp_path, number) for number in range(120) if number % 4):
                served.database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
                await asyncio.sleep(0.1)
        assert await found(served, "word4x") == ["4"]


@pytest.mark.parametrize("fate", ["kept", "damaged", "lost"])
async def test_a_start_makes_the_index_agree_with_the_database(tmp_path, monkeypatch, fate):
    stories = [said(name, f"{name}word") for name in ("same", "grown", "erased")]
    async with replica(tmp_path) as served:
        take(served, *stories)
        await found(served, "hello")
    with closing(sqlite3.connect(tmp_path / "cache.sqlite")) as database, database:
        database.execute("PRAGMA foreign_keys = ON")
        apply(Store(database), [("items", stories[1].says("later")[0]), ("items", end(stories[2], "erased").items[-1])])
    if fate == "damaged":
        (tmp_path / FILE_NAME).write_bytes(b"no database" * 100)
    elif fate == "lost":
        (tmp_path / FILE_NAME).unlink()
    async with replica(tmp_path) as served:
        assert [await found(served, word) for word in ("sameword", "later", "erasedword")] == [["same"], ["grown"], []]
        with closing(SearchIndex(tmp_path)) as index:
            async with asyncio.timeout(30):
                while len(list(index.versions())) != 2:
                    await asyncio.sleep(0.05)
        assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}


def test_the_command_searches_files():
    recording = RECORDINGS / "cold-verbatim-v169.jsonl"
    turn = json.loads(run("transcript", recording, "--session", recording.stem, "--format", "json").stdout)["turns"][0]
    answer = turn["entries"][-1]["item"]
    (summary,) = json.loads(run("sessions", recording, "--search", answer["text"], "--json").stdout)["sessions"]
    assert (summary["hits"][0]["turn_id"], summary["hits"][0]["item_id"]) == (turn["turn_id"], answer["id"])
    assert turn["turn_id"] in run("sessions", recording, "--search", answer["text"], "--since", "0").stdout
    assert run("sessions", recording, "--since", "2999-01-01").stdout == "no sessions\n"
    assert "such as 2026" in run("sessions", recording, "--until", "soon").stderr
