"""Puts the tap in front of the server that OpenAI's Python SDK starts."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from itemfold.capture.bindings import checked_binding
from itemfold.errors import ItemfoldError
from itemfold.wire.labels import LabelValue

if TYPE_CHECKING:
    from openai_codex import CodexConfig

__all__ = ["tapped"]

PathLike = str | os.PathLike[str]


def tapped(
    config: "CodexConfig | None" = None,
    *,
    session: str | int | None = None,
    labels: Mapping[str, LabelValue] | None = None,
    out: PathLike | None = None,
    bootstrap_servers: str | None = None,
    prefix: str | None = None,
    restore_from: PathLike | None = None,
    token: str | None = None,
    allow_incomplete: bool = False,
    spool_dir: PathLike | None = None,
    blobs: PathLike | None = None,
    tap_args: Sequence[str] = (),
) -> "CodexConfig":
    """Return a copy of `config` that starts the same server behind `itemfold tap`, for `Codex` or `AsyncCodex`.

    The copy keeps the binary, `config_overrides`, `cwd` and `env`. The tap's ITEMFOLD_* variables work too. Raises
    ItemfoldError for a session, a label or a flag that the tap would refuse.

    - `session`: The session for threads that are bound to none. By default, each top-level thread is a session.
    - `labels`: Labels for every session. A session can have 32, with keys of up to 64 letters, digits and `_./-`, and
      values of up to 256 characters. A number or a boolean stands for its JSON text.
    - `out`: A file to record to, in place of Kafka.
    - `bootstrap_servers`, `prefix`: Where Kafka is, and the prefix of the topics.
    - `restore_from`: A cache's URL or a recording, from which threads are restored. It may be the same file as `out`.
    - `token`: The cache's token. The agent's commands never see it.
    - `allow_incomplete`, `spool_dir`, `blobs`: As the tap's options of those names.
    - `tap_args`: Any other options of the tap.
    """
    from openai_codex import CodexConfig

    config, binding = config or CodexConfig(), checked_binding(session, labels)
    options = {
        "session": binding.session,
        "out": _place(out),
        "bootstrap-servers": bootstrap_servers,
        "prefix": prefix,
        "restore-from": _place(restore_from),
        "spool-dir": _place(spool_dir),
        "blobs": _place(blobs),
    }
    flags = [f"--{name}={value}" for name, value in options.items() if value is not None]
    flags += [f"--label={key}={value}" for key, value in binding.labels.items()]
    flags += ["--allow-incomplete"] * allow_incomplete + list(tap_args)
    _check(flags, out)
    command, folders = _server_of(config)
    env = dict(config.env or {}) | ({"ITEMFOLD_TOKEN": token} if token else {})
    if folders:
        env["PATH"] = os.pathsep.join(filter(None, [*map(str, folders), env.get("PATH", os.environ.get("PATH"))]))
    # With -P, a workspace that has a folder named like a package cannot stand in for it.
    launch = sys.executable, "-P", "-m", "itemfold", "tap", *flags, "--", *command
    return dataclasses.replace(config, launch_args_override=launch, env=env or config.env)


def _place(place: PathLike | None) -> str | None:
    """Make a path absolute, since the tap starts in the agent's working folder."""
    return None if place is None else str(place) if "://" in str(place) else str(Path(place).absolute())


def _server_of(config: "CodexConfig") -> tuple[Sequence[str], Sequence[Path]]:
    """Return the command that the SDK would run, and the folders that it would put on its PATH."""
    if config.launch_args_override is not None:
        return config.launch_args_override, ()
    binary, folder = config.codex_bin, None
    if binary is None:
        import codex_cli_bin

        binary, folder = str(codex_cli_bin.bundled_codex_path()), codex_cli_bin.bundled_path_dir()
    elif not Path(binary).exists():
        raise FileNotFoundError(f"there is no Codex binary at {binary}")
    overrides = [argument for override in config.config_overrides for argument in ("--config", override)]
    return [binary, *overrides, "app-server", "--listen", "stdio://"], [folder] if folder else []


def _check(flags: list[str], out: PathLike | None) -> None:
    """Refuse now what the tap would refuse, since the SDK hides the tap's errors."""
    import click

    from itemfold.cli.commands.tap import tap

    if any("\0" in flag for flag in flags):
        raise ItemfoldError("a session id or a label for the tap cannot have a NUL character")
    if out is not None and not Path(out).absolute().parent.is_dir():
        raise ItemfoldError(f"the folder of {os.fspath(out)} does not exist. Create it first")
    try:
        tap.make_context("itemfold tap", [*flags, "--", "codex"])
    except click.ClickException as error:
        raise ItemfoldError(error.format_message()) from None
