from functools import partial

import pytest

from tests.faults.faults import zombie_at
from tests.faults.outputs import Diverged
from tests.faults.trial import open_trial


def test_without_fencing_a_zombie_repeats_outputs_and_the_suite_notices(own_broker, broker_address, tmp_path):
    # With a short session, a busy machine would make a zombie before the test does.
    options = {"partitions": 1, "env": {"BREAK_FENCING": "1"}, "session_timeout_ms": 8000}
    with open_trial(own_broker, broker_address, tmp_path, **options) as trial:
        trial.compare()

        with pytest.raises(Diverged):
            trial.suffer(partial(zombie_at, "transaction begun"))
