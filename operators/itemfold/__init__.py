"""Fold Codex App Server events into one history per conversation. See docs/api.md."""

from itemfold.core.folder import Folder
from itemfold.core.model.outcome import Outcome
from itemfold.core.settings import Settings
from itemfold.errors import ItemfoldError
from itemfold.state.stored_folder import StoredFolder
from itemfold.wire.jsontext import encode
from itemfold.wire.records import Record

__all__ = ["Folder", "ItemfoldError", "Outcome", "Record", "Settings", "StoredFolder", "encode"]
