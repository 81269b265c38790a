"""The real command, following a real broker."""

import json

from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from itemfold.cache.http.tokens import sign
from tests.cache.service import Publisher, eventually, fetch, start_cache
from tests.cache.stories import Story, judgement, texts, user
from tests.support.broker import Broker
from tests.support.deployment import Deployment
from tests.support.disk import files_with
from tests.support.waiting import wait_until


def said(session, *lines):
    story = Story(session, epoch=session)
    story.says(*lines)
    return story


def test_committed_events_are_served_and_a_killed_cache_goes_on_where_it_was(deployment):
    publisher = Publisher(deployment.create_topics(2))
    story = said("chat", "one")
    publisher.send(said("aborted", "never").records(), commit=False, partition=1)
    publisher.send(story.records(), partition=1)
    cache = start_cache(deployment).ready()

    eventually(cache, "chat", items=[user("one")], verdict="complete")
    assert fetch(cache, "aborted")["error"] == "unknown_session"
    assert len(cache.samples("itemfold_cache_lag_records")) == 6
    wait_until(lambda: cache.metric("itemfold_cache_lag_records") == 0, "no lag, though markers end the log")
    assert cache.metric("itemfold_cache_sessions") == 1

    cache.kill()
    story.says("two")
    story.end_turn("turn-1")
    publisher.send([("items", event) for event in story.items[1:]], partition=1)
    publisher.send([("identities", event) for event in story.identities[1:]], partition=1)
    cache = start_cache(deployment).ready()

    history = fetch(cache, "chat", after_turn="turn-1")
    assert (texts(history), judgement(history)) == (["one", "two"], ("complete",))
    assert cache.metric("itemfold_cache_events_total", topic="items") == 2
    assert cache.stop() == 0


def test_an_item_as_large_as_an_image_is_served_whole(deployment):
    image = "x" * 30_000_000
    Publisher(deployment.create_topics()).send(said("chat", image, "after").records())

    assert texts(eventually(start_cache(deployment), "chat", verdict="complete")) == [image, "after"]


def test_an_erased_session_leaves_no_text_on_disk_or_in_the_log(deployment):
    publisher = Publisher(deployment.create_topics())
    story = said("chat", "my secret recipe")
    publisher.send(story.records())
    cache = start_cache(deployment, "--log-level", "debug").ready()
    eventually(cache, "chat", verdict="complete")

    def on_disk():
        return files_with("secret recipe", deployment.state_dir("cache"))

    assert on_disk()
    story.close("erased")
    publisher.send([("items", story.items[-1]), ("identities", story.identities[-1])])

    eventually(cache, "chat", error="unknown_session")
    wait_until(lambda: not on_disk(), "the text to leave the disk", 10)
    assert "secret recipe" not in cache.output()


def test_an_unreadable_event_puts_its_session_in_doubt_until_the_next_shows_nothing_was_lost(deployment):
    publisher = Publisher(deployment.create_topics())
    story = said("chat", "one")
    cache = start_cache(deployment).ready()

    publisher.send([*story.records(), ("items", ("chat", b'{"v":2,"type":"item.added"}')), ("items", (None, None))])
    eventually(cache, "chat", verdict="incomplete", reasons=["events_lost"])
    assert cache.metric("itemfold_cache_unreadable_events_total") == 2

    story.end_turn("turn-1")
    publisher.send([("items", story.items[-1])])
    eventually(cache, "chat", verdict="complete")

    story.close()  # Whole epochs can be unreadable too.
    publisher.send([("items", story.items[-1]), *(("items", (session, b"{")) for session in ("chat", "new"))])
    eventually(cache, "new", error="events_lost")
    assert (fetch(cache, "chat")["reasons"], fetch(cache, "never")["error"]) == (["events_lost"], "unknown_session")


def test_a_replaced_history_is_never_complete_while_half_stored(deployment):
    publisher = Publisher(deployment.create_topics())
    story = Story()
    items = story.says(*map(str, range(3000)))
    publisher.send(story.records())
    cache = start_cache(deployment).ready()
    story.retract(0, "replaced")
    for item in items[1:]:
        story.add_again(item)

    publisher.send([("items", event) for event in story.items[3000:]])

    lengths = set()

    def replaced():
        history = fetch(cache, "chat")
        if history["verdict"] == "complete":
            lengths.add(len(history["items"]))
        return 2999 in lengths

    wait_until(replaced, "the new history")
    assert lengths <= {3000, 2999}


def test_records_that_fell_out_of_retention_leave_their_partition_incomplete(deployment):
    publisher = Publisher(deployment.create_topics(2))
    story = said("chat", "one")
    publisher.send(story.records())
    publisher.send(said("elsewhere", "safe").records(), partition=1)
    cache = start_cache(deployment).ready()
    eventually(cache, "chat", verdict="complete")
    cache.kill()
    story.says("lost")
    publisher.send([("items", story.items[-1])])
    admin = AdminClient(deployment.client_settings())
    for done in admin.delete_records([TopicPartition(deployment.topic("items"), 0, -1)]).values():
        done.result(30)

    cache = start_cache(deployment).ready()

    assert fetch(cache, "chat") == {"items": [user("one")], "verdict": "incomplete", "reasons": ["events_lost"]}
    eventually(cache, "elsewhere", verdict="complete")


