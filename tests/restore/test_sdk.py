"""`tapped`, with OpenAI's SDK and a file in place of Kafka."""

import shutil

import pytest
from openai_codex import AsyncCodex, Codex, CodexConfig, JsonRpcError, Sandbox

from itemfold.errors import ItemfoldError
from itemfold.sdk import tapped
from tests.capture.oracle import Folded
from tests.cli.support import run
from tests.restore.workers import prompts, said
from tests.support.release import latest_release
from tests.support.waiting import wait_until


@pytest.mark.parametrize(
    "arguments",
    [
        {"session": ""},
        {"session": True},
        {"session": "a\0b"},
        {"labels": {"a b": "c"}},
        {"labels": {"a": None}},
        {"tap_args": ["--sesion=a"]},
        {"out": "/no/such/folder/out.jsonl"},
    ],
)
def test_what_the_tap_would_refuse_is_raised(arguments):
    with pytest.raises(ItemfoldError):
        tapped(CodexConfig(), **arguments)


def test_the_config_is_kept_and_left_unchanged():
    config = CodexConfig(
        launch_args_override=("my-codex", "app-server"), cwd="/work", env={"A": "b"}, client_name="mine"
    )

    new = tapped(config, session=4711, labels={"paid": True}, token="secret")

    assert new.launch_args_override[-5:] == ("--session=4711", "--label=paid=true", "--", "my-codex", "app-server")
    assert (new.cwd, new.client_name, new.env) == ("/work", "mine", {"A": "b", "ITEMFOLD_TOKEN": "secret"})
    assert (config.launch_args_override, config.env) == (("my-codex", "app-server"), {"A": "b"})


@pytest.mark.codex
async def test_a_thread_goes_from_one_worker_to_another_and_back(workers):
    with workers.on("a", workers.config(config_overrides=('model="gpt-5.2"',))) as codex:
        thread = codex.thread_start(config={"itemfold": {"labels": {"tenant": "acme"}}})
        thread.run("say one")
    assert workers.model.requests[-1]["model"] == "gpt-5.2"

    with workers.mounted("b"):
        async with AsyncCodex(workers.tapped(session="another default")) as codex:
            await (await codex.thread_resume(thread.id)).run("say two", model="gpt-5.4")
    with workers.on("a") as codex:
        codex.thread_resume(thread.id).run("say three")

    assert prompts(workers.model) == said(workers) == ["say one", "say two", "say three"]
    assert workers.model.requests[-1]["model"] == "gpt-5.4"
    folded = Folded(workers.folder / "out.jsonl")
    assert (folded.tokens, folded.of("response.completed", "labels")) == (45, [{"tenant": "acme"}] * 3)
    recording = (workers.folder / "out.jsonl").read_text().splitlines()
    answer = "say one and so on and so on"
    assert sum(answer in line and ("rawResponseItem" in line or "rollout/chunk" in line) for line in recording) == 1


@pytest.mark.codex
def test_a_call_that_was_running_on_a_lost_machine_is_shown_as_aborted(workers):
    with workers.on("a") as codex:
        thread = codex.thread_start(sandbox=Sandbox.full_access, base_instructions="Be brief.")
        thread.turn("pay")
        wait_until((workers.workspace / "paid").exists, "the command")
        wait_until(lambda: '"commandExecution"' in (workers.folder / "out.jsonl").read_text(), "its start")
        workers.kill()

    with workers.on("b") as codex:
        codex.thread_resume(thread.id).run("say what happened")

    call, output = [item for item in workers.model.inputs[-1] if "call_id" in item]
    assert ("touch paid" in call["input"], "aborted" in str(output["output"])) == (True, True)
    assert "Be brief." in str(workers.model.requests[-1])
    assert Folded(workers.folder / "out.jsonl").of("turn.completed", "status") == ["interrupted", "completed"]


@pytest.mark.codex
def test_turns_that_were_never_published_are_sent_before_their_copy_is_replaced(workers):
    with workers.on("a") as codex:
        thread = codex.thread_start()
        thread.run("say one")
    with workers.mounted("a"), Codex(workers.config()) as codex:
        codex.thread_resume(thread.id).run("say it with no tap")
        fork = codex.thread_fork(thread.id)
        fork.run("say it in a fork")
    with workers.on("b") as codex:
        codex.thread_resume(thread.id).run("say two")

    with workers.on("a") as codex:
        resumed = codex.thread_resume(thread.id)
        resumed.run("say three")
        assert prompts(workers.model) == said(workers) == ["say one", "say two", "say three"]
        assert len(resumed.read(include_turns=True).thread.turns) == 3
    with workers.mounted("a"), Codex(workers.config()) as codex:
        codex.thread_resume(fork.id).run("say more")

    assert prompts(workers.model) == ["say one", "say it with no tap", "say it in a fork", "say more"]
    folded = Folded(workers.folder / "out.jsonl")
    assert (said(workers, folded.branch(reason="superseded")), folded.tokens) == (["say one", "say it with no tap"], 60)


