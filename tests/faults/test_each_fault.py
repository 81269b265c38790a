"""The short form: every fault once, one after another, in one long-lived pair of runs."""

from contextlib import ExitStack

import pytest

from itemfold.wire.events import OUTPUT_TOPICS
from tests.faults.faults import FAULTS
from tests.faults.trial import open_trial


@pytest.fixture(scope="module")
def survivors():
    """The trial that the last test left in good order, if it did."""
    with ExitStack() as stack:
        yield stack, []


@pytest.mark.parametrize("fault", FAULTS)
def test_the_outputs_are_those_of_an_undisturbed_run(fault, survivors, own_broker, broker_address, tmp_path):
    stack, trials = survivors
    if not trials:
        stack.close()
        trials.append(stack.enter_context(open_trial(own_broker, broker_address, tmp_path)))
    trial = trials.pop()

    compared = trial.suffer(FAULTS[fault])

    assert {topic for topic, _ in compared} == set(map(trial.run.topic, OUTPUT_TOPICS))
    trials.append(trial)
