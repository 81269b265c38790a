"""The plain job on Quix Streams. Arguments: broker, input topic, group (also the outputs' prefix), state directory."""

import sys
import uuid

from quixstreams import Application

RAW_ITEM = "rawResponseItem/completed"
broker, raw, group, state_dir = sys.argv[1:]

app = Application(
    broker_address=broker,
    consumer_group=group,
    state_dir=state_dir,
    processing_guarantee="exactly-once",
    commit_interval=0.1,
    auto_offset_reset="earliest",
    # By default an idle poll delays the commit by a second, and a full prefetch queue stops fetching for as long.
    consumer_poll_timeout=0.02,
    consumer_extra_config={"fetch.queue.backoff.ms": 10, "socket.nagle.disable": True},
    producer_extra_config={"compression.type": "lz4", "linger.ms": 100, "socket.nagle.disable": True},
)
items, identities, activity = (app.topic(f"{group}.{name}") for name in ("items", "identities", "activity"))


def is_about_an_item(message):
    method = message.get("method", "")
    return method == RAW_ITEM or method.startswith("item/")


def deduplicate(message, state):
    if message["method"] != RAW_ITEM:
        return [message]
    item = message["params"]["item"]
    provider_id = item["id"]
    key = f"{item['type']}/{provider_id}"  # The state is already scoped to the record's key, the session.
    if state.exists(key):
        return []
    item["id"] = public_id = str(uuid.uuid4())
    state.set(key, public_id)
    return [{"item_id": public_id, "item": item}, {"public_id": public_id, "provider_id": provider_id}]


def route(value, *_):
    return activity if "method" in value else items if "item" in value else identities


# One chain with a routing function, because Quix copies every value that it sends down two branches.
messages = app.dataframe(app.topic(raw)).filter(is_about_an_item).set_headers(lambda *_: None)
messages.apply(deduplicate, stateful=True, expand=True).to_topic(route)
app.run()
