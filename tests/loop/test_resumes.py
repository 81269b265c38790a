"""A worker that starts a server for each turn: OpenAI's SDK and the default model, through the whole loop."""

import shutil

import pytest
from confluent_kafka import TopicPartition

from itemfold.capture.publisher import Publisher
from tests.capture.oracle import Agent, text_of
from tests.loop.test_sdk import SESSION, User
from tests.support.appserver import DEFAULT_MODEL

pytestmark = pytest.mark.codex


def test_a_turn_is_sent_once_until_the_session_is_closed_elsewhere_or_the_spool_is_lost(deployment, tmp_path):
    deployment.create_topics(2).start_operator().ready()
    with Agent(DEFAULT_MODEL) as model:
        user, prompts = User(deployment, model, tmp_path), []
        with user.codex() as codex:
            thread = codex.thread_start()
            thread.run("run at the start")

        def copies_of_the_first_prompt_after(prompt, *, is_killed=False):
            prompts.append(prompt)
            with user.codex() as codex:
                turn = codex.thread_resume(thread.id).run(prompt).id
                if is_killed:
                    for process in (tap := user.tap_process(), *tap.children(recursive=True)):
                        process.kill()
            said = [text_of(item) for item in user.history(turn) if item.get("role") == "user"]
            assert said == ["run at the start", *prompts]
            items = [record.value() for record in deployment.read("raw") if b'"rawResponseItem/' in record.value()]
            return sum(b"run at the start" in value for value in items)

        assert copies_of_the_first_prompt_after("run again", is_killed=True) == 1
        assert copies_of_the_first_prompt_after("after a kill") == 1

        with Publisher(deployment.connection, spool_dir=tmp_path / "another machine") as elsewhere:
            elsewhere.session_closed(SESSION)
        deployment.drain()
        assert copies_of_the_first_prompt_after("after a close") == 2
        assert copies_of_the_first_prompt_after("and on") == 2

        shutil.rmtree(user.spool)
        assert copies_of_the_first_prompt_after("on a new disk") == 3
        assert copies_of_the_first_prompt_after("and on again") == 3

        # After a month, a session has expired and retention has taken the event that said so.
        with Publisher(deployment.connection, spool_dir=tmp_path / "another machine") as elsewhere:
            elsewhere.session_closed(SESSION)
        deployment.drain()
        everything = [TopicPartition(deployment.topic("identities"), partition, -1) for partition in range(2)]
        for trimming in deployment.admin.delete_records(everything).values():
            trimming.result(30)
        assert copies_of_the_first_prompt_after("after a close that cannot be seen") == 4
