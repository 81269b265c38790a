"""The tier on a bill is the one that Codex sent."""

import pytest

from tests.capture.oracle import Agent
from tests.capture.support import fold, of_type
from tests.loop.test_sdk import User
from tests.support.appserver import DEFAULT_MODEL

pytestmark = pytest.mark.codex


def tiers(responses):
    return [event["service_tier"] for event in responses]


def test_each_response_is_billed_at_the_tier_of_its_request(deployment, tmp_path):
    deployment.create_topics(1).start_operator().ready()
    with Agent(DEFAULT_MODEL) as model:
        user = User(deployment, model, tmp_path)
        with user.codex(()) as codex:
            for name in ("gpt-5.1", None, "openai/gpt-5.5"):
                codex.thread_start(model=name, service_tier="priority").run("hello")
            codex.thread_start(model="gpt-5.1").run("hello", service_tier="priority")
    deployment.drain()

    assert model.tiers == [None, "priority", "priority", None]
    assert tiers(of_type("response.completed", fold(user.home))) == model.tiers
    assert tiers(user.events("response.completed")) == model.tiers


def test_a_tier_from_the_configuration_or_for_one_turn_is_billed_as_it_was_sent(deployment, tmp_path):
    deployment.create_topics(1).start_operator().ready()
    with Agent(DEFAULT_MODEL) as model:
        user = User(deployment, model, tmp_path)
        (user.home / "config.toml").write_text(f'service_tier = "fast"\n{model.config}')
        with user.codex(()) as codex:
            old = codex.thread_start(model="gpt-5.1")
            old.run("hello")
            old.run("hello", model="gpt-5.5")
            new = codex.thread_start()
            for tier in (None, "default", "flex"):
                new.run("hello", turn_service_tier=tier)
    deployment.drain()

    assert set(model.tiers) == {None, "priority", "flex"}
    assert [None if tier == "default" else tier for tier in tiers(user.events("response.completed"))] == model.tiers
