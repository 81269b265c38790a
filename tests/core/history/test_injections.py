"""`thread/inject_items` and the echoes that follow it."""

import pytest

from tests.cache.stories import assistant, call, output, user
from tests.core.simulation import CONTEXT

GO, OK = user("continue"), assistant("ok")


def test_an_injection_takes_effect_at_the_request(chat):
    chat.inject(GO, OK)
    assert (chat.history, chat.of("item.added", "origin")) == ([GO, OK], ["harness"] * 2)


def test_consecutive_injections_are_one_replay(chat):
    chat.play(GO, OK)
    chat.new_thread()
    for item in (GO, OK, GO):
        chat.inject(item)
        chat.echo(item)
    assert chat.history == [GO, OK, GO]


def test_echoes_are_dropped_under_any_turn_id_with_context_between_them(chat):
    chat.inject(GO, call("c"), output("c"), OK)
    chat.play(GO, *CONTEXT, call("c", id="fc_1"), output("c"), OK, GO, OK)
    assert chat.history == [GO, call("c"), output("c"), OK, GO, OK]


def test_an_echo_that_lost_fields_or_its_type_revises_nothing(chat):
    log = [assistant("ok", mood="fine"), {"type": "hologram", "depth": 3}]
    chat.inject(*log)
    chat.echo(OK, {"type": "other"})
    assert (chat.history, len(chat.of("item.added")), chat.verdicts[1:]) == (log, 2, ["echo"] * 2)


def test_an_error_reply_ends_the_expectation(chat):
    chat.reply(chat.inject(GO), refused=True)
    chat.play(GO)
    assert chat.history == [GO, GO]


def test_a_second_attempt_after_an_error_adds_nothing(chat):
    chat.reply(chat.inject(GO, OK), refused=True)
    chat.reply(chat.inject(GO, OK))
    chat.echo(GO, OK)
    assert chat.history == [GO, OK]


def test_the_next_turns_end_ends_the_expectation(chat):
    chat.reply(chat.inject(GO))
    chat.play(OK)
    chat.play(GO)
    assert chat.history == [GO, OK, GO]


def test_an_injection_during_a_turn_takes_its_place_when_it_is_echoed(chat):
    chat.start_turn(GO, call("c"))
    chat.inject(user("note"))
    chat.raw(output("c"), user("note"), OK)
    assert chat.history == [GO, call("c"), output("c"), user("note"), OK]


def test_an_injection_during_a_turn_that_is_never_echoed_is_kept_and_marked(chat):
    chat.start_turn(GO)
    chat.inject(user("note"))
    chat.notify("thread/closed")
    assert (chat.history, chat.of("timeline.incomplete", "reason")) == ([GO, user("note")], ["injection_not_echoed"])


def test_a_refused_injection_during_a_turn_adds_nothing(chat):
    chat.start_turn(GO)
    chat.reply(chat.inject(user("note")), refused=True)
    chat.notify("thread/closed")
    assert (chat.history, chat.of("timeline.incomplete")) == ([GO], [])


def test_a_new_item_among_the_echoes_is_kept(chat):
    notice = user("<subagent_notification>done</subagent_notification>")
    chat.inject(GO, OK)
    chat.echo(GO, notice, OK)
    assert chat.history == [GO, OK, notice]


def test_an_echo_that_the_server_skips_does_not_make_the_rest_new(chat):
    chat.inject(GO, user("skipped"), OK)
    chat.echo(GO, OK)
    assert chat.history == [GO, user("skipped"), OK]


def with_image(url):
    return GO | {"content": [*GO["content"], {"type": "input_image", "image_url": url}]}


@pytest.mark.parametrize(
    ("injected", "typed"), [(with_image("a"), with_image("b")), (with_image("a"), GO), (GO, with_image("b"))]
)
def test_a_prompt_with_other_images_is_not_taken_for_an_echo_that_never_came(chat, injected, typed):
    chat.inject(injected)
    chat.play(typed)
    assert chat.history == [injected, typed]


def test_the_echo_of_a_prompt_with_an_image_is_dropped_under_a_live_turn_or_with_the_image_encoded_anew(chat):
    chat.inject(with_image("a"), with_image("b"))
    chat.echo(with_image("a, smaller"))
    chat.play(with_image("b"))
    assert chat.history == [with_image("a"), with_image("b")]
