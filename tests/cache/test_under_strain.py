"""Large transactions, large histories and clients that do not read."""

import json
import socket
from contextlib import ExitStack

from tests.cache.service import Publisher, eventually, fetch, history_path, start_cache
from tests.cache.stories import Story, assistant, call, texts
from tests.support.waiting import wait_until


def test_part_of_a_transaction_is_never_complete(deployment):
    publisher, story = Publisher(deployment.create_topics()), Story()
    story.says("first")
    publisher.send(story.records())
    cache = start_cache(deployment).ready()
    for number in range(5000):
        story.says(str(number))
    seen = set()

    def has_it_all():
        history = fetch(cache, "chat", wait_ms=0)
        seen.add((len(history["items"]), history["verdict"]))
        return (5001, "complete") in seen

    records = story.records()
    publisher.send([record for record in records if record[0] == "identities"])
    wait_until(lambda: cache.metric("itemfold_cache_events_total", topic="identities") > 5000, "the identities")
    publisher.send([record for record in records if record[0] == "items"])
    wait_until(has_it_all, "the whole transaction")

    assert {count for count, verdict in seen if verdict == "complete"} <= {1, 5001}


def test_a_large_history_is_the_same_and_clients_that_never_read_it_hold_up_nobody(deployment):
    publisher, large, small = Publisher(deployment.create_topics()), Story("large"), Story("small", epoch="other")
    said = [f"{number} {'x' * 20_000}" for number in range(500)]
    for text in said:
        large.add(assistant(text, id="msg_1"))
    large.add(call("call_0"))
    small.says("hi")
    publisher.send([*large.records(), *small.records()])
    cache = start_cache(deployment).ready()

    with ExitStack() as stack:
        for _ in range(12):
            client = stack.enter_context(socket.create_connection(("127.0.0.1", cache.port)))
            client.sendall(f"GET {history_path('large')} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        assert texts(eventually(cache, "small", verdict="complete")) == ["hi"]
        _, body, headers = cache.get(history_path("large"))

    history = json.loads(body)
    assert [item["content"][0]["text"] for item in history["items"][:500]] == said
    assert [item.get("id") for item in history["items"][:2]] == ["msg_1", None]
    assert sorted(history["reasons"]) == ["repeated_item_id", "unanswered_call"]
    assert cache.get(history_path("large"), {"If-None-Match": headers["ETag"]})[0] == 304
