"""Options that several commands share, and the rule that each has an ITEMFOLD_* variable."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from itemfold.wire.labels import labels_from_pairs
from itemfold.wire.records import MAX_RECORD_BYTES

Function = TypeVar("Function", bound=Callable[..., Any])

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
DIRECTORY = click.Path(file_okay=False, path_type=Path)


def setting(flag: str, *names: str, **attributes: Any) -> Callable[[Function], Function]:
    """Make an option that also reads its variable: `--state-dir` reads ITEMFOLD_STATE_DIR."""
    variable = "ITEMFOLD_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, show_default=True, **attributes)


def utf8(argument: str) -> str:
    """Check, as an option's type, that its value is UTF-8. Other bytes reach Python as text that cannot be encoded."""
    return argument.encode().decode()


def secret(file: Path | None, variable: str) -> str | None:
    """Read a secret from its file, or else from its variable. Never from a flag, which `ps` would show."""
    if file is None:
        return os.environ.get(variable)
    try:
        return file.read_text(encoding="utf-8-sig").strip("\r\n")
    except UnicodeDecodeError:
        raise click.UsageError(f"{file} is not UTF-8 text. Save it as UTF-8") from None


max_record_bytes_option = setting(
    "--max-record-bytes",
    type=click.IntRange(min=1024),
    default=MAX_RECORD_BYTES,
    help="A larger record becomes a dead letter. Give `topics create`, `run`, `tap` and `publish` the same value.",
)

token_file_option = setting(
    "--token-file",
    type=EXISTING_FILE,
    help="A file that holds the cache's bearer token. Or set ITEMFOLD_TOKEN to the token.",
)


def bearer_token(file: Path | None) -> str | None:
    token = secret(file, "ITEMFOLD_TOKEN")
    if token is not None and not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise click.UsageError(
            "the token must be one word of ASCII, and not empty. Check --token-file or ITEMFOLD_TOKEN"
        )
    return token


signing_key_file_option = setting(
    "--signing-key-file",
    type=EXISTING_FILE,
    help="A file that holds the key that signs tenants' tokens. Or set ITEMFOLD_SIGNING_KEY to the key.",
)


def signing_key(file: Path | None, variable: str = "ITEMFOLD_SIGNING_KEY") -> str | None:
    key = secret(file, variable)
    if key is not None and not re.fullmatch(r"[!-~]{32,}", key := key.strip()):
        raise click.UsageError("the signing key must be one word of 32 characters or more: try `openssl rand -hex 32`")
    return key


blobs_option = setting(
    "--blobs",
    metavar="DIR|s3://BUCKET/PREFIX",
    help="The store for strings of over 65,536 characters. Give every command the same one. S3 needs the extra "
    "`s3`, and takes the usual AWS_* variables.",
)


def _labels(_context: click.Context, _option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    try:
        return labels_from_pairs(pairs)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def label_option(meaning: str, *, variable: bool = True) -> Callable[[Function], Function]:
    option = setting if variable else click.option
    return option("--label", "labels", multiple=True, metavar="KEY=VALUE", callback=_labels, help=meaning)


prices_option = setting(
    "--prices",
    "prices_file",
    type=EXISTING_FILE,
    help="A TOML file of your own prices, which override the built-in ones.",
)