@pytest.mark.codex
@pytest.mark.parametrize("by_command", [False, True])
def test_a_turn_that_comes_from_the_history_without_its_context_stays_on_main(workers, tmp_path, by_command):
    out, new = tmp_path / "out.jsonl", workers.tapped(restore_from=None, spool_dir=None)
    old = (*latest_release(tmp_path / "release"), *new.launch_args_override[4:])
    with workers.mounted("a"), Codex(workers.config(launch_args_override=old)) as codex:
        thread = codex.thread_start()
        thread.run("say one")
        thread.run("run", cwd=str(tmp_path))  # Another folder adds a context item, which shifts the others' positions.
    if by_command:
        with workers.mounted("b"):
            assert run("restore", out, "--thread", thread.id, "--codex-home", workers.home).exit_code == 0
    with workers.on("b", restore_from=None if by_command else out) as codex:
        codex.thread_resume(thread.id).run("say two")
    with workers.on("a", session=None) as codex:  # This home has no owner file, so the owner is the source's.
        codex.thread_resume(thread.id).run("say three")

    assert said(workers) == prompts(workers.model) == ["say one", "run", "say two", "say three"]
    with workers.mounted("b"):
        again = Folded(out, workers.home)
    assert (again.of("timeline.started"), again.served()["verdict"]) == ([], "complete")


@pytest.mark.codex
def test_a_thread_that_the_last_release_recorded_comes_from_its_history(workers, tmp_path):
    out, new = tmp_path / "out.jsonl", workers.tapped(restore_from=None, spool_dir=None)
    old = (*latest_release(tmp_path / "release"), *new.launch_args_override[4:])
    with workers.mounted("a"), Codex(workers.config(launch_args_override=old)) as codex:
        thread = codex.thread_start()
        thread.run("say one")
        thread.compact()
        wait_until(lambda: out.read_text().count('"method":"turn/completed"') >= 4, "the compaction")
        thread.run("run")
    seen, before = prompts(workers.model), Folded(out)

    # A server that is already running indexes the file by its header alone. This one has its provider from a flag.
    with workers.mounted("running"):
        (workers.home / "config.toml").write_text(workers.model.config.replace('model_provider = "local"', ""))
        shutil.copy(out, copy := tmp_path / "copy.jsonl")
        config = workers.config(config_overrides=('model_provider="local"',))
        with Codex(workers.tapped(config, out=copy, restore_from=copy)) as codex:
            codex.thread_resume(thread.id).run("say it elsewhere")
    assert prompts(workers.model) == [*seen, "say it elsewhere"]

    with workers.mounted("b"):
        with Codex(workers.config()) as codex:  # Codex has now indexed this home, and does not do so again.
            codex.thread_list()
        restored = run("restore", out, "--thread", thread.id, "--codex-home", workers.home)
    assert (restored.exit_code, "dynamic tools" in restored.stderr) == (0, True)
    with workers.on("b", restore_from=None) as codex:
        resumed = codex.thread_resume(thread.id)
        resumed.run("say two")
        assert len(resumed.read(include_turns=True).thread.turns) == 3
    with workers.on("c") as codex:
        codex.thread_resume(thread.id).run("say three")

    assert prompts(workers.model) == [*seen, "say two", "say three"]
    assert said(workers) == ["say one", "run", "say two", "say three"]
    after = Folded(out)
    assert (after.tokens, after.of("timeline.started")) == (before.tokens + 30, [])
    assert len(after.served()["items"]) == len(before.served()["items"]) + 4
    assert after.served(view="model")["items"][:-4] == before.served(view="model")["items"]


@pytest.mark.codex
def test_a_request_fails_with_its_cause_and_leaves_the_home_empty(workers, tmp_path):
    def cause(thread, options=None, **tap):
        with workers.on("b", **tap) as codex, pytest.raises(JsonRpcError) as failure:
            codex.thread_resume(thread, **options or {})
        assert not list((tmp_path / "b").rglob("rollout-*"))
        return failure.value.data["cause"], failure.value.message

    with workers.on("a", labels={"tenant": "acme"}) as codex:
        thread = codex.thread_start()
        thread.run("say one")
        thread.run("say two")

    assert cause("01234567-89ab-7def-8123-456789abcdef")[0] == "unknown"
    assert cause(thread.id, labels={"tenant": "other"})[0] == cause(thread.id, labels={"org": "other"})[0] == "refused"
    assert cause(thread.id, {"config": {"itemfold": {"session": "another"}}})[0] == "refused"
    lines = (tmp_path / "out.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_text("".join(e for e in lines if not ("rawResponseItem" in e and "say one" in e)))
    found, message = cause(thread.id)
    assert (found, "records_missing" in message) == ("incomplete", True)

    with workers.on("b", allow_incomplete=True) as codex:
        codex.thread_resume(thread.id).run("say three")
    assert prompts(workers.model)[-2:] == ["say two", "say three"]
