import gc
from typing import Any

import click

from itemfold.cli.fold_options import POSITIVE, days_option, fold_options, idle_retention_option
from itemfold.cli.kafka_options import compression_option, kafka_options, run_async, stop_signal
from itemfold.cli.options import DIRECTORY, setting
from itemfold.operator.config import OperatorConfig
from itemfold.operator.instance import run_operator
from itemfold.state.erasures import ERASED_RETENTION_MS


@click.command()
@setting(
    "--state-dir",
    type=DIRECTORY,
    required=True,
    help="The folder for a local copy of the state. Each instance needs its own.",
)
@setting(
    "--http-port", type=click.IntRange(0, 65535), default=9464, help="The port for /metrics, /healthz and /readyz."
)
@setting("--http-host", default="127.0.0.1", help="The address to listen on.")
@setting(
    "--instance-id",
    help="A stable name for this instance. With one, a restart within --session-timeout-ms moves no partitions.",
)
@setting(
    "--commit-interval-ms",
    type=click.IntRange(1, 10_000),
    default=250,
    help="How often to commit output that nobody waits for, such as deltas. A longer interval costs less CPU, and"
    " delays that output.",
)
@setting(
    "--session-timeout-ms",
    type=click.IntRange(min=1000),
    default=30_000,
    help="How long a silent instance keeps its partitions.",
)
@idle_retention_option
@days_option(
    "--erased-retention-days", ERASED_RETENTION_MS, "Refuse an erased session this long, by the records' timestamps."
)
@setting(
    "--stuck-seconds", type=POSITIVE, default=120, help="/healthz fails once a loop has made no progress for this long."
)
@compression_option
@setting("--cloudevents", is_flag=True, help="Add binary-mode CloudEvents headers to the outputs.")
@setting(
    "--accept-input-gap",
    is_flag=True,
    help="Go on after retention has removed unread input, and mark the open sessions incomplete. Use it for one start.",
)
@fold_options
@kafka_options
def run(**options: Any) -> None:
    """Run the operator, which folds the raw topic into the output topics.

    On SIGTERM it commits what it has folded, and exits 0.

    Give all instances the same --namespace, --no-deltas, --max-record-bytes, --erase-with-last-thread, --cloudevents
    and retention days. Otherwise the output depends on which instance owns a partition.
    """
    config = OperatorConfig(**options)
    # The state is large and has no cycles, so the collector would only walk it again and again.
    gc.freeze()
    gc.set_threshold(50_000)

    async def until_stopped() -> None:
        await run_operator(config, stop_signal())

    run_async(until_stopped())
