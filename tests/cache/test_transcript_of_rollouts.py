"""What a person saw, as Codex's own files have it."""

import json
from pathlib import Path

import pytest

from tests.cache.stories import assistant, output, user
from tests.capture.support import fold
from tests.cli.support import run
from tests.support.appserver import DEFAULT_MODEL, NEWEST, AppServer, ScriptedModel, call, run_code, say
from tests.support.deployment import ITEMFOLD

THREAD = "01a00000-0001-7000-8000-000000000000"
HOMES = Path(__file__).parents[1] / "capture/rollouts"
PATCH = (
    "*** Begin Patch\n*** Add File: new.txt\n+one\n*** Update File: a.py\n*** Move to: b.py\n@@\n-x\n+y\n*** End Patch"
)


def event(kind, **fields):
    return "event_msg", {"type": kind, **fields}


def turn(number, *lines, ends=True):
    turn_id = f"01a00000-{number + 1:04}-7000-8000-000000000000"
    return [event("task_started", turn_id=turn_id), *lines, *[event("task_complete", turn_id=turn_id)] * ends]


def write_home(home, *lines):
    """Write a rollout of items, of lines' types with their payloads, and of text that stands as it is."""
    at = "2026-09-10T10:00:00.000Z"

    def text(line):
        kind, payload = line if type(line) is tuple else ("response_item", line)
        return line if type(line) is str else json.dumps({"timestamp": at, "type": kind, "payload": payload})

    path = home / f"sessions/rollout-2026-09-10T10-00-00-{THREAD}.jsonl"
    path.parent.mkdir(parents=True)
    path.write_text("".join(f"{text(each)}\n" for each in (("session_meta", {"id": THREAD, "timestamp": at}), *lines)))
    return home


def transcript(path, session=THREAD, *more):
    return json.loads(run("transcript", path, "--session", session, *more).stdout)


def listed(path, *more):
    return json.loads(run("sessions", path, "--json", *more).stdout)["sessions"]


def entries(shown):
    return [entry for each in shown["turns"] for entry in each["entries"]]


def test_each_wrapper_gives_plain_output_and_how_the_command_ended(tmp_path):
    outputs = {
        json.dumps({"output": "a\n", "metadata": {"exit_code": 3}}): ("a\n", 3, "failed"),
        "Exit code: 0\nWall time: 1 seconds\nOutput:\nExit code: 9\n": ("Exit code: 9\n", 0, "completed"),
        "Command: x\ny\nChunk ID: 1\nWall time: 1\nProcess exited with code -1\nOutput:\nb": ("b", -1, "failed"),
        '{"output": "its own JSON"}': ('{"output": "its own JSON"}', None, "completed"),
        "exec command rejected by user": ("exec command rejected by user", None, "declined"),
        "aborted by user after 2.0s": ("aborted by user after 2.0s", None, "abandoned"),
        "execution error: no such file": ("execution error: no such file", None, "failed"),
    }
    pairs = ((call("shell", {"command": ["ls"]}, f"c{n}"), output(f"c{n}", text)) for n, text in enumerate(outputs))
    shown = entries(transcript(write_home(tmp_path, *turn(1, *(item for pair in pairs for item in pair)))))
    assert [(e["item"]["aggregatedOutput"], e["item"].get("exitCode"), e["status"]) for e in shown] == [
        *outputs.values()
    ]


def test_a_command_that_is_polled_has_all_its_output(tmp_path):
    started = call("exec_command", {"cmd": "make"}), output("call_0", "Process running with session ID 7\nOutput:\na")
    polled = call("write_stdin", {"session_id": 7}, "p"), output("p", "Process exited with code 2\nOutput:\nb")
    (entry,) = entries(transcript(write_home(tmp_path, *turn(1, *started, *polled))))
    assert (entry["item"]["aggregatedOutput"], entry["item"]["exitCode"], entry["status"]) == ("ab", 2, "failed")


