import gc
from contextlib import AsyncExitStack
from pathlib import Path

import click
from aiohttp import web

from itemfold.analytics.batch import ExportOptions
from itemfold.analytics.export import Exporter, Lines, TableSink, export_folder
from itemfold.analytics.masking import Masker
from itemfold.analytics.warehouse import Warehouse
from itemfold.capture.lines import read_lines
from itemfold.cli.kafka_options import kafka_options, run_async, stop_signal
from itemfold.cli.options import prices_option, setting
from itemfold.cli.outputs import MAX_EVENT_BYTES, is_output
from itemfold.cli.progress import showing
from itemfold.kafka.connection import Connection
from itemfold.observe.http import add_service_routes, serving
from itemfold.observe.metrics import ExportMetrics
from itemfold.pricing.prices import Prices


@click.command()
@click.argument(
    "folded", metavar="[DIR]", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path)
)
@setting("--tables", required=True, metavar="DIR|s3://BUCKET/PREFIX", help="Where the tables are, or will be.")
@setting("--text", is_flag=True, help="Keep conversation text, with secrets masked as far as they are recognised.")
@click.option("--mask", "patterns", multiple=True, metavar="REGEX", help="Mask this too. Repeat it.")
@setting("--keep-label", "kept_labels", multiple=True, metavar="KEY", help="Stays on erased usage. Repeat it.")
@prices_option
@click.option("--reprice", is_flag=True, help="First price all stored responses again.")
@setting("--commit-seconds", type=click.FloatRange(0.1, 3600), default=10)
@click.option("--once", is_flag=True, help="Exit when all that Kafka had at the start is exported.")
@click.option("--accept-gap", is_flag=True, help="Go on after events have left a topic unexported.")
@setting("--http-port", type=click.IntRange(0, 65535), default=9465, help="For /metrics, /healthz and /readyz.")
@setting("--http-host", default="127.0.0.1")
@kafka_options
def export(
    connection: Connection,
    folded: Path | None,
    tables: str,
    text: bool,
    patterns: tuple[str, ...],
    kept_labels: tuple[str, ...],
    prices_file: Path | None,
    reprice: bool,
    commit_seconds: float,
    once: bool,
    accept_gap: bool,
    http_port: int,
    http_host: str,
) -> None:
    """Keep Delta tables current, from Kafka or from DIR, the output of `fold`."""
    if patterns and not text:
        raise click.UsageError("without --text there is nothing for --mask to mask")
    if folded and not is_output(folded):
        raise click.UsageError("DIR is the --out of `itemfold fold`, and has items.jsonl")
    options = ExportOptions(Masker(patterns) if text else None, kept_labels, prices=Prices(prices_file))
    warehouse = Warehouse(tables, create=True)
    with showing("Pricing"):
        warehouse.upgrade(options.prices, reprice=reprice)
    gc.set_threshold(100_000)  # A batch is large, and has no cycles.

    async def from_kafka() -> None:
        metrics, app = ExportMetrics(), web.Application()
        exporter = Exporter(connection, TableSink(warehouse, options), metrics)
        add_service_routes(app, metrics.registry, health=lambda: None, ready=lambda: exporter.problem)
        async with AsyncExitStack() as stack:
            if not once:
                await stack.enter_async_context(serving(app, http_host, http_port))
            await exporter.run(commit_seconds, stop_signal(), once=once, accept_gap=accept_gap)

    if folded:
        with showing("Exporting"):
            count = export_folder(warehouse, options, folded, _lines)
        click.echo(f"exported {count:,} events")
    else:
        run_async(from_kafka())


def _lines(path: Path) -> Lines:
    with path.open("rb") as file:
        yield from ((number, line) for number, line, _ in read_lines(file, MAX_EVENT_BYTES))
