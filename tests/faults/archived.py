"""A cache that is killed with every fault, often loses its disk, and must still serve what an undisturbed one does."""

import json
import shutil
from contextlib import suppress

from tests.cache.service import fetch, start_cache
from tests.faults.outputs import Diverged
from tests.support.waiting import wait_until

SESSIONS_A_FAULT = 20
LOADS = "itemfold_cache_archive_loads_total"


class ArchivedCache:
    def __init__(self, trial):
        self._trial, self._run, self.loads = trial, trial.run, 0
        self._calm = start_cache(trial.calm).ready()
        self._cache = self._start()
        self._wait_until_archived()

    def _start(self):
        """Its sessions go cold at once, so that they keep going through the archive."""
        timing = "--archive-interval-seconds", 0.5, "--cold-after-seconds", 0
        return start_cache(self._run, "--archive", self._run.directory / "archive", *timing)

    def _wait_until_archived(self):
        self._trial.wait(lambda: self._cache.metric("itemfold_cache_cold_sessions"), "a session to go cold")

    def kill_and_start(self):
        self._cache.kill()
        if self._trial.random.random() < 0.5:
            shutil.rmtree(self._run.state_dir("cache"))
        self._cache = self._start()

    def compare(self, outputs, *, all_sessions=False):
        """Compare the histories of some of the sessions in these outputs, and return how many."""
        items = (records for (topic, _), records in outputs.items() if topic == self._run.topic("items"))
        sessions = sorted({key.decode() for records in items for key, _, _ in records if key})
        if not all_sessions:
            sessions = self._trial.random.sample(sessions, min(SESSIONS_A_FAULT, len(sessions)))
        for cache in (self._calm, self._cache):
            self._wait_until_current(cache)
        self._wait_until_archived()
        before = self._cache.metric(LOADS)
        for session in sessions:
            self._compare_history(session)
        self.loads += self._cache.metric(LOADS) - before
        return len(sessions)

    def _wait_until_current(self, cache):
        def is_current():
            assert cache.process.poll() is None, f"a cache exited by itself:\n{cache.output()[-3000:]}"
            return cache.get("/readyz")[0] == 200 and not cache.metric("itemfold_cache_lag_records")

        self._trial.wait(is_current, "a cache to catch up", 180)

    def _compare_history(self, session):
        with suppress(AssertionError):  # Either may not have heard of the last commit. The comparison says more.
            wait_until(lambda: fetch(self._cache, session) == fetch(self._calm, session), "equal histories", 20)
        got, wanted = fetch(self._cache, session), fetch(self._calm, session)
        if got != wanted:
            raise Diverged(f"the archived cache gave {json.dumps(got):.900}\nand not\n{json.dumps(wanted):.900}")
