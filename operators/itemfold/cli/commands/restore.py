import uuid
from functools import partial
from pathlib import Path
from typing import Any

import click

from itemfold.capture.bindings import Binding
from itemfold.capture.markers import barrier_message
from itemfold.capture.owners import Owner
from itemfold.capture.rollouts.files import default_home
from itemfold.cli.kafka_options import kafka_options, run_async
from itemfold.cli.options import DIRECTORY, blobs_option
from itemfold.cli.restore_options import restore_options, restorer_for
from itemfold.errors import ItemfoldError
from itemfold.kafka.connection import Connection
from itemfold.restore.home import CodexHome
from itemfold.restore.restorer import is_thread_id
from itemfold.wire.printing import printable

_SAID = {
    "kept": "is up to date",
    "written": "is restored",
    "extended": "is brought up to date",
    "replaced": "is replaced",
}


@click.command()
@click.argument("source")
@click.option("--thread", required=True, metavar="ID", help="The id that Codex gave the thread.")
@click.option("--codex-home", type=DIRECTORY, help="The home to write into. By default, CODEX_HOME or ~/.codex.")
@click.option("--session", metavar="ID", help="The thread's session, if several sessions have the thread.")
@click.option(
    "--after-turn", metavar="ID", help="Wait for this turn alone, and do not use Kafka. Give the last that you saw end."
)
@restore_options
@blobs_option
@kafka_options
def restore(
    connection: Connection,
    source: str,
    thread: str,
    codex_home: Path | None,
    session: str | None,
    after_turn: str | None,
    **options: Any,
) -> None:
    """Write a thread and its sub-agents into a Codex home, so that Codex can resume it.

    SOURCE is a cache's URL, a recording, or the output of `fold`. Only a file needs --blobs.

    With a cache, it waits for all that has reached Kafka, and so needs the same Kafka options as a tap.
    """
    if not is_thread_id(thread := thread.strip().lower()):
        raise click.UsageError("--thread takes Codex's id of a thread, which is a UUID")
    restorer, home = restorer_for(source, **options), CodexHome(codex_home or default_home())
    if not after_turn:
        restorer.send_barrier = partial(_send_barrier, connection, is_required=not restorer.allows_incomplete)
    wanted: str | None = thread
    while wanted:
        try:
            answer = restorer.fetch(home, wanted, Binding(session), after_turn=after_turn)
            plans, warnings = outcome = restorer.write(home, answer, lambda _: None)
        except ItemfoldError as error:
            raise ItemfoldError(f"cannot restore the thread {wanted}: {error}") from None
        for plan in reversed(plans):
            what = "sub-agent" if plan.header.spawned_by else "thread"
            click.echo(f"The {what} {plan.log.thread_id} {_SAID[plan.change]}.")
        if any(plan.change == "replaced" for plan in plans):
            warnings.append(
                f"The copy that was here had gone another way, and is kept under {home.replaced_folder}."
                " If it has turns that were never published, give that folder to `itemfold publish`."
            )
        for warning in warnings:
            click.echo(printable(warning), err=True)
        wanted = outcome.missing_parent(home)


def _send_barrier(connection: Connection, session: str, *, is_required: bool) -> tuple[str, bool] | None:
    from itemfold.kafka.raw_topic import raw_topic  # A restore from a file needs no Kafka client.

    async def send(name: str) -> tuple[str, bool]:
        async with raw_topic(connection) as topic:
            await topic.send([Owner(session).record(barrier_message(name))])
        return name, True

    try:
        return run_async(send(uuid.uuid4().hex))
    except ItemfoldError as error:
        problem = f"only Kafka can show that the cache has its last turns, and {error}"
    if is_required:
        raise ItemfoldError(f"{problem}. To do without Kafka, pass --after-turn or --allow-incomplete")
    click.echo(printable(f"Going on, although {problem}."), err=True)
    return None
