import re

import click

from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.cli.options import max_record_bytes_option, setting
from itemfold.kafka.connection import Connection
from itemfold.kafka.provisioning import SettingOverride, create_topics
from itemfold.kafka.topics import ALL_TOPICS, STATE


@click.group()
def topics() -> None:
    """Manage a deployment's topics."""


@topics.command()
@setting(
    "--partitions",
    type=click.IntRange(min=1),
    required=True,
    help="The partition count of all seven topics. It limits the number of operators, and cannot be changed later.",
)
@setting(
    "--replication-factor",
    type=click.IntRange(min=1),
    help="How many brokers keep each partition. By default, the broker's setting.",
)
@setting(
    "--topic-config",
    multiple=True,
    metavar="[TOPIC:]NAME=VALUE",
    help="A setting such as retention.ms=2592000000, for one topic or for all. Of those for all, `state` takes "
    "only min.insync.replicas and max.message.bytes. An empty value leaves it to the cluster. You can repeat it.",
)
@max_record_bytes_option
@kafka_options
def create(
    connection: Connection,
    partitions: int,
    replication_factor: int | None,
    topic_config: tuple[str, ...],
    max_record_bytes: int,
) -> None:
    """Create the topics that are missing, and check the rest. A topic that exists is never changed.

    If you create the topics another way, give them all one partition count, and a max.message.bytes that is 1 MiB above
    --max-record-bytes. Give `state` cleanup.policy=compact, a segment.bytes of 128 MiB, and a segment.ms and
    delete.retention.ms of one day. Give the others cleanup.policy=delete.
    """
    created = run_async(
        create_topics(
            connection, partitions, replication_factor or -1, max_record_bytes, list(map(_choice, topic_config))
        )
    )
    for topic in map(connection.topic, ALL_TOPICS):
        click.echo(f"{'created' if topic in created else 'exists '} {topic}")


def _choice(text: str) -> SettingOverride:
    found = re.fullmatch(r"(?:([\w-]+):)?([\w.]+)=(.*)", text)
    if not found or found[1] not in (None, *ALL_TOPICS):
        raise click.UsageError(
            f"--topic-config takes [TOPIC:]NAME=VALUE, where TOPIC is one of {', '.join(ALL_TOPICS)}"
        )
    if found[2] == "cleanup.policy" and (found[1] == STATE) != ("compact" in found[3]):
        raise click.UsageError(
            "the state topic must be compacted, and compacting any other would lose events. Leave cleanup.policy out"
        )
    return found[1], found[2], found[3]
