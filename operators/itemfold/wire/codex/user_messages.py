"""Takes what a person said or did out of the wrappers that Codex and its clients put around it."""

import re
from html import unescape

_REQUEST_HEADING = re.compile(r"^## My request(?: for Codex)?:", re.M)
IMAGE_WRAPPER = re.compile(r"<image(?: name=[^>\n]{0,1000})?>|</image>")


def between(text: str, tag: str) -> str | None:
    """Return the text inside a tag, less the line breaks next to it."""
    inside, closing, _ = text.partition(f"<{tag}>")[2].rpartition(f"</{tag}>")
    return inside.removeprefix("\n").removesuffix("\n") if closing else None


def request_in(prompt: str) -> str:
    """Return a prompt without an IDE's context and the tags around its images."""
    return IMAGE_WRAPPER.sub("", _REQUEST_HEADING.split(prompt)[-1]).strip()


def typed_command_in(note: str) -> tuple[str, str] | None:
    """Return the command that a person typed after `!`, and its wrapped output."""
    head, opening, rest = note.partition("<result>")
    command = between(head, "command") if note.lstrip().startswith("<user_shell_command>") else None
    return None if command is None else (command, between(opening + rest, "result") or "")


def objective_in(note: str) -> str | None:
    """Return the objective in the note by which Codex pursues a `/goal`."""
    if not note.lstrip().startswith(("<goal_context", "<codex_internal_context")):
        return None
    objective = between(note, "objective") or between(note, "untrusted_objective")
    return objective and unescape(objective)


def folder_in(context: str) -> str | None:
    """Return the working directory that an `<environment_context>` names."""
    found = re.search(
        r"<cwd>([^<]+)</cwd>|Current working directory: (.+)", context.partition("<environment_context>")[2]
    )
    return found and unescape(found[1] or found[2])
