import json

import click
import msgspec

from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.cli.options import printable
from itemfold.kafka.connection import Connection
from itemfold.kafka.status import Status, read_status

COLUMNS = ("partition", "owner", "host", "committed", "end", "lag")


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@kafka_options
def status(connection: Connection, as_json: bool) -> None:
    """Show each partition's owner and lag."""
    found = run_async(read_status(connection))
    if as_json:
        click.echo(json.dumps(msgspec.to_builtins(found)))
        return
    click.echo(f"group {found.group}: {found.state}, instances {found.instances}, lag {found.lag}")
    click.echo(_table(found))
    for row in found.partitions:
        if row.lost:
            click.echo(f"partition {row.partition}: retention removed {row.lost} offsets before they were folded")


def _table(found: Status) -> str:
    rows = [[column.upper() for column in COLUMNS]]
    for partition in found.partitions:
        values = (getattr(partition, column) for column in COLUMNS)
        rows.append(["-" if value is None else printable(str(value)) for value in values])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
