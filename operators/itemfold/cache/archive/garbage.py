"""Deletes the objects that no manifest needs: older versions, and what a killed or beaten replica had uploaded."""

from collections.abc import Container

from itemfold.cache.archive.objects import LOG, Manifest, Objects, number_in

MANIFESTS_KEPT = 16
"""A listing can miss an object that is written meanwhile. With this many kept, it always finds a recent manifest."""


def sweep(objects: Objects, folder: str, head: Manifest, used: Container[str]) -> None:
    """Delete a folder's unused objects. Those for a later manifest may be a commit in progress, and stay."""
    newest = head.number - MANIFESTS_KEPT * (folder == LOG)
    names = [name for name in objects.backend.written(folder) if name not in used]
    if unused := [name for name in names if (number := number_in(name)) is not None and number <= newest]:
        objects.backend.delete(folder, unused)
