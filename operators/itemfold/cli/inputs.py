"""What `fold` and `publish` share: their input files, and what is said about them."""

from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

from itemfold.capture.rollouts.reader import Report
from itemfold.cli.options import EXISTING_FILE, Function
from itemfold.wire.printing import printable

SAMPLE = files("itemfold") / "samples" / "two-rebuilds.jsonl"


def is_output(path: Path) -> bool:
    """Return whether a path is a folder that `fold` wrote."""
    return (path / "items.jsonl").is_file()


def _refuse_outputs(_context: click.Context, _argument: click.Parameter, paths: tuple[Path, ...]) -> tuple[Path, ...]:
    if folder := next(filter(is_output, paths), None):
        raise click.UsageError(
            printable(f"{folder} holds the output of `fold`. Give the recordings or rollouts that it was made from")
        )
    return paths


def input_options(command: Function) -> Function:
    """Add FILES, and the options that `thread_sessions` reads."""
    path = click.Path(exists=True, allow_dash=True, path_type=Path)
    options: list[Callable[[Function], Function]] = [
        click.argument("files", nargs=-1, required=True, type=path, callback=_refuse_outputs),
        click.option(
            "--thread",
            "pairs",
            multiple=True,
            metavar="THREAD=SESSION",
            help="Put a thread's rollouts, with its forks and sub-agents, into this session. You can repeat it.",
        ),
        click.option("--threads-file", type=EXISTING_FILE, help="A file with one THREAD=SESSION pair a line."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def thread_sessions(pairs: tuple[str, ...], file: Path | None) -> dict[str, str]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines() if file else []
    except UnicodeDecodeError:
        raise click.UsageError(printable(f"{file} is not UTF-8 text. Save it as UTF-8")) from None
    sessions: dict[str, str] = {}
    for pair in filter(str.strip, [*lines, *pairs]):
        thread, _, session = (part.strip() for part in pair.partition("="))
        if not (thread and session and session.isprintable()):
            raise click.UsageError(
                printable(f"'{pair}' is not THREAD=SESSION. Give a thread's id, `=` and a session id")
            )
        if sessions.setdefault(thread, session) != session:
            raise click.UsageError(printable(f"the thread {thread} is given two sessions. Keep one of them"))
    return sessions


def report_bad_files(report: Report) -> None:
    for message in report.bad_files:
        click.echo(printable(message), err=True)


def unknown_lines(counts: dict[str, Any]) -> str:
    return printable(", ".join(f"{count:,} {name}" for name, count in counts.items()))
