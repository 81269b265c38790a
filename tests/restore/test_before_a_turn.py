"""Forks and rebuilt threads whose worker goes before they have had a turn of their own."""

import pytest
from openai_codex import Codex

from tests.cache.stories import user
from tests.capture.oracle import Folded, as_shown
from tests.restore.workers import prompts, said
from tests.support.release import latest_release

pytestmark = pytest.mark.codex


def last_fork(folded):
    return [event["timeline"] for event in folded.of("timeline.started") if event["reason"] == "fork"][-1]


@pytest.mark.parametrize(("forks", "is_old_tap"), [(1, False), (2, False), (1, True)])
def test_a_fork_that_goes_on_elsewhere_has_its_parents_turns_once(workers, tmp_path, forks, is_old_tap):
    out, config = tmp_path / "out.jsonl", workers.tapped(restore_from=None, spool_dir=None)
    if is_old_tap:
        old = (*latest_release(tmp_path / "release"), *config.launch_args_override[4:])
        config = workers.config(launch_args_override=old)
    with workers.mounted("a"), Codex(config) as codex:
        thread = codex.thread_start()
        thread.run("say one")
        thread.run("run")
        for _ in range(forks):
            thread = codex.thread_fork(thread.id)
    with workers.on("b") as codex:
        codex.thread_resume(thread.id).run("say one")

    folded = Folded(out)
    assert said(workers, last_fork(folded)) == prompts(workers.model) == ["say one", "run", "say one"]
    assert (said(workers), folded.tokens) == (["say one", "run"], 15 * len(workers.model.inputs))
    assert folded.add(tmp_path / "b" / "home") == []


@pytest.mark.parametrize("steps", ["short", "short fork", "note fork", "turn fork", "turn fork turn"])
def test_a_rebuilt_thread_that_goes_on_elsewhere_is_what_its_model_saw(disks, steps):
    with disks.server("a") as server:
        server.turn(thread := server.start_thread(), "run")
        server.turn(thread, "two")
        server.stop()
    with disks.server("b") as server:
        items = Folded(disks.out).served()["items"][: -2 if "short" in steps else None]
        items += [user("a note")] * ("note" in steps)
        server.request("thread/inject_items", threadId=(thread := server.start_thread()), items=items)
        for step in steps.split():
            if step == "turn":
                server.turn(thread, "again")
            elif step == "fork":
                thread = server.request("thread/fork", threadId=thread)["thread"]["id"]
        server.stop()
    with disks.server("c") as server:
        server.request("thread/resume", threadId=thread)
        server.turn(thread, "again")
        server.stop()

    for folded in (Folded(disks.out), Folded(disks.out, server.home)):
        history = folded.served(last_fork(folded) if "fork" in steps else "main")
        assert (as_shown(history), history["reasons"]) == (disks.model.last_conversation(), [])