@pytest.mark.parametrize(
    ("made", "folder"),
    [
        ({"type": "custom_tool_call", "name": "apply_patch", "input": PATCH, "call_id": "c"}, ""),
        (call("shell", {"command": ["apply_patch", PATCH]}), ""),
        (call("shell", {"command": ["bash", "-lc", f"cd src && apply_patch <<'EOF'\n{PATCH}\nEOF\n"]}), "src/"),
    ],
)
def test_a_patch_is_an_edit_of_named_files(tmp_path, made, folder):
    (entry,) = entries(transcript(write_home(tmp_path, *turn(1, made))))
    assert [(change["path"], change["kind"]) for change in entry["item"]["changes"]] == [
        (f"{folder}new.txt", {"type": "add"}),
        (f"{folder}a.py", {"type": "update", "move_path": f"{folder}b.py"}),
    ]
    assert entry["diffs"] == ["+one\n", "@@\n-x\n+y\n"]


def test_a_script_that_does_more_than_patch_stays_a_command(tmp_path):
    made = call("shell_command", {"command": f"apply_patch <<EOF\n{PATCH}\nEOF\nrm -r old"})
    (entry,) = entries(transcript(write_home(tmp_path, *turn(1, made))))
    assert entry["item"]["command"].endswith("rm -r old")


def test_turns_are_numbered_past_loose_items_and_one_that_was_cut_off_runs_no_more(tmp_path):
    cut_off = turn(2, user("two"), call("shell", {"command": ["sleep"]}), ends=False)
    shown = transcript(write_home(tmp_path, user("loose"), assistant("too"), *turn(1, user("one")), *cut_off))
    assert [(each["number"], each["status"]) for each in shown["turns"]] == [
        (None, None),
        (1, "completed"),
        (2, "unfinished"),
    ]
    assert (entries(shown)[-1]["status"], entries(shown)[-1]["repairs"]) == ("abandoned", ["unanswered_call"])
    assert (shown["spending"], listed(tmp_path)[0]["has_usage"]) == (None, False)


def test_what_has_no_view_of_its_own_is_shown_in_its_place(tmp_path):
    goal = user('<codex_internal_context source="goal"><objective>\nA &amp; B\n</objective></codex_internal_context>')
    typed = "<user_shell_command>\n<command>\nls\n</command>\n<result>\nExit code: 1\nOutput:\nx\n</result>\n"
    compacted = "compacted", {"message": "", "replacement_history": [{"type": "compaction", "encrypted_content": "z"}]}
    plan = call("update_plan", {"plan": [{"step": "Count", "status": "pending"}]}), output("call_0", "Plan updated")
    lines = *turn(1, goal, *plan, compacted, assistant("ok")), *turn(2, user(f"{typed}</user_shell_command>"))
    shown = transcript(write_home(tmp_path, *lines))
    assert [[entry["item"]["type"] for entry in each["entries"]] for each in shown["turns"]] == [
        ["goal", "todoList", "contextCompaction", "agentMessage"],
        ["commandExecution"],
    ]
    assert [each["title"] for each in shown["turns"]] == ["A & B", "!ls"]


def test_a_session_is_known_by_its_request_and_folder_and_then_by_its_latest_name(tmp_path):
    context = user("<environment_context>\n  <cwd>/shelf</cwd>\n</environment_context>")
    prompt = user("# Context from my IDE setup:\n\n## My request for Codex:\n<image name=[Image #1]></image>Count\n")
    write_home(tmp_path, *turn(1, context, prompt))
    assert [(each["title"], each["folder"]) for each in listed(tmp_path)] == [("Count", "/shelf")]

    old, new = (json.dumps({"id": THREAD, "thread_name": name}) for name in ("Old", "Pantry"))
    (tmp_path / "session_index.jsonl").write_bytes(f"\ufeff{old}\r\n\r\n{{damaged\r\n{new}\r\n".encode())

    (found,) = listed(tmp_path, "--search", "pantry")
    assert (found["title"], found["first_prompt"], transcript(tmp_path)["title"]) == ("Pantry", "Count", "Pantry")


