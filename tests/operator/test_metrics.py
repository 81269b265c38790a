from typing import get_args

from itemfold.wire.vocabulary import Verdict
from tests.operator.stage import RECORDS, said
from tests.support.waiting import wait_until


def counted(operator, name, label):
    return {sample.labels[label]: sample.value for sample in operator.samples(name) if sample.value}


def test_counts_start_at_zero_and_follow_the_records(stage):
    operator = stage.with_topics(2).start_operator().ready()
    assert {s.labels["verdict"]: s.value for s in operator.samples(RECORDS)} == dict.fromkeys(get_args(Verdict), 0)
    assert {sample.value for sample in operator.samples("itemfold_echoes_total")} == {0}

    stage.produce([said("one"), said("two"), said("one"), ("chat", {"method": "configWarning"}), ("chat", b"{")])
    wait_until(lambda: operator.metric(RECORDS) == 5, "five verdicts")

    assert counted(operator, RECORDS, "verdict") == {"emitted": 2, "echo": 1, "ignored": 1, "rejected": 1}
    assert counted(operator, "itemfold_echoes_total", "reason") == {"identical": 1}
    assert counted(operator, "itemfold_dead_letters_total", "reason") == {"invalid_json": 1}
    assert counted(operator, "itemfold_sessions", "partition") == {"0": 1}
    wait_until(lambda: [s.value for s in operator.samples("itemfold_lag_records")] == [0, 0], "the lag to read 0")
