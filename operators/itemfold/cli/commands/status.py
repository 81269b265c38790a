import json

import click
import msgspec

from itemfold.cli.columns import table
from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.kafka.connection import Connection
from itemfold.kafka.status import read_status

COLUMNS = ("partition", "owner", "host", "committed", "end", "lag")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@kafka_options
def status(connection: Connection, as_json: bool) -> None:
    """Show each partition's owner and lag. No operator needs to be running.

    Kafka drops the offsets of a group that has been empty for a week. All input then shows as lag, although the
    operator will go on from its state.
    """
    found = run_async(read_status(connection))
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(found)))
        return
    click.echo(f"group {found.group}: {found.state}, instances {found.instances}, lag {found.lag}")
    click.echo(table(COLUMNS, ([getattr(row, column) for column in COLUMNS] for row in found.partitions)))
    for row in found.partitions:
        if row.lost:
            click.echo(f"partition {row.partition}: retention removed {row.lost} offsets before they were folded")
    if any(row.lost for row in found.partitions):
        click.echo("Raise the raw topic's retention, and then start `itemfold run` once with --accept-input-gap.")
