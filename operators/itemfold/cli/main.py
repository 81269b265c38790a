"""The entry point. A subcommand's module is imported only when it is used, so each starts fast."""

import gc
from importlib import import_module
from typing import Any

import click

from itemfold.errors import ItemfoldError
from itemfold.wire.printing import printable

TASKS = {
    "Try it, with no broker": {
        "demo": "Fold a bundled recording, and show the result.",
        "fold": "Turn recordings or Codex rollouts into files of events.",
    },
    "Record and resume conversations": {
        "tap": "Run a Codex App Server, and record its events.",
        "publish": "Send recordings or Codex rollouts to Kafka.",
        "restore": "Write a thread into a Codex home, ready to resume.",
    },
    "Read conversations": {
        "inspect": "Browse recordings or a Codex home in a web page.",
        "sessions": "List and search sessions.",
        "transcript": "Print what a person saw of a session.",
        "history": "Print the items from which a thread can be rebuilt.",
    },
    "Measure cost and use": {
        "usage": "Print tokens and dollars.",
        "export": "Write Delta Lake tables, or send OpenTelemetry traces.",
    },
    "Run it on Kafka": {
        "topics": "Create the topics.",
        "run": "Run the operator, which folds the raw topic.",
        "cache": "Serve histories, transcripts and the inspector.",
        "token": "Print a cache token that is limited to one tenant.",
        "erase": "Delete sessions everywhere, and print a receipt.",
    },
    "Find out what went wrong": {
        "status": "Show each partition's owner and lag.",
        "dead-letters": "List the records that the operator rejected.",
        "explain": "Show what became of each record of a session, and why.",
    },
}
"""The summaries are here so that `--help` imports no command."""
COMMANDS = [name for summaries in TASKS.values() for name in summaries]


class Failure(click.ClickException):
    exit_code = 2  # 1 means that a command finished, but left something out.


class Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:
            raise click.NoSuchCommand(error.command_name, possibilities=COMMANDS, ctx=ctx) from None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for task, summaries in TASKS.items():
            with formatter.section(task):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in summaries.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        name = cmd_name.replace("-", "_")
        gc.disable()  # Imports make many objects and no garbage.
        try:
            command: click.Command = getattr(import_module(f"itemfold.cli.commands.{name}"), name)
        finally:
            gc.freeze()
            gc.enable()
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one.
        except (ItemfoldError, OSError) as error:
            raise Failure(printable(_message(error))) from None


def _message(error: Exception) -> str:
    if (
        isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError | PermissionError)
        and error.filename
    ):
        return f"cannot use {error.filename}: {error.strerror}. Check that path and its permissions"
    return str(error) or "Kafka did not answer. Check --bootstrap-servers"


@click.group(
    cls=Commands,
    epilog="For a command's options, run `itemfold COMMAND --help`.",
    context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="itemfold")
def main() -> None:
    """Keep one clean, durable history for each Codex conversation, to resume, to show and to bill."""