def recreate_items(deployment):
    admin = AdminClient(deployment.client_settings())
    admin.delete_topics([deployment.topic("items")])[deployment.topic("items")].result(30)
    wait_until(lambda: deployment.topic("items") not in admin.list_topics(timeout=10).topics, "the topic to go")
    deployment.create_topics()


def test_a_recreated_topic_is_noticed_even_when_the_old_offset_is_valid_in_it(deployment):
    Publisher(deployment.create_topics()).send(said("old", "one").records())
    cache = start_cache(deployment).ready()
    eventually(cache, "old", verdict="complete")
    cache.kill()
    recreate_items(deployment)
    Publisher(deployment).send(said("new", *"abcdef").records())

    cache = start_cache(deployment).ready()

    assert judgement(fetch(cache, "old")) == ("incomplete", "events_lost")
    assert texts(eventually(cache, "new", verdict="complete")) == list("abcdef")


def test_a_topic_recreated_under_a_running_cache_is_followed_and_reprocessing_heals_it(deployment):
    story = said("chat", "one", "two")
    Publisher(deployment.create_topics()).send(story.records())
    cache = start_cache(deployment).ready()
    eventually(cache, "chat", verdict="complete")

    recreate_items(deployment)
    eventually(cache, "chat", reasons=["events_lost"])

    Publisher(deployment).send(story.records())
    eventually(cache, "chat", verdict="complete", items=[user("one"), user("two")])


def test_a_cache_refuses_the_topics_of_another_prefix_until_it_is_told_to_move(deployment, tmp_path):
    Publisher(deployment.create_topics()).send(said("chat", "one").records())
    eventually(cache := start_cache(deployment), "chat", verdict="complete")
    assert cache.stop() == 0
    other = "--prefix", Deployment(deployment.address, tmp_path).create_topics().prefix

    assert (wrong := start_cache(deployment, *other)).process.wait(60) == 2
    assert "Check --prefix" in wrong.output()
    eventually(cache := start_cache(deployment).ready(), "chat", verdict="complete")
    assert fetch(cache, "other")["error"] == "unknown_session"
    assert cache.stop() == 0

    eventually(start_cache(deployment, *other, "--forget-gaps").ready(), "chat", items=[user("one")])


def test_the_cache_outlives_its_broker_and_does_not_take_another_cluster_for_it(deployment, tmp_path):
    story = said("chat", "one")
    with Broker(tmp_path / "kafka") as broker, Deployment(broker.address, tmp_path, deployment.prefix) as own:
        Publisher(own.create_topics()).send(story.records())
        cache = start_cache(own).ready()
        eventually(cache, "chat", verdict="complete")

        broker.kill()
        eventually(cache, "chat", items=[user("one")], reasons=["cache_behind"])
        assert [cache.get(path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
        assert fetch(cache, "other")["error"] == "cache_behind"

        broker.start()
        story.says("two")
        Publisher(own).send([("items", story.items[-1]), ("identities", story.identities[-1])])
        eventually(cache, "chat", items=[user("one"), user("two")], verdict="complete")

    Publisher(deployment.create_topics()).send(said("new", *"abcdef").records())
    moved = start_cache(deployment).ready()
    assert judgement(fetch(moved, "chat")) == ("incomplete", "events_lost")


def test_the_token_comes_from_a_file_as_an_editor_saves_it(deployment, tmp_path):
    deployment.create_topics()
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfopen-sesame\r\n")
    cache = start_cache(deployment, "--token-file", tmp_path / "token").ready()

    assert cache.get("/openapi.json")[0] == 401
    status, body, _ = cache.get("/openapi.json", {"Authorization": "Bearer open-sesame"})
    assert (status, json.loads(body)["info"]["title"]) == (200, "itemfold cache")
    assert cache.get("/openapi.json", {"Authorization": "Bearer open-sesame\x01"})[0] == 400
    assert "open-sesame" not in cache.output()

    second = deployment.itemfold("cache", "--state-dir", deployment.state_dir("cache"), "--http-port", 0)
    assert (second.returncode, "another process is using" in second.stderr) == (2, True)


def test_a_new_cache_names_the_topics_that_are_missing(deployment):
    done = deployment.itemfold("cache", "--state-dir", deployment.state_dir(), "--http-port", 0)

    assert done.returncode == 2
    assert f"missing topics: {deployment.topic('items')}" in done.stderr


def test_tokens_of_the_previous_key_outlast_a_rotation(deployment, tmp_path):
    deployment.create_topics()
    old, new, older = (letter * 32 for letter in "abc")
    (tmp_path / "old").write_text(old)
    cache = start_cache(deployment, "--previous-signing-key-file", tmp_path / "old", env={"ITEMFOLD_SIGNING_KEY": new})

    headers = [{"Authorization": f"Bearer {sign(key, 'chat', {}, 600)}"} for key in (old, new, older)]
    assert [cache.ready().get("/v1/sessions", each)[0] for each in headers] == [200, 200, 401]
