"""Reads a patch of `apply_patch` as the changes of a `fileChange` view."""

import re
from typing import Any

_FILE = re.compile(r"\*\*\* (Add|Update|Delete) File: (.+)")
_MOVE = "*** Move to: "
_IN_SHELL = re.compile(
    r"""\s*(?:cd\s+(?P<folder>"[^"]*"|'[^']*'|[^\s&;]+)\s*&&\s*)?apply_?patch\s+(?:<<-?\s*\S+\s+|['"])?"""
    r"""(?P<patch>\*\*\* Begin Patch\r?\n.*\*\*\* End Patch)(?:['"]|\s+\w+)?\s*""",
    re.S,
)


def changes_in_patch(patch: str, folder: str = "") -> list[dict[str, Any]]:
    """Return each file's change. As in Codex's own views, an added file's `diff` is its content."""
    changes: list[dict[str, Any]] = []
    for line in patch.replace("\r\n", "\n").partition("\n*** End Patch")[0].split("\n"):
        if found := _FILE.match(line):
            changes.append({"path": _within(folder, found[2]), "kind": {"type": found[1].lower()}, "diff": []})
        elif changes and line.startswith(_MOVE):
            changes[-1]["kind"]["move_path"] = _within(folder, line.removeprefix(_MOVE))
        elif changes and not line.startswith("*** "):
            changes[-1]["diff"].append(line.removeprefix("+") if changes[-1]["kind"]["type"] == "add" else line)
    return [change | {"diff": "".join(f"{line}\n" for line in change["diff"])} for change in changes]


def changes_in_command(script: str) -> list[dict[str, Any]]:
    """Return the changes of a shell script that only applies one patch, and none for any other."""
    if not (found := _IN_SHELL.fullmatch(script)) or found["patch"].count("\n*** End Patch") > 1:
        return []
    return changes_in_patch(found["patch"], (found["folder"] or "").strip("'\""))


def as_diff(kind: str | None, diff: str) -> str:
    """Return a change's `diff` with a sign before each line, which that of an added or deleted file lacks."""
    if not diff or not (sign := {"add": "+", "delete": "-"}.get(kind or "")):
        return diff
    return "".join(f"{sign}{line}\n" for line in diff.removesuffix("\n").split("\n"))


def _within(folder: str, path: str) -> str:
    path = path.strip()
    return path if not folder or re.match(r"[/\\]|\w:", path) else f"{folder.rstrip('/')}/{path}"
