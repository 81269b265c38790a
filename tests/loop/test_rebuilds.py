"""The whole loop on real parts: App Server, tap, Kafka, operator and cache."""

from tests.loop.harness import conversation, converse_undisturbed, converse_with_restarts, forgetful_model
from tests.support.appserver import ScriptedModel, each_server

TURNS = 21
ITEMS_A_TURN = 5


@each_server
def test_a_model_cannot_tell_that_its_server_was_killed_before_every_turn(deployment, tmp_path, version, model_name):
    deployment.create_topics(2)
    operator, cache = deployment.start_operator(), deployment.start("cache", "--state-dir", tmp_path / "cache")
    with ScriptedModel(forgetful_model, model_name) as undisturbed:
        converse_undisturbed(tmp_path / "undisturbed", undisturbed, version, TURNS)
    operator.ready()
    cache.ready()

    with ScriptedModel(forgetful_model, model_name) as model:
        histories = list(converse_with_restarts(deployment, cache, model, version, "loop", TURNS))

    assert [(history["verdict"], len(history["items"])) for history in histories] == [
        ("complete", ITEMS_A_TURN * number) for number in range(TURNS)
    ]
    assert len(conversation(model.inputs[-1])) == ITEMS_A_TURN * TURNS - 1
    assert list(map(conversation, model.inputs)) == list(map(conversation, undisturbed.inputs))
    deployment.drain()
    added = [event for event in deployment.events("items") if event.get("class") == "history"]
    assert [event["position"] for event in added] == list(range(ITEMS_A_TURN * TURNS))
    assert deployment.events("dead-letters") == []
