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


def input_options(command: Function) -> Function:
    """Add FILES, and the options that `thread_sessions` reads."""
    options: list[Callable[[Function], Function]] = [
        click.argument("files", nargs=-1, required=True, type=click.Path(exists=True, allow_dash=True, path_type=Path)),
        click.option(
            "--thread",
            "pairs",
            multiple=True,
            metavar="THREAD=SESSION",
            help="The session of a thread's rollouts, and of its family's.",
        ),
        click.option("--threads-file", type=EXISTING_FILE, help="The same for many threads, with one pair a line."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def thread_sessions(pairs: tuple[str, ...], file: Path | None) -> dict[str, str]:
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines() if file else []
    except UnicodeDecodeError:
        raise click.UsageError(printable(f"{file} is not UTF-8 text")) from None
    sessions: dict[str, str] = {}
    for pair in filter(str.strip, [*lines, *pairs]):
        thread, _, session = (part.strip() for part in pair.partition("="))
        if not (thread and session and session.isprintable()):
            raise click.UsageError(printable(f"'{pair}' is not THREAD=SESSION"))
        if sessions.setdefault(thread, session) != session:
            raise click.UsageError(printable(f"the thread {thread} is given two sessions"))
    return sessions


def report_bad_files(report: Report) -> None:
    for message in report.bad_files:
        click.echo(printable(message), err=True)


def unknown_lines(counts: dict[str, Any]) -> str:
    return printable(", ".join(f"{count:,} {name}" for name, count in counts.items()))
