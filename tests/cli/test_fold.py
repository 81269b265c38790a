"""`itemfold fold`."""

import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

from tests.cache.stories import assistant
from tests.capture.support import notification, raw_item, read_lines
from tests.cli.support import lines, outputs, run

TEXT = "one\u2028two\u2029three\x85four\r\n"
KNOWN = notification("rawResponseItem/completed", turnId="turn", item=assistant(TEXT, id="msg_1"))
SAMPLE = lines(KNOWN, KNOWN, notification("account/updated"), {"session": "other", "message": raw_item("bye")})


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fold(tmp_path):
    def fold(content, *options, name="chat.jsonl"):
        (tmp_path / name).write_bytes(content)
        return run("fold", name, "--out", "out", *options)

    return fold


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def added(out):
    events = [event for event in read_lines(out / "items.jsonl") if event["type"] == "item.added"]
    return [(event["session"], event["item"]["content"][0]["text"]) for event in events]


def test_bare_lines_belong_to_the_files_name_and_every_output_is_written(fold, out):
    done = fold(SAMPLE)
    assert (done.exit_code, done.stderr, added(out)) == (0, "", [("chat", TEXT), ("other", "bye")])
    assert set(outputs(out)) == {"items", "identities", "activity", "results", "dead-letters"}


FORMS = {
    "CRLF": SAMPLE.replace(b"\n", b"\r\n"),
    "a BOM": b"\xef\xbb\xbf" + SAMPLE,
    "a BOM on a line of its own": b"\xef\xbb\xbf\n" + SAMPLE,
    "blank lines": b"\n" + SAMPLE.replace(b"\n", b"\n \t\r\n\n"),
    "no last newline": SAMPLE.rstrip(),
}


@pytest.mark.parametrize("content", FORMS.values(), ids=FORMS)
def test_the_way_that_lines_are_saved_changes_no_byte(fold, out, content):
    fold(SAMPLE)
    expected = outputs(out)
    assert (fold(content).exit_code, outputs(out)) == (0, expected)


def test_standard_input_gives_the_same(fold, out):
    fold(SAMPLE)
    expected = outputs(out)
    done = run("fold", "-", "--out", "out", "--session", "chat", input=SAMPLE)
    assert (done.exit_code, outputs(out)) == (0, expected)


def test_a_session_may_go_on_in_the_next_file(tmp_path, fold, out):
    (tmp_path / "more.jsonl").write_bytes(lines(KNOWN, raw_item("more")))
    fold(lines(KNOWN), "more.jsonl", "--session", "one")
    assert added(out) == [("one", TEXT), ("one", "more")]


def test_a_line_may_carry_the_headers(fold, out):
    fold(lines(*[{"session": "s", "connection": "a", "sequence": 0, "message": raw_item("once")}] * 2))
    assert added(out) == [("s", "once")]


def test_a_namespace_changes_the_ids_and_may_come_from_the_environment(fold, out, monkeypatch):
    fold(SAMPLE)
    default = outputs(out)
    fold(SAMPLE, "--namespace", "staging")
    staging = outputs(out)
    monkeypatch.setenv("ITEMFOLD_NAMESPACE", "staging")
    fold(SAMPLE)
    assert outputs(out) == staging != default


@pytest.mark.parametrize(("options", "count"), [((), 1), (("--no-deltas",), 0)])
def test_no_deltas_leaves_fragments_out(fold, out, options, count):
    fold(lines(notification("item/agentMessage/delta", turnId="turn", itemId="msg_1")), *options)
    assert len(read_lines(out / "activity.jsonl")) == count


def test_explain_gives_each_records_verdict_and_rule(fold):
    assert fold(b"\n" + SAMPLE, "--explain").stdout.splitlines()[:3] == [
        "chat.jsonl:2  emitted   rawResponseItem/completed: live: new item",
        "chat.jsonl:3  echo      rawResponseItem/completed: live: known id",
        "chat.jsonl:4  ignored   account/updated: no rule uses this method",
    ]


