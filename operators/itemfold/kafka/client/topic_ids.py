"""Topic ids, which tell a topic from an earlier one with its name. aiokafka 0.15 does not ask for them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.protocol.types import Boolean, CompactArray, CompactString, Int16, Int32, Int64, Schema

from itemfold.kafka.client.internals.network import send_request

TEXT = CompactString("utf-8")
NODES = CompactArray(Int32)


def _flexible(**fields: Any) -> Schema:
    return Schema(*fields.items(), tagged_fields=())


_BROKER = _flexible(node=Int32, host=TEXT, port=Int32, rack=TEXT)
_PARTITION = _flexible(error=Int16, index=Int32, leader=Int32, epoch=Int32, replicas=NODES, isr=NODES, offline=NODES)
_TOPIC = _flexible(
    error=Int16,
    topic=TEXT,
    id_high=Int64,
    id_low=Int64,
    is_internal=Boolean,
    partitions=CompactArray(_PARTITION),
    operations=Int32,
)


class _ResponseV10(Response):  # type: ignore[misc]
    API_KEY, API_VERSION = 3, 10
    SCHEMA = _flexible(
        throttle_ms=Int32,
        brokers=CompactArray(_BROKER),
        cluster_id=TEXT,
        controller=Int32,
        topics=CompactArray(_TOPIC),
        operations=Int32,
    )


class _RequestV10(RequestStruct):  # type: ignore[misc]
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 10, _ResponseV10
    SCHEMA = _flexible(
        topics=CompactArray(_flexible(id_high=Int64, id_low=Int64, topic=TEXT)),
        create=Boolean,
        cluster_operations=Boolean,
        topic_operations=Boolean,
    )


class _Metadata(Request[MetadataRequest_v4 | _RequestV10]):  # type: ignore[misc]
    API_KEY = 3

    def __init__(self, topics: list[str]) -> None:
        self._topics = topics

    def build(self, version: Any) -> Any:
        if version is MetadataRequest_v4:
            return version(self._topics, False)
        return version([(0, 0, topic) for topic in self._topics], False, False, False)


class TopicInfo(NamedTuple):
    id: str
    partitions: int


async def describe_topics(admin: AIOKafkaAdminClient, topics: Iterable[str]) -> dict[str, TopicInfo]:
    """Return the topics that exist.

    Before Kafka 2.8 there are no topic ids, and the cluster's id and the name must do.
    """
    metadata = (await send_request(admin, _Metadata(list(topics)))).to_object()
    return {
        topic["topic"]: TopicInfo(
            f"{metadata['cluster_id']}/{topic['topic']}/{topic.get('id_high', 0):x}/{topic.get('id_low', 0):x}",
            len(topic["partitions"]),
        )
        for topic in metadata["topics"]
        if topic["partitions"]
    }
