"""A server that runs for long keeps no reader for the reviewers that it has finished with."""

import gc

from itemfold.capture.rollouts.reader import RolloutReader
from tests.cache.stories import assistant
from tests.capture.journey import Journey, Thread


def readers():
    gc.collect()
    return sum(isinstance(each, RolloutReader) for each in gc.get_objects())


def review(reviewer, verdict):
    """A reviewer writes its rollout, and is not on the wire."""
    reviewer.write("event_msg", type="task_started", turn_id=(turn := reviewer.journey.uuid()))
    reviewer.item(assistant(verdict), turn)
    reviewer.write("event_msg", type="task_complete", turn_id=turn)


def test_a_reviewer_is_released_once_another_follows_it_and_read_again_if_it_goes_on(tmp_path):
    before, journey = readers(), Journey(tmp_path, 0)
    journey.resume()
    parent = journey.thread
    reviewers = []

    def reviewed_turn(verdict, reviewer=None):
        turn = parent.start_turn()
        reviewers.append(
            reviewer or Thread(journey, source={"subagent": {"other": "guardian"}}, parent_thread_id=parent.id)
        )
        review(reviewers[-1], verdict)
        parent.notify("item/autoApprovalReview/completed", turnId=turn)
        parent.end_turn(turn)
        assert verdict in journey.tapped.read_text()

    for number in range(10):
        reviewed_turn(f"verdict {number}")
    assert readers() - before == 2, "the parent's, and the latest reviewer's"

    reviewed_turn("second thoughts", reviewers[0])
    parent.notify("thread/closed")
    assert readers() == before
    journey.close()
