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
@setting("--state-dir", type=DIRECTORY, required=True, help="For the local copy of the state. One for each instance.")
@setting("--http-port", type=click.IntRange(0, 65535), default=9464, help="For /metrics, /healthz and /readyz.")
@setting("--http-host", default="127.0.0.1")
@setting("--instance-id", help="Static membership: a restart within the session timeout moves no partitions.")
@setting("--commit-interval-ms", type=click.IntRange(1, 10_000), default=250, help="For what nobody waits on.")
@setting("--session-timeout-ms", type=click.IntRange(min=1000), default=30_000, help="When a silent instance is out.")
@idle_retention_option
@days_option("--erased-retention-days", ERASED_RETENTION_MS, "Refuse an erased session for this long.")
@setting("--stuck-seconds", type=POSITIVE, default=120, help="/healthz fails once a loop has not turned for so long.")
@compression_option
@setting("--cloudevents", is_flag=True, help="Add binary-mode CloudEvents headers to the outputs.")
@setting("--accept-input-gap", is_flag=True, help="Go on after input was lost, and mark open sessions incomplete.")
@fold_options
@kafka_options
def run(**options: Any) -> None:
    """Run the operator. SIGTERM commits what has been folded, and exits 0."""
    config = OperatorConfig(**options)
    # The state is large and has no cycles, so the collector would only walk it again and again.
    gc.freeze()
    gc.set_threshold(50_000)

    async def until_stopped() -> None:
        await run_operator(config, stop_signal())

    run_async(until_stopped())
