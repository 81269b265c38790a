"""`itemfold restore` on rollouts that were folded, with no server."""

import asyncio
import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from itemfold.cache.http.access import Access
from itemfold.cli.outputs import EventFiles
from itemfold.restore.sources import CacheSource, RestoreError
from itemfold.wire.chunks import key_of, pack, unpack
from itemfold.wire.codex.headers import without_credentials
from itemfold.wire.decoding import CACHED_TOPICS
from tests.cache.live import replica
from tests.cli.support import lines, run
from tests.support.deployment import itemfold

THREAD, TURN = "01a2c482-c67a-7190-b05e-a66bef5bffc4", "01a2c482-c6bf-7950-be7d-d8ecb27104bb"
NAME = f"sessions/2026/12/30/rollout-2026-12-30T01-13-54-{THREAD}.jsonl"
TEXT = 'A text that is long enough to be referred to, with "quotes", a \\ and 日本語.'


def line(kind, **payload):
    entry = {"timestamp": "2026-12-30T01:13:54.575Z", "type": kind, "payload": payload}
    return json.dumps(entry, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"


def turn(turn_id, text):
    return (
        line("event_msg", type="task_started", turn_id=turn_id)
        + line("response_item", type="message", role="user", content=[{"type": "input_text", "text": text}])
        + line("event_msg", type="user_message", message=text)
        + line("from_a_later_codex", setting=1.5)
        + line("event_msg", type="task_complete", turn_id=turn_id)
    )


def header(**more):
    return line("session_meta", id=THREAD, timestamp="2026-12-30T01:13:54.575Z", cwd="/work", **more)


def folded(tmp_path, content, name="folded"):
    (source := tmp_path / "source" / NAME).parent.mkdir(parents=True, exist_ok=True)
    source.write_bytes(content)
    assert run("fold", source, "--out", tmp_path / name).exit_code == 0
    return tmp_path / name


def restore(source, home, thread=THREAD, *options):
    return run("restore", source, "--thread", thread, "--codex-home", home, *options)


def test_the_file_comes_back_private_and_as_it_was_with_each_text_sent_once(tmp_path):
    content, home = header() + turn(TURN, TEXT), tmp_path / "home"
    source = folded(tmp_path, content)

    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda _: itemfold("restore", source, "--thread", THREAD, "--codex-home", home), "ab"))

    assert sorted(each.stdout.split(" is ")[1] for each in results) == ["restored.\n", "up to date.\n"]
    assert (home / NAME).read_bytes() == content
    assert {stat.S_IMODE(path.stat().st_mode) for path in [home, *home.rglob("*")]} == {0o600, 0o700}
    assert (source / "items.jsonl").read_text().count("long enough") == 1


def test_an_older_copy_is_extended_a_longer_one_kept_and_another_set_aside(tmp_path):
    first, home = header() + turn(TURN, "one"), tmp_path / "home"
    second, other = turn(TURN[:-1] + "c", "two"), turn(TURN[:-1] + "d", "never published")
    older, newer = folded(tmp_path, first, "older"), folded(tmp_path, first + second, "newer")
    restore(older, home)
    with (home / NAME).open("ab") as file:
        file.write(b'{"timestamp":"2026-')

    assert ("up to date" in restore(newer, home).stdout, (home / NAME).read_bytes()) == (True, first + second)
    assert (restore(older, home).exit_code, (home / NAME).read_bytes()) == (0, first + second)

    (home / NAME).write_bytes(first + other)
    assert "itemfold publish" in restore(newer, home).stderr
    assert (home / NAME).read_bytes() == first + second
    assert [path.read_bytes() for path in (home / "archived_sessions").rglob("rollout-*")] == [first + other]


def test_a_sub_agent_that_went_on_alone_is_brought_up_to_date(tmp_path):
    child, home = THREAD[:-1] + "5", tmp_path / "home"
    spawned = {"subagent": {"thread_spawn": {"parent_thread_id": THREAD, "depth": 1}}}
    first = header(source=spawned).replace(THREAD.encode(), child.encode(), 1) + turn(TURN[:-1] + "c", "task")
    second, name = turn(TURN[:-1] + "d", "more"), NAME.replace(THREAD, child)
    (tmp_path / "source" / NAME).parent.mkdir(parents=True)
    (tmp_path / "source" / NAME).write_bytes(header() + turn(TURN, "one"))

    async def restore_from_a_cache(out):
        assert run("fold", tmp_path / "source", "--out", out).exit_code == 0
        async with replica() as cache:
            cache.take(list(EventFiles.at([out], CACHED_TOPICS).events()))
            await asyncio.to_thread(restore, cache.client.make_url(""), home, THREAD, "--after-turn", TURN)

    for content in (first, first + second):
        (tmp_path / "source" / name).write_bytes(content)
        asyncio.run(restore_from_a_cache(tmp_path / f"folded-{len(content)}"))
        assert (home / name).read_bytes() == content


