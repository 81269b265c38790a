"""Where Codex keeps its files."""

import os
import re
from pathlib import Path

FOLDERS = ("archived_sessions", "sessions")
_THREAD_IN_NAME = re.compile(r"rollout-.*?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})")


def default_home() -> Path:
    return Path(os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex"))  # noqa: PTH111 (Path's can raise)


def home_around(rollout: Path) -> Path | None:
    return next((parent.parent for parent in rollout.absolute().parents if parent.name in FOLDERS), None)


def thread_named_by(file_name: str) -> str | None:
    found = _THREAD_IN_NAME.match(file_name)
    return found[1] if found else None