def test_a_damaged_line_is_named_at_its_place_also_in_the_output_of_fold(tmp_path):
    damaged = '{"timestamp":"2026-09-10T10:00:00.000Z","type":"response_item","payload":{"ty'
    home = write_home(tmp_path / "home", *turn(1, user("one")), *turn(2, user("two"), damaged, assistant("ok")))
    run("fold", home, "--out", tmp_path / "out")
    for shown in (transcript(home), transcript(tmp_path / "out")):
        first, second = shown["turns"]
        ((gap,), prompt) = second["gaps"], second["entries"][0]
        assert (gap["reason"], gap["after"], gap["line"]) == ("dead_letter", prompt["id"], 7)
        assert gap["file"].endswith(f"{THREAD}.jsonl")
        assert (first["gaps"], shown["gaps"], shown["timelines"][0]["verdict"]) == ([], [], "incomplete")


@pytest.mark.parametrize("version", ["0.133.0", "0.169.0"])
def test_figures_are_those_of_usage_and_a_spawn_names_its_agent(tmp_path, version):
    (prices := tmp_path / "prices.toml").write_text('["gpt-5.1"]\ninput = 7\noutput = 11\n')
    home, priced = HOMES / version, ("--prices", prices)
    rows = json.loads(run("usage", home, "--by", "session", "--format", "json", *priced).stdout)["rows"]
    wanted = {row["session"]: (row["total_tokens"], row["dollars"]) for row in rows}
    assert {each["session"]: (each["tokens"], each["dollars"]) for each in listed(home, *priced)} == wanted
    agents, linked, reverted = set(), set(), False
    for session, figures in wanted.items():
        spending = (shown := transcript(home, session, *priced))["spending"]
        assert (spending["usage"]["total_tokens"], spending["dollars"]) == figures
        assert sum(part["usage"]["total_tokens"] for part in spending["turns"]) == figures[0]
        reverted |= any(part["reverted"] for part in spending["turns"])
        agents |= {branch["timeline"] for branch in shown["timelines"] if branch["reason"] == "sub_agent"}
        linked |= {timeline for entry in entries(shown) for timeline in entry["timelines"]}
    assert linked == agents != set()
    assert reverted


@pytest.mark.codex
def test_code_mode_reads_the_same_live_and_from_its_rollout(tmp_path):
    scripts = [
        'await tools.exec_command({cmd: "echo jars; exit 2"})',
        f"await tools.apply_patch({json.dumps(PATCH.partition('*** Update')[0] + '*** End Patch')})",
    ]
    replies = iter([*([run_code(script, f"call_{n}")] for n, script in enumerate(scripts)), [say("done")]])
    tap = ITEMFOLD, "tap", "--out", (tapped := tmp_path / "tapped.jsonl"), "--"
    with (
        ScriptedModel(lambda _: next(replies), DEFAULT_MODEL) as model,
        AppServer(tmp_path, model, NEWEST, wrapper=tap) as server,
    ):
        server.turn(thread := server.start_thread(sandbox="danger-full-access"), "go")
        server.request("thread/name/set", threadId=thread, name="Pantry")
        server.wait_for(lambda message: message.get("method") == "thread/name/updated")
        server.stop()

    for source in (tapped, server.home):
        _, _, command, _, edit, _ = shown = entries(whole := transcript(source, thread))
        assert [entry["item"].get("arguments") for entry in shown[1:4:2]] == scripts
        assert (command["item"]["aggregatedOutput"][-5:], command["status"]) == ("jars\n", "failed")
        assert (Path(edit["item"]["changes"][0]["path"]).name, edit["diffs"]) == ("new.txt", ["+one\n"])
        assert (whole["title"], whole["folder"]) == ("Pantry", str(server.workspace))
        hits = listed(source, "--search", "jars")[0]["hits"]
        assert {hit["item_id"] for hit in hits} == {shown[1]["id"], command["id"]}
        assert fold(source, source) == fold(source)
