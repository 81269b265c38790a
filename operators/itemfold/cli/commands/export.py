import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click
from aiohttp import web

from itemfold.analytics.batch import ExportOptions
from itemfold.analytics.export import Exporter, Lines, Sink, TableSink, export_folder
from itemfold.analytics.masking import Masker
from itemfold.analytics.warehouse import Warehouse
from itemfold.capture.lines import read_lines
from itemfold.cli.inputs import is_output
from itemfold.cli.kafka_options import kafka_options, run_async, stop_signal
from itemfold.cli.options import DIRECTORY, prices_option, setting
from itemfold.cli.outputs import MAX_EVENT_BYTES, EventFiles
from itemfold.cli.progress import showing
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.observe.http import add_service_routes, serving
from itemfold.observe.metrics import ExportMetrics
from itemfold.pricing.prices import Prices

if TYPE_CHECKING:
    from itemfold.analytics.traces.outbox import Outbox
    from itemfold.analytics.traces.sending import Sender


@click.command()
@click.argument("path", metavar="[PATH]", required=False, type=click.Path(exists=True, path_type=Path))
@setting(
    "--tables",
    metavar="DIR|s3://BUCKET/PREFIX",
    help="Where the tables are, or are to be created. Run one export for each set of tables.",
)
@setting(
    "--otlp",
    metavar="URL",
    help="Send traces to this OTLP/HTTP receiver, in place of writing tables. A URL with no path gets /v1/traces.",
)
@setting(
    "--state-dir", type=DIRECTORY, help="With --otlp and no PATH, the folder for the offsets and the unsent turns."
)
@setting(
    "--text",
    is_flag=True,
    help="Export conversation text too. Keys, tokens and passwords of common shapes are masked, but some may be "
    "missed.",
)
@click.option(
    "--mask",
    "patterns",
    multiple=True,
    metavar="REGEX",
    help="With --text, mask what matches this too. You can repeat it.",
)
@setting(
    "--keep-label",
    "kept_labels",
    multiple=True,
    metavar="KEY",
    help="A label that stays on the usage of an erased session. By default, none does. You can repeat it.",
)
@prices_option
@click.option("--reprice", is_flag=True, help="Price all stored responses again before exporting.")
@setting(
    "--commit-seconds",
    type=click.FloatRange(0.1, 3600),
    default=10,
    help="How often to commit. A batch of 100,000 events is committed sooner.",
)
@click.option("--once", is_flag=True, help="Exit when all that Kafka had at the start has been exported.")
@click.option(
    "--accept-gap",
    is_flag=True,
    help="Go on after retention has removed events that were not exported. Without it, that stops the export.",
)
@setting(
    "--http-port", type=click.IntRange(0, 65535), default=9465, help="The port for /metrics, /healthz and /readyz."
)
@setting("--http-host", default="127.0.0.1", help="The address to listen on.")
@kafka_options
def export(
    connection: Connection,
    path: Path | None,
    tables: str | None,
    otlp: str | None,
    state_dir: Path | None,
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
    """Write Delta Lake tables, or send OpenTelemetry traces.

    Give either --tables or --otlp. Without PATH, the command reads Kafka until it is stopped. PATH is the output of
    `fold`. With --otlp it can also be a Codex home or a recording.
    """
    if bool(tables) == bool(otlp):
        raise click.UsageError("give either --tables or --otlp. To have both, run two exports")
    if patterns and not text:
        raise click.UsageError("without --text there is nothing for --mask to mask. Add --text, or leave --mask out")
    if otlp and (kept_labels or reprice):
        raise click.UsageError("--keep-label and --reprice are for --tables. Leave them out with --otlp")
    if otlp and not (path or state_dir):
        raise click.UsageError("to send traces from Kafka, give --state-dir")
    if tables and path and not is_output(path):
        raise click.UsageError("PATH has no items.jsonl. Run `itemfold fold` first, and give its --out folder")
    options = ExportOptions(Masker(patterns) if text else None, kept_labels, prices=Prices(prices_file))
    metrics = ExportMetrics()
    gc.set_threshold(100_000)  # A batch is large, and has no cycles.

    async def from_kafka(sink: Sink, deliver: Callable[[int, bool], None] | None = None) -> None:
        exporter, app = Exporter(connection, sink, metrics, deliver), web.Application()
        add_service_routes(app, metrics.registry, health=lambda: None, ready=lambda: exporter.problem)
        async with AsyncExitStack() as stack:
            if not once:
                await stack.enter_async_context(serving(app, http_host, http_port))
            await exporter.run(commit_seconds, stop_signal(), once=once, accept_gap=accept_gap)

    if otlp:
        with _traces(otlp, None if path else state_dir, options, metrics) as (outbox, sender):
            if path:
                _send_files(path, outbox, sender)
            else:
                run_async(from_kafka(outbox, sender.deliver))
        return
    warehouse = Warehouse(str(tables), create=True)
    with showing("Pricing"):
        warehouse.upgrade(options.prices, reprice=reprice)
    if path:
        with showing("Exporting"):
            count = export_folder(warehouse, options, path, _lines)
        click.echo(f"exported {count:,} events")
    else:
        run_async(from_kafka(TableSink(warehouse, options)))


@contextmanager
def _traces(
    url: str, state_dir: Path | None, options: ExportOptions, metrics: ExportMetrics
) -> Iterator[tuple["Outbox", "Sender"]]:
    try:
        from itemfold.analytics.traces import outbox, sending, spans
    except ImportError:
        raise ItemfoldError("traces need the extra: pip install 'itemfold[otlp]'") from None
    with outbox.open_outbox(state_dir, options.mask) as opened:
        writer = spans.SpanWriter(options.prices, with_text=bool(options.mask))
        yield opened, sending.Sender(url, opened, writer, metrics)


def _send_files(path: Path, outbox: "Outbox", sender: "Sender") -> None:
    files = EventFiles.at([path], ["items", "activity"])
    with showing("Sending", files.progress):
        sender.send_files(event for _, event in files.events())
    click.echo(f"sent {sender.spans:,} spans")
    for count, what in (
        (outbox.count(), "Turns that may still be running, and were not sent"),
        (sender.timeless, "Turns that have no times, and were not sent"),
    ):
        if count:
            click.echo(f"{what}: {count:,}", err=True)
    if files.report_faults() or sender.rejected:
        sys.exit(1)


def _lines(path: Path) -> Lines:
    with path.open("rb") as file:
        yield from ((number, line) for number, line, _ in read_lines(file, MAX_EVENT_BYTES))
