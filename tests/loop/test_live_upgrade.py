"""A running deployment of the latest release is upgraded one process at a time, with all that it has stored."""

import os
import subprocess
from itertools import count

from tests.cache.service import fetch, start_cache
from tests.cache.stories import texts
from tests.capture.support import Gate
from tests.capture.test_spool import exchange
from tests.support.deployment import ITEMFOLD
from tests.support.release import latest_release
from tests.support.waiting import wait_until


def test_caches_then_operators_then_taps_and_nothing_is_lost(deployment, tmp_path):
    old, said, numbers = latest_release(tmp_path / "release"), [], count()
    subprocess.run([*old, "topics", "create", "--partitions=2"], env=os.environ | deployment.env, check=True)
    deployment.partitions, gate = 2, Gate(deployment.address)

    def tap(program):
        command = [*program, "tap", "--session=s", "--spool-dir", tmp_path, "--bootstrap-servers", gate.address, "cat"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(command, env=os.environ | deployment.env, bufsize=0, **pipes)

    def talk(tap):
        said.extend(news := [str(next(numbers)) for _ in range(20)])
        exchange(tap, news)

    def check(cache):
        def has_it_all():
            history = fetch(cache, "s")
            return history.get("verdict") == "complete" and texts(history) == said

        wait_until(has_it_all, lambda: f"{said}, not {fetch(cache, 's')}")

    operators = {name: deployment.start_operator(name=name, program=old) for name in "ab"}
    cache = start_cache(deployment, program=old)
    gate.open()
    with tap(old) as old_tap:
        talk(old_tap)
        check(cache)
        identities = deployment.events("identities")

        assert cache.stop() == 0
        talk(old_tap)
        check(cache := start_cache(deployment))
        for name, operator in operators.items():
            assert operator.stop() == 0
            talk(old_tap)
            upgraded = deployment.start_operator(name=name).ready()
            talk(old_tap)
            check(cache)
            assert upgraded.metric("itemfold_state_rebuilds_total", reason="corrupt") == 0

        talk(old_tap)
        old_tap.kill()
    with tap([ITEMFOLD]) as new_tap:
        talk(new_tap)
        check(cache)
    gate.close()

    assert deployment.events("identities")[: len(identities)] == identities
    assert len({event["epoch"] for event in deployment.events("items")}) == 1
