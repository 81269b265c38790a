import re

from tests.cli.support import run


def test_the_demo_shows_what_was_kept_and_dropped_and_the_timeline():
    done = run("demo")

    totals = dict(re.findall(r"^([A-Z][a-z ]+?) {2,}([\d,]+)", done.stdout, re.MULTILINE))
    rows = re.findall(r"^ *(\d+)  ([0-9a-f]{8})  .{8}  (\w+)", done.stdout, re.MULTILINE)
    turn = ["user", "reasoning", *["function_call"] * 2, *["function_call_output"] * 2, "assistant"]
    assert (done.exit_code, list(totals)) == (
        0,
        ["Records", "Items kept", "Revisions", "Echoes dropped", "Bytes saved"],
    )
    assert "21 history" in done.stdout
    assert [(int(position), kind) for position, _, kind in rows] == list(enumerate(turn * 3))
    assert len({item_id for _, item_id, _ in rows}) == 21
    assert done.stdout.endswith(" inspect --sample\n")
