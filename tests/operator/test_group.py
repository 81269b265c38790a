"""Instances sharing partitions."""

from tests.operator.stage import ON_PARTITION, assignments, logged, refusal, said, wait_for_share
from tests.support.proxy import END_TXN
from tests.support.waiting import wait_until


def say_on_both(stage, text):
    stage.produce(said(text, session) for session in ON_PARTITION)


def test_a_partition_that_stays_is_not_interrupted_and_one_that_comes_back_keeps_its_store(stage):
    first = stage.with_topics(2).start_operator(name="first").ready()
    say_on_both(stage, "one")
    stage.drain()
    second = stage.start_operator(name="second").ready()
    wait_for_share(first, 1)
    say_on_both(stage, "two")
    stage.drain()
    assert second.stop() == 0
    say_on_both(stage, "three")
    stage.drain()

    (moved,) = assignments(second)[-1]
    assert sorted(line["partition"] for line in logged(first, "restored")) == sorted([0, 1, moved])
    assert len(logged(first, "rebuilding the local store")) == 2
    assert [stage.history(session) for session in ON_PARTITION] == [["one", "two", "three"]] * 2


def test_a_partition_can_come_back_twice_while_its_last_commit_hangs(stage, proxy):
    first = stage.with_topics(2).start_operator(name="first", env=proxy.env).ready()
    with proxy.holding(END_TXN) as held:
        say_on_both(stage, "one")
        wait_until(lambda: len(held) >= 2, "both commits")
        for _ in range(2):
            second = stage.start_operator(name="second").ready()
            wait_for_share(first, 1)
            assert second.stop() == 0
            wait_for_share(first, 2)
    say_on_both(stage, "two")
    stage.drain()

    assert first.stop() == 0
    assert [stage.history(session) for session in ON_PARTITION] == [["one", "two"]] * 2


def test_a_static_member_restarts_without_moving_any_partition(stage):
    steady = stage.with_topics(2).start_operator("--instance-id", "steady", name="steady").ready()
    before = stage.start_operator("--instance-id", "restarted").ready()
    wait_for_share(steady, 1)
    rebalances = assignments(steady)

    assert before.stop() == 0
    after = stage.start_operator("--instance-id", "restarted").ready()
    say_on_both(stage, "one")
    stage.drain()

    assert assignments(after) == assignments(before)[-1:]
    assert assignments(steady) == rebalances
    assert logged(after, "rebuilding the local store") == []


def test_of_two_instances_with_one_id_the_earlier_stops(stage):
    earlier = stage.with_topics().start_operator("--instance-id", "same", name="earlier").ready()
    stage.start_operator("--instance-id", "same", name="later")

    assert "another instance has joined with this --instance-id" in refusal(earlier)
