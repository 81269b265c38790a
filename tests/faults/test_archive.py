from tests.faults.faults import FAULTS
from tests.faults.trial import open_trial


def test_a_cache_that_lives_off_its_archive_serves_the_undisturbed_histories(own_broker, broker_address, tmp_path):
    with open_trial(own_broker, broker_address, tmp_path, archived=True, session_timeout_ms=8000) as trial:
        outputs = trial.suffer(FAULTS["commit times out, yet made"])

        assert trial.archived.compare(outputs, all_sessions=True) > 16
        assert trial.archived.loads
