"""Folds Codex App Server events into one history per conversation, in your own process and with no broker."""

from importlib import import_module
from typing import TYPE_CHECKING

from itemfold.errors import ItemfoldError

if TYPE_CHECKING:
    from itemfold.core.folder import Folder
    from itemfold.core.model.outcome import Outcome
    from itemfold.core.settings import Settings
    from itemfold.state.stored_folder import StoredFolder
    from itemfold.wire.jsontext import encode
    from itemfold.wire.records import Record

__all__ = ["Folder", "ItemfoldError", "Outcome", "Record", "Settings", "StoredFolder", "encode"]

_MODULES = {
    "Folder": "core.folder",
    "Outcome": "core.model.outcome",
    "Record": "wire.records",
    "Settings": "core.settings",
    "StoredFolder": "state.stored_folder",
    "encode": "wire.jsontext",
}


def __getattr__(name: str) -> object:
    """Import a public name when it is first used, so that a tap starts without the core."""
    if name not in _MODULES:
        raise AttributeError(f"module 'itemfold' has no attribute {name!r}")
    return getattr(import_module(f"itemfold.{_MODULES[name]}"), name)
