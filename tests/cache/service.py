"""Driving a real cache: events go in through Kafka transactions, and answers come out over HTTP."""

import json
from urllib.parse import quote, urlencode

import msgspec

from tests.support.waiting import wait_until


def start_cache(deployment, *arguments, **options):
    return deployment.start("cache", "--state-dir", deployment.state_dir("cache"), *arguments, **options)


class Publisher:
    def __init__(self, deployment):
        self._deployment = deployment
        self._producer = deployment.producer(**{"transactional.id": f"{deployment.prefix}.stories"})
        self._producer.init_transactions(30)

    def send(self, records, *, commit=True, partition=0):
        self._producer.begin_transaction()
        for topic, event in records:
            key, value = event if isinstance(event, tuple) else (event.session, msgspec.json.encode(event))
            self._producer.produce(self._deployment.topic(topic), value, key, partition=partition)
        assert self._producer.flush(30) == 0
        (self._producer.commit_transaction if commit else self._producer.abort_transaction)(30)


def history_path(session, **query):
    return f"/v1/sessions/{quote(session, safe='')}/history?{urlencode(query)}"


def fetch(cache, session, **query):
    """The body as JSON: a history, or a problem."""
    return json.loads(cache.get(history_path(session, **query))[1] or "{}")


def eventually(cache, session, **wanted):
    """Wait until the answer has these fields, and return it."""

    def matching():
        answer = fetch(cache, session)
        return all(answer.get(name) == value for name, value in wanted.items()) and answer

    return wait_until(matching, lambda: f"{wanted}, not {fetch(cache, session)}\n{cache.output()[-2000:]}")
