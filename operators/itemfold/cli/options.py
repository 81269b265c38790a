"""Options that several commands share, and the rule that each has an ITEMFOLD_* variable."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from itemfold.wire.labels import checked_labels
from itemfold.wire.records import MAX_RECORD_BYTES

Function = TypeVar("Function", bound=Callable[..., Any])

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)


def setting(flag: str, *names: str, **attributes: Any) -> Callable[[Function], Function]:
    """An option that also reads its variable: `--state-dir` reads ITEMFOLD_STATE_DIR."""
    variable = "ITEMFOLD_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, show_default=True, **attributes)


def secret(file: Path | None, variable: str) -> str | None:
    """A secret from its file, or else from its variable. Never from a flag, which `ps` would show."""
    if file is None:
        return os.environ.get(variable)
    try:
        return file.read_text(encoding="utf-8-sig").strip("\r\n")
    except UnicodeDecodeError:
        raise click.UsageError(f"{file} is not UTF-8 text") from None


def printable(text: str) -> str:
    """Users' text with control characters escaped, so that it cannot drive a terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


max_record_bytes_option = setting(
    "--max-record-bytes",
    type=click.IntRange(min=1024),
    default=MAX_RECORD_BYTES,
    help="Refuse larger input records.",
)

blobs_option = setting("--blobs", metavar="DIR|s3://BUCKET/PREFIX", help="Where long strings are kept, by reference.")


def _labels(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for key, is_pair, value in (pair.partition("=") for pair in pairs):
        if not is_pair or labels.setdefault(key, value) != value:
            raise click.BadParameter("give KEY=VALUE, with one value for each key")
    try:
        return checked_labels(labels)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def label_option(meaning: str, *, variable: bool = True) -> Callable[[Function], Function]:
    option = setting if variable else click.option
    return option("--label", "labels", multiple=True, metavar="KEY=VALUE", callback=_labels, help=meaning)
