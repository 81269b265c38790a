"""A cache that was away while sessions were erased, and until the erasures had left the topics."""

from tests.cache.archive.replicas import unpacked
from tests.cache.archive.test_on_kafka import answer, archived, start, stop_at_the_end, trim
from tests.cache.service import eventually, fetch
from tests.cache.stories import judgement, texts, user
from tests.core.chat import Chat
from tests.support.disk import files_with
from tests.support.waiting import wait_until


def harness(name, **params):
    return {"method": f"harness/{name}", "params": params}


def turn(session, text, thread="thread-1", **labels):
    chat = Chat(session=session, restoring=False)
    chat.thread = thread
    if labels:
        chat.harness("labels", labels=labels)
    chat.play(user(text))
    return [(session, record.value) for record in chat.records]


def away(deployment, archive, before, meanwhile):
    deployment.create_topics().start_operator()
    deployment.produce(before)
    deployment.drain()
    stop_at_the_end(archived(start(deployment, "cache", archive).ready()))
    deployment.produce(meanwhile)
    deployment.drain()
    trim(deployment)


def test_it_erases_what_the_operator_has_erased_and_nothing_else(deployment, tmp_path):
    before = [
        *turn("whole", "my secret"),
        *turn("shared", "my secret", tenant="a"),
        ("shared", harness("sessionClosed")),
        *turn("shared", "of b", "thread-2", tenant="b"),
        *turn("relabelled", "perhaps erased", tenant="a"),
        *turn("kept", "of nobody"),
    ]
    meanwhile = [
        ("whole", harness("sessionErased")),
        ("shared", harness("sessionErased", labels={"tenant": "a"})),
        ("relabelled", harness("labels", labels={"user": "ann"})),
        ("relabelled", harness("sessionErased", labels={"user": "ann"})),
    ]
    away(deployment, archive := tmp_path / "archive", before, meanwhile)

    for name in ("cache", "with a new disk"):
        cache = start(deployment, name, archive).ready()
        assert [fetch(cache, each)["error"] for each in ("whole", "relabelled")] == ["events_lost", "cache_behind"]
        assert [texts(fetch(cache, each)) for each in ("shared", "kept")] == [["of b"], ["of nobody"]]
        assert sorted(each["title"] for each in answer(cache, "/v1/sessions")["sessions"]) == ["of b", "of nobody"]
        if name == "cache":
            wait_until(lambda: not files_with("my secret", deployment.state_dir("cache")), "the text to go")
        cache.kill()
    cache = start(deployment, "cache", archive)
    wait_until(lambda: answer(cache, "/v1/archive") and not files_with("my secret", archive, read=unpacked), "a sweep")


def test_without_the_state_topic_it_withholds_them_until_the_loss_is_accepted(deployment, tmp_path):
    away(deployment, archive := tmp_path / "archive", turn("chat", "one"), turn("other", "two"))
    deployment.admin.delete_topics([deployment.topic("state")])[deployment.topic("state")].result(30)

    cache = start(deployment, "cache", archive).ready()

    assert (fetch(cache, "chat")["error"], answer(cache, "/v1/sessions")["sessions"]) == ("cache_behind", [])
    assert answer(cache, "/v1/archive")["is_erasing"]
    assert f"allow this user to read {deployment.topic('state')}" in cache.output()
    assert cache.stop() == 0
    history = eventually(start(deployment, "cache", archive, "--forget-gaps"), "chat", items=[user("one")])
    assert judgement(history) == ("incomplete", "events_lost")
