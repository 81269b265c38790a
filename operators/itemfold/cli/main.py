"""The entry point. A subcommand's module is imported only when it is used, so each starts fast."""

import gc
from importlib import import_module
from typing import Any

import click

from itemfold.errors import ItemfoldError
from itemfold.wire.printing import printable

COMMANDS = (
    "demo",
    "fold",
    "history",
    "transcript",
    "sessions",
    "inspect",
    "usage",
    "topics",
    "publish",
    "tap",
    "restore",
    "run",
    "cache",
    "status",
    "explain",
    "dead-letters",
    "export",
    "token",
    "erase",
)


class Failure(click.ClickException):
    exit_code = 2  # 1 means that `fold` or `publish` finished, but rejected a line.


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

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
            raise Failure(printable(str(error)) or "Kafka did not answer in time") from None


@click.group(cls=Commands, context_settings={"max_content_width": 110, "help_option_names": ["-h", "--help"]})
@click.version_option(package_name="itemfold")
def main() -> None:
    """Fold Codex App Server events into one history per conversation, with stable public ids."""
