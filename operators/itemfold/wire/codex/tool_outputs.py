"""Takes a command's text and exit code out of the wrappers in which Codex gives them to the model."""

import re
from contextlib import suppress
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.json import decode

_HEADER = re.compile(
    r"(?:Command: .*?\n(?=Chunk ID: |Wall time: ))?"
    r"(?P<facts>(?:(?:Chunk ID|Wall time|Exit code|Duration|Process|Original token count|Total output lines)[^\n]*\n)+)"
    r"Output:\n?",
    re.S,
)
_EXIT_CODE = re.compile(r"(?:Exit code:|exited with code) (-?[0-9]{1,10})\b")
_PROCESS = re.compile(r"running with session ID ([0-9]{1,18})\b")
Ending = Literal["completed", "failed", "declined", "interrupted"]
_PLAIN_ENDINGS: dict[Ending, re.Pattern[str]] = {
    "declined": re.compile(r"[^\n]{0,300}rejected by (the )?user"),
    "interrupted": re.compile(r"(Wall time: [^\n]*\n)?aborted( by user|$)"),
    "failed": re.compile(r"(\w+ (verification )?)?failed\b|(execution |sandbox )?error\b|patch rejected|unsupported"),
}


class CommandOutput(NamedTuple):
    text: str
    status: Ending | None
    """None while the command runs on, as `process`."""
    exit_code: int | None = None
    process: int | None = None


class _Metadata(Struct):
    exit_code: int


class _Wrapped(Struct):
    output: str
    metadata: _Metadata


def command_output(output: str) -> CommandOutput:
    """Unwrap the output of `shell`, `shell_command`, `exec_command`, `write_stdin` or `apply_patch`."""
    if output.startswith("{"):
        with suppress(ValueError, RecursionError):
            wrapped = decode(output, type=_Wrapped)
            return _exited(wrapped.output, wrapped.metadata.exit_code)
    if not (header := _HEADER.match(output)):
        return CommandOutput(output, next((s for s, sign in _PLAIN_ENDINGS.items() if sign.match(output)), "completed"))
    text = output[header.end() :]
    if code := _EXIT_CODE.search(header["facts"]):
        return _exited(text, int(code[1]))
    process = _PROCESS.search(header["facts"])
    return CommandOutput(text, None, process=int(process[1])) if process else CommandOutput(text, "completed")


def _exited(text: str, code: int) -> CommandOutput:
    return CommandOutput(text, "failed" if code else "completed", code)
