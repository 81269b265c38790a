"""Keeps the tap's secrets from the commands that its agent runs. Codex passes its whole environment on to those."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from itemfold.capture.rollouts.files import default_home

log = logging.getLogger("itemfold")

OWN = "ITEMFOLD_"
AWS_CREDENTIALS = frozenset(
    {
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_TOKEN",
        "AWS_ROLE_ARN",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
        "AWS_SSE_CUSTOMER_KEY_BASE64",
    }
)
_BEDROCK = "amazon-bedrock"
_PR_SET_DUMPABLE = 4


def separate_from_server(command: Sequence[str], *, uses_s3: bool) -> tuple[list[str], dict[str, str]]:
    """Return the server's command and environment, without the tap's secrets. Call it before S3 is opened.

    In this process, each ITEMFOLD_AWS_* variable then takes the place of its AWS_* variable.
    """
    own = {name for name in os.environ if name.startswith(OWN)}
    own_aws = {
        name.removeprefix(OWN): value for name, value in os.environ.items() if value and name.startswith(f"{OWN}AWS_")
    }
    has_own_login = not AWS_CREDENTIALS.isdisjoint(own_aws)
    usual = AWS_CREDENTIALS.intersection(os.environ)
    withheld = own | usual if uses_s3 and not has_own_login else own
    env = {name: value for name, value in os.environ.items() if name not in withheld}
    if (shared := withheld - own) and _may_use_bedrock(command, env):
        env |= {name: os.environ[name] for name in shared}
        command = _hiding_from_commands(command, sorted(shared))
    if withheld:
        _hide_from_other_processes(withheld)
    for name in usual if has_own_login else ():  # The agent's session token must not go with the tap's key.
        del os.environ[name]
    os.environ.update(own_aws)
    return list(command), env


def _may_use_bedrock(command: Sequence[str], env: Mapping[str, str]) -> bool:
    """Return whether Codex itself may need the AWS credentials, to reach its model."""
    settings = " ".join(command)
    for file in (*default_home().glob("*config.toml"), *Path("/etc/codex").glob("*config.toml")):
        with suppress(OSError):
            settings += " ".join(line.partition("#")[0] for line in file.read_text(errors="replace").splitlines())
    return _BEDROCK in settings and not env.get("AWS_BEARER_TOKEN_BEDROCK")


def _hiding_from_commands(command: Sequence[str], names: list[str]) -> list[str]:
    """Add the options that make Codex give its commands these variables empty."""
    if "app-server" not in command:
        log.error("the agent's commands get the AWS credentials for --blobs. Give the tap its own, as ITEMFOLD_AWS_*")
        return list(command)
    at = command.index("app-server")
    return [*command[:at], *(f'--config=shell_environment_policy.set.{name}=""' for name in names), *command[at:]]


def _hide_from_other_processes(names: set[str]) -> None:
    """Clear these values where `ps` and /proc show them, and on Linux close this process's memory to its user."""
    import ctypes

    libc = ctypes.CDLL(None)
    libc.getenv.restype = ctypes.c_void_p
    for name in map(os.fsencode, names):
        original, value = libc.getenv(name), os.environb[name]
        os.environb[name] = value  # The C library now has a copy, which is not on show.
        if original != libc.getenv(name):
            ctypes.memset(original, 0, len(value))
    if sys.platform == "linux":
        libc.prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0))