@pytest.mark.parametrize(
    ("token", "path", "cause", "advice"),
    [
        ("wrong", "", "refused", "--token-file"),
        ("sesame", "", "unknown", "no such thread"),
        ("sesame", "/elsewhere", "unreachable", "check its address"),
    ],
)
async def test_a_refusal_of_the_cache_has_a_cause_and_says_what_to_do(token, path, cause, advice):
    async with replica(access=Access("sesame")) as cache:
        source = CacheSource(str(cache.client.make_url(path)), token)
        with pytest.raises(RestoreError, match=advice) as refusal:
            await asyncio.to_thread(source.owner, THREAD, None, 0)

    assert refusal.value.cause == cause


def test_turns_whose_lines_were_lost_come_from_the_history(tmp_path):
    source = folded(tmp_path, header(base_instructions="Be brief.") + turn(TURN, "one") + turn(TURN[:-1] + "c", TEXT))
    events = (source / "items.jsonl").read_text().replace('\\"setting\\":1.5', "")
    first_chunk = (source / "items.jsonl").read_text().splitlines()[-2]
    (source / "items.jsonl").write_text("\n".join([*events.splitlines()[:-2], first_chunk, events.splitlines()[-1]]))

    result = restore(source, tmp_path / "home")

    restored = [json.loads(each)["payload"] for each in (tmp_path / "home" / NAME).read_bytes().splitlines()]
    assert (restored[0]["base_instructions"], "from its history" in result.stderr) == ("Be brief.", True)
    assert [each["content"][0]["text"] for each in restored if each.get("role")] == ["one", TEXT]


@pytest.mark.parametrize("thread", ["../../etc/passwd", "", THREAD + "/..", THREAD[:-1] + "5"])
def test_a_thread_that_is_no_id_or_unknown_writes_nothing(tmp_path, thread):
    result = restore(folded(tmp_path, header() + turn(TURN, "one")), tmp_path / "home", thread)

    assert (result.exit_code, (tmp_path / "home").exists()) == (2, False)


def test_a_thread_that_two_sessions_have_needs_its_session(tmp_path):
    def said(session):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": f"of {session}"}]}
        params = {"threadId": THREAD, "turnId": TURN, "item": item}
        return {"session": session, "message": {"method": "rawResponseItem/completed", "params": params}}

    (source := tmp_path / "both.jsonl").write_bytes(lines(said("a"), said("b")))

    assert "several sessions" in restore(source, tmp_path / "home").stderr
    assert (
        run("restore", source, "--thread", THREAD, "--codex-home", tmp_path / "home", "--session", "b").exit_code == 0
    )
    (written,) = (tmp_path / "home").rglob("rollout-*")
    assert ("of a" in written.read_text(), "of b" in written.read_text()) == (False, True)


@pytest.mark.parametrize("named", [{"threadId": THREAD}, {}])
def test_a_harness_that_states_its_own_items_gets_them_back(tmp_path, named):
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]} for text in "ab"]
    message = {"method": "harness/historyReplaced", "params": {"items": items, **named}}
    (source := tmp_path / "stated.jsonl").write_bytes(lines({"session": "s" if named else THREAD, "message": message}))

    assert "could not be brought back" in restore(source, tmp_path / "home").stderr

    written = map(json.loads, (tmp_path / "home" / NAME).read_bytes().splitlines())
    assert [each["payload"] for each in written if each["type"] == "response_item"] == items


@pytest.mark.parametrize(
    ("url", "sent"),
    [
        ("https://user:secret@example.com/a.git", "https://example.com/a.git"),
        ("https://secret@example.com/a.git?token=secret#secret", "https://example.com/a.git"),
        ("https://git:se@cret@example.com/a@b.git", "https://example.com/a@b.git"),
        ("https://user:se/cret@example.com/a.git", "https://example.com/a.git"),
        ("user:secret@example.com:a.git", "example.com:a.git"),
        ("git@example.com:a/b.git", "git@example.com:a/b.git"),
        ("ssh://git@example.com:22/a.git", "ssh://git@example.com:22/a.git"),
    ],
)
def test_a_git_url_travels_without_credentials(tmp_path, url, sent):
    source = folded(tmp_path, header(git={"repository_url": url}) + turn(TURN, "one"))

    assert (
        json.loads(without_credentials(header(git={"repository_url": url})))["payload"]["git"]["repository_url"] == sent
    )
    assert "cret" not in (source / "items.jsonl").read_text()


@pytest.mark.parametrize("text", [TEXT, "\\" * 49, '"' * 50, "short"])
def test_a_line_is_unpacked_to_its_own_bytes(text):
    whole = json.dumps({"a": text, text: [text, text + "more"], "n": 1.10}).encode()
    in_an_item = json.dumps(text + "more").encode()

    packed = pack(whole, {key_of(in_an_item)}, set())

    assert unpack(packed, {key_of(in_an_item): in_an_item}) == whole
    assert len(packed) == (1 if text == "short" else 7)
