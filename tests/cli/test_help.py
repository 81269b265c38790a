"""What `itemfold --help` shows, and what it costs."""

import subprocess
import sys
from pathlib import Path

from itemfold.cli import commands
from itemfold.cli.main import COMMANDS, TASKS
from tests.cli.support import run


def test_every_command_is_listed_once_under_a_task():
    modules = [path.stem.replace("_", "-") for path in Path(commands.__file__).parent.glob("[a-z]*.py")]
    assert sorted(COMMANDS) == sorted(modules)


def test_each_summary_is_whole_on_one_line_of_a_narrow_terminal():
    shown = [line.split(None, 1) for line in run("--help", terminal_width=78).stdout.splitlines()]
    for summaries in TASKS.values():
        for name, summary in summaries.items():
            assert [name, summary] in shown


def test_listing_the_commands_imports_none_of_them():
    program = "import sys; from itemfold.cli.main import main; main(['-h'], standalone_mode=False); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    modules = set(printed.splitlines()[-1].split())

    assert "dead-letters" in printed
    assert {name for name in modules if name.startswith("itemfold.")} == {
        "itemfold.cli",
        "itemfold.cli.main",
        "itemfold.errors",
        "itemfold.wire",
        "itemfold.wire.printing",
    }
    assert modules.isdisjoint({"aiohttp", "aiokafka", "asyncio", "msgspec"})


def test_a_misspelt_command_is_answered_with_the_nearest():
    done = run("sesions")
    assert (done.exit_code, "Did you mean 'sessions'?" in done.stderr) == (2, True)
