"""When a partition commits. The policy is a value, so these need no broker and no clock."""

from dataclasses import replace

from itemfold.operator.commit_policy import AT_ONCE, NEVER, CommitPolicy, Progress, is_awaited
from itemfold.wire.events import BarrierReached
from tests.cache.stories import call, user
from tests.core.chat import Chat

POLICY = CommitPolicy(interval_seconds=0.25)
STREAMING = Progress(committed_at=100.01, offset_committed_at=99, folded_at=100.1, size_bytes=400)


def test_what_nobody_waits_on_is_committed_on_the_beat_that_all_partitions_share():
    assert POLICY.due_at(STREAMING) == POLICY.due_at(replace(STREAMING, committed_at=100.2)) == 100.25


def test_the_first_record_after_a_silence_does_not_wait():
    assert POLICY.due_at(replace(STREAMING, folded_at=107)) < 107
    assert POLICY.due_at(Progress(folded_at=107)) == AT_ONCE


def test_what_someone_waits_on_is_committed_at_once():
    assert POLICY.due_at(replace(STREAMING, is_awaited=True)) == AT_ONCE


def test_a_backlog_is_committed_by_work_and_size_or_when_it_stalls():
    backlog = replace(STREAMING, folded_at=105, is_behind=True, is_awaited=True)

    assert POLICY.due_at(backlog) == 105.25
    assert POLICY.due_at(replace(backlog, busy_seconds=0.25)) == AT_ONCE
    assert POLICY.due_at(replace(backlog, size_bytes=POLICY.max_bytes)) == AT_ONCE


def test_the_groups_offset_moves_every_few_seconds_with_a_backlog_and_on_going_idle():
    assert [POLICY.commits_offset(STREAMING, now) for now in (100.25, 102)] == [False, True]
    assert POLICY.commits_offset(replace(STREAMING, was_behind=True), 100.25)

    idle = Progress(committed_at=100, offset_committed_at=99, is_offset_stale=True)
    assert (POLICY.due_at(idle), POLICY.commits_offset(idle, 100.5)) == (100.5, True)
    assert POLICY.due_at(replace(idle, is_offset_stale=False)) == NEVER


def test_someone_waits_on_a_request_a_result_a_barrier_and_the_ends_of_a_turn_and_a_session():
    chat = Chat()

    def is_anything_awaited(step, *arguments, **options):
        seen = len(chat.emitted)
        step(*arguments, **options)
        return any(is_awaited(event) for _, event in chat.emitted[seen:])

    assert not is_anything_awaited(chat.start_turn, user("hi"), call("call_0"))
    assert not is_anything_awaited(chat.activity, "item/agentMessage/delta", itemId="msg", delta="word")
    assert is_anything_awaited(chat.ask, 7)
    assert is_anything_awaited(chat.answer, chat.of("activity", "params")[-1]["callId"])
    assert is_anything_awaited(chat.answer, "unknown")
    assert is_awaited(BarrierReached(epoch="of a tap that restores"))
    assert is_anything_awaited(chat.end_turn)
    assert is_anything_awaited(chat.harness, "sessionClosed")
