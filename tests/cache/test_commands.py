"""`itemfold history`, and what `itemfold cache` refuses before it starts."""

import msgspec
import pytest
from click.testing import CliRunner

from itemfold.cli.main import main
from tests.cache.stories import Story, call, history_bytes


def run(*arguments, **env):
    return CliRunner().invoke(main, list(map(str, arguments)), env=env)


def write(directory, *stories, start=b"", end=b"\n"):
    for topic in ("items", "identities"):
        lines = (msgspec.json.encode(event) + end for story in stories for event in getattr(story, topic))
        (directory / f"{topic}.jsonl").write_bytes(start + b"".join(lines))


@pytest.mark.parametrize(("start", "end"), [(b"", b"\n"), (b"\xef\xbb\xbf", b"\r\n\r\n")])
@pytest.mark.parametrize("timeline", ["main", "fork"])
def test_history_prints_what_the_cache_serves(tmp_path, start, end, timeline):
    story, other = Story(), Story("other", "second")
    story.says("héllo")
    story.branch("fork", "main", 1)
    story.add(call("call_0"))
    other.says("not mine")
    write(tmp_path, other, story, start=start, end=end)

    done = run("history", tmp_path, "--session", "chat", "--timeline", timeline)

    assert (done.exit_code, done.stdout_bytes) == (0, history_bytes(story.records(), "chat", timeline) + b"\n")


def test_history_says_what_it_cannot_find_or_read(tmp_path):
    def complaint(*arguments):
        done = run("history", tmp_path, *arguments)
        assert (done.exit_code, done.stdout) == (2, "")
        return done.stderr

    assert "items.jsonl" in complaint("--session", "chat")
    story = Story()
    story.says("one")
    write(tmp_path, story)
    assert r"no session '\x1b[2J'" in complaint("--session", "\x1b[2J")
    assert "no timeline 'fork' in session 'chat'" in complaint("--session", "chat", "--timeline", "fork")
    with (tmp_path / "items.jsonl").open("a") as file:
        file.write('{"type":"item.added","v":1,"sess')
    assert "items.jsonl:2 is not an event of `items`: Input data was truncated" in complaint("--session", "chat")


@pytest.mark.parametrize(
    ("token", "message"), [(None, "give a token"), ("", "not empty"), (" \n", "not empty"), ("a b", "one word")]
)
def test_cache_refuses_other_addresses_without_a_real_token(tmp_path, token, message):
    (tmp_path / "file").touch()
    unusable = tmp_path / "file" / "state"  # Even with a broken guard, nothing would listen or connect.

    done = run("cache", "--state-dir", unusable, "--http-host", "0.0.0.0", ITEMFOLD_TOKEN=token)

    assert (done.exit_code, message in done.stderr) == (2, True)
