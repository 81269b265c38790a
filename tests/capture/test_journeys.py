"""Long mixes of resumes, rebuilds, compactions, cuts, sub-agents and kills, through the real publisher."""

import pytest

from tests.capture.journey import Journey
from tests.capture.oracle import Folded
from tests.core.simulation import meaning


def check(folded, journey):
    for view, wanted in (("all", journey.log), ("model", journey.seen)):
        history = folded.served(view=view)
        assert list(map(meaning, history["items"])) == list(map(meaning, wanted))
        assert history["reasons"] == []
    children = [folded.served(timeline) for timeline in folded.of("timeline.started", "timeline")]
    assert [list(map(meaning, child["items"])) for child in children] == [
        list(map(meaning, c)) for c in journey.children
    ]
    assert folded.tokens == journey.tokens
    keys = folded.of("response.completed", "key")
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("seed", range(150))
def test_the_tap_and_a_backfill_each_give_the_log_and_together_add_nothing(tmp_path, seed):
    journey = Journey(tmp_path, seed).run(steps=14)

    tapped = Folded(journey.tapped, restoring=seed < 6)
    check(tapped, journey)
    assert tapped.add(journey.home) == []

    backfilled = Folded(journey.home)
    check(backfilled, journey)
    assert [event for event in backfilled.add(journey.tapped) if event["type"].startswith("item")] == []
    check(backfilled, journey)
