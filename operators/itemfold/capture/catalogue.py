"""Reads the model list, which says what service tiers a model has. Codex's settings name only the tier asked for."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw, Struct

from itemfold.capture.owners import draft

STANDARD = (None, "default")
ALWAYS_SENT = "flex"
"""Codex sends this tier whatever its model list says."""
_FILES = ("itemfold/models.json", "models_cache.json")
"""In a home: the list that a tap last got, and the one that Codex keeps for a ChatGPT login."""


class _Tier(Struct):
    id: str


class _Listed(Struct, rename="camel"):
    model: str
    service_tiers: list[_Tier]


class _Page(Struct, rename="camel"):
    data: list[_Listed]
    next_cursor: Any = None


class _Query(Struct, rename="camel"):
    include_hidden: Any = None
    cursor: Any = None
    model_provider: Any = None


class _Model(Struct):
    slug: str
    service_tiers: list[_Tier]


class Catalogue(Struct):
    """A model list, in the shape of Codex's own cache."""

    models: list[_Model]
    client_version: str | None = None

    @classmethod
    def from_reply(cls, result: Raw, version: str | None) -> "Catalogue | None":
        with suppress(ValueError):
            page = msgspec.json.decode(result, type=_Page)
            if page.data and not page.next_cursor:
                return cls([_Model(listed.model, listed.service_tiers) for listed in page.data], version)
        return None

    def tiers_of(self, model: str) -> list[str]:
        entry = self._entry(model)
        return list(dict.fromkeys([*(tier.id for tier in (entry.service_tiers if entry else ())), ALWAYS_SENT]))

    def speaks_for(self, model: str, version: object) -> bool:
        """Whether the list holds for this model under this version of Codex, which may have known other models."""
        return version == self.client_version or any(entry.slug == model for entry in self.models)

    def _entry(self, model: str) -> _Model | None:
        """Find a model as Codex does: by the longest id that its name begins with, and then without a provider."""
        for name in (model, model.partition("/")[2] if model.count("/") == 1 else ""):
            if entries := [entry for entry in self.models if name.startswith(entry.slug)]:
                return max(entries, key=lambda entry: len(entry.slug))
        return None

    def save(self, home: Path) -> None:
        """Save the list for backfills, if the home can be written."""
        target = home / _FILES[0]
        with suppress(OSError):
            target.parent.mkdir(mode=0o700, exist_ok=True)
            with draft(target.parent, msgspec.json.encode(self)) as path:
                path.replace(target)


def asks_for_all_models(params: Raw) -> bool:
    with suppress(ValueError):
        return msgspec.json.decode(params, type=_Query) == _Query(include_hidden=True)
    return False


def catalogue_in(home: Path) -> Catalogue | None:
    """Return the newest model list that the home has."""
    found: list[tuple[int, Path]] = []
    for name in _FILES:
        with suppress(OSError):
            found.append(((home / name).stat().st_mtime_ns, home / name))
    return next(filter(None, (_read(*each) for each in sorted(found, reverse=True))), None)


@lru_cache(maxsize=16)
def _read(_changed_at: int, path: Path) -> Catalogue | None:
    with suppress(OSError, ValueError):
        return msgspec.json.decode(path.read_bytes(), type=Catalogue)
    return None
