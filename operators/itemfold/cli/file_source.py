"""Restoring from a recording, or from the output of `fold`."""

import threading
from pathlib import Path

from itemfold.blobs.store import Blobs
from itemfold.cache.loading import loaded
from itemfold.cache.restoring.threads import AmbiguousThread, RolloutBuilder, conversation_with
from itemfold.cache.scope import EVERYTHING, NotFound
from itemfold.cli.outputs import EventFiles
from itemfold.restore.sources import RestoreError
from itemfold.wire.decoding import CACHED_TOPICS
from itemfold.wire.restoring import ThreadOwner, ThreadRollouts


class FileSource:
    """Reads its file anew for each restore, as other workers may have added to it."""

    is_live = False

    def __init__(self, path: Path, blobs: str | None) -> None:
        self._path, self._blobs = path, Blobs(blobs) if blobs else None
        self._latest = threading.local()

    def owner(self, thread: str, session: str | None, deadline: float) -> ThreadOwner:
        if not self._path.exists():
            raise RestoreError("unknown", f"there is no file {self._path}. Give a recording or a cache's URL")
        files = EventFiles.at([self._path], CACHED_TOPICS)
        with loaded(files.events()) as database:
            has_faults = files.report_faults()
            try:
                epochs = conversation_with(database, thread, EVERYTHING, session)
            except NotFound:
                why = "in what could be read of it" if has_faults else "or it has been erased"
                raise RestoreError("unknown", f"{self._path} has no such thread, {why}. Check the id") from None
            except AmbiguousThread as error:
                raise RestoreError("refused", str(error)) from None
            answer = self._latest.answer = RolloutBuilder(database, epochs, EVERYTHING, self._blobs).build(thread)
        return answer.owner

    def rollouts(self, thread: str, session: str, deadline: float, **query: str | None) -> ThreadRollouts:
        """Return what `owner` has just read."""
        answer: ThreadRollouts = vars(self._latest).pop("answer")
        turn, lines = query.get("after_turn"), answer.threads[0].lines or ()
        answer.reasons += ["turn_not_arrived"] if turn and not any(turn in line for line in lines) else []
        return answer

    def is_stalled(self) -> bool:
        return True
