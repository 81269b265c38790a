import click

from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.cli.options import max_record_bytes_option, setting
from itemfold.kafka.connection import Connection
from itemfold.kafka.topics import ALL_TOPICS, create_topics


@click.group()
def topics() -> None:
    """Manage a deployment's topics."""


@topics.command()
@setting("--partitions", type=click.IntRange(min=1), required=True, help="It cannot be changed later.")
@setting("--replication-factor", type=click.IntRange(min=1), help="By default, the broker's.")
@max_record_bytes_option
@kafka_options
def create(connection: Connection, partitions: int, replication_factor: int | None, max_record_bytes: int) -> None:
    """Create the topics that are missing, and check the rest."""
    created = run_async(create_topics(connection, partitions, replication_factor or -1, max_record_bytes))
    for topic in map(connection.topic, ALL_TOPICS):
        click.echo(f"{'created' if topic in created else 'exists '} {topic}")