@pytest.mark.parametrize("options", [(), ("--explain",)])
def test_json_puts_only_the_summary_on_standard_output(fold, options):
    summary = json.loads(fold(SAMPLE, "--json", *options).stdout)
    assert summary["verdicts"] == {"emitted": 2, "echo": 1, "ignored": 1, "rejected": 0}
    assert (summary["items"]["history"], summary["echoes"]["identical"]) == (2, 1)
    assert summary["bytes_saved"] == len(lines(KNOWN).strip())


def test_an_empty_file_is_no_error(fold, out):
    assert (fold(b"").exit_code, set(outputs(out).values())) == (0, {b""})


@pytest.mark.parametrize(
    ("line", "reason", "session"),
    [
        (b"{", "invalid_json", "chat"),
        (b'{"session":"s","message":"caf\xe9"}', "invalid_utf8", "s"),
        (b'{"session":"s","message":null}', "null_value", "s"),
        (b'{"session":"s","sequence":"one","message":{}}', "wrong_shape", "s"),
        (b'{"session":"s","message":"%s"}' % (b"x" * 40_000), "too_large", "s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_rejected_line_exits_1_after_finishing(fold, out, line, reason, session):
    done = fold(b"\n" + line + b"\n" + SAMPLE, "--max-record-bytes", 1024)

    (letter,) = read_lines(out / "dead-letters.jsonl")
    assert (done.exit_code, len(added(out))) == (1, 2)
    assert (letter["reason"], letter["session"], letter["source"]["line"]) == (reason, session, 2)
    assert f"chat.jsonl:2  rejected  -: {reason}" in done.stderr


def test_what_stops_it_from_running_exits_2_and_spares_the_input(fold, out):
    fold(SAMPLE)
    before = outputs(out)
    for source, target, cause in [
        ("missing.jsonl", "out", "does not exist"),
        ("out/items.jsonl", "out", "both an input and an output"),
        ("out", "again", "holds the output of `fold`"),
        ("chat.jsonl", "chat.jsonl/out", "Not a directory. Check that path"),
    ]:
        done = run("fold", source, "--out", target)
        assert (done.exit_code, cause in done.stderr, outputs(out)) == (2, True, before)


@pytest.mark.parametrize("options", [(), ("--explain",)])
def test_control_characters_stay_text(fold, options):
    done = fold(lines({"method": "\x1b[2J\x9b\r"}) + b"{\n", *options, name="\x1b]0;title\x07.jsonl")
    assert r"\x1b]0;title\x07.jsonl:2" in done.output
    assert done.output.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("arguments", "progress", "printed"),
    [
        ("fold chat.jsonl --out out", b"Folding file 1 of 1", b"Records"),
        ("fold - --out out", b"Folding file 1 of 1", b"Records"),
        ("usage chat.jsonl", b"Reading file 1 of 1", b"no usage"),
        ("sessions chat.jsonl", b"Reading file 1 of 1", b"SESSION"),
    ],
)
def test_a_terminal_is_shown_progress(tmp_path, out, arguments, progress, printed):
    (tmp_path / "chat.jsonl").write_bytes(SAMPLE)
    screen, terminal = pty.openpty()
    command = [sys.executable, "-c", "from itemfold.cli.main import main; main()", *arguments.split()]
    shown = b""
    with (
        (tmp_path / "chat.jsonl").open("rb") as stdin,
        subprocess.Popen(
            command, stdin=stdin, stdout=subprocess.PIPE, stderr=terminal, env={"TERM": "xterm"}
        ) as process,
    ):
        os.close(terminal)
        with os.fdopen(screen, "rb", buffering=0) as reader, suppress(OSError):  # Linux ends a terminal with EIO.
            while chunk := reader.read(4096):
                shown += chunk
        summary = process.stdout.read()

    assert (process.returncode, progress in shown, summary.startswith(printed)) == (0, True, True)
